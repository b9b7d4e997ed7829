"""Mooncake Store as the tier that a cluster shares."""
