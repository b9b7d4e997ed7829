"""Limits on a pool's clients, well above real use. Those on a message are declared on its type."""

MAX_CONNECTIONS = 1024
MAX_SLOTS = 1 << 19
"""Per lease: its entries times its parts."""
MAX_LEASES = 4096
"""Open leases per connection."""
MAX_WAITING_REQUESTS = 4096
"""Queries per connection that are waiting for a tier."""
MAX_UNREAD_BYTES = 16 << 20
"""Unread replies per connection. Past this the pool reads no more of its requests."""
MAX_HAND_OVER_SHARE = 0.5
"""A hand-over gets no lease if leases of all kinds would then hold more of the pool than this."""
