"""Thin adapters: the only code that imports an engine."""
