"""Runs a transport library (DLSlime, Mooncake) in a child process."""
