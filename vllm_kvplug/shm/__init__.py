"""The pool: shared memory, its index, and the socket in front of them."""
