"""Tiers that keep what outlives the pool."""
