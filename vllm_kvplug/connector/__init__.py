"""What the vLLM and SGLang adapters share. It imports neither engine.

At start-up, `weights` and `identity` name the model, and `deployment` joins the ranks' shards.
Then `request` follows each request: `lookups` finds its prefix through `pools`, `points` chooses
where it leaves resume points, and each rank's `mover` runs its load and store `jobs`.
"""
