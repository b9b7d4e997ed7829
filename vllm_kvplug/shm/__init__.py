"""The pool: shared memory, its index, and who holds what. No socket, tier or torch."""
