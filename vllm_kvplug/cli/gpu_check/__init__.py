"""`kvplug doctor --gpu`: checks and measures the GPU's copiers. It needs torch, and no engine.

`run.py` starts a pool, and one process per part of `parts.py`, so that a driver that crashes or
hangs costs only that part.
"""
