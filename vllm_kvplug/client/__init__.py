"""The engine's end of the pool's socket."""
