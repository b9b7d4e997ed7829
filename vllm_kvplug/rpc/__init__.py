"""How processes talk: one frame format, the pool's protocol, and its socket."""
