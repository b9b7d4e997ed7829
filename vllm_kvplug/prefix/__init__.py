"""Keys, what is stored under them, and the deepest position that can be restored. Pure."""
