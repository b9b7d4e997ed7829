"""Geometry, page layouts, and the map from tokens to rows of pages. No I/O and no torch."""
