"""What a model keeps in its cache, and what follows from that. No engine, no torch."""
