"""What a pool refuses. Each limit is well above real use; docs/operations.md lists them."""

MAX_MESSAGE_BYTES = 16 << 20
MAX_KEYS = 1 << 17
"""In one request. A prompt of 10M tokens in chunks of 256 has 39,063."""
MAX_SLOTS = 1 << 19
"""In one grant: its entries times its parts."""
MAX_OBJECT_BYTES = 4 << 30
MAX_PARTS = 4096
MAX_NAME_CHARACTERS = 1024
MAX_CONNECTIONS = 1024
MAX_LEASES = 4096
"""Open on one connection."""
MAX_WAITING_REQUESTS = 4096
"""Of one connection, that tiers have yet to answer."""
MAX_UNREAD_BYTES = 16 << 20
"""Of one connection's replies. Past it the pool reads no more requests until they are taken."""
MAX_WATCHED_CHANGES = 1 << 16
