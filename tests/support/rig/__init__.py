"""vLLM's real engine core, scheduler and cache manager over a simulated model.

The connector, on both sides, and the pool are real. Each rank's cache gets bytes that are a
function of the token prefix and of their place in the whole model, whatever the parallel sizes, and
every step checks all that it would read.

Only `blueprint` and `workload` can be imported without vLLM.
"""
