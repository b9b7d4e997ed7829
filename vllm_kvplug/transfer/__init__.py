"""Copies between an engine's pages and the pool's slots."""
