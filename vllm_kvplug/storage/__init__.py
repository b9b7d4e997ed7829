"""Everything behind the pool: the tiers, and the search, loads and writes that use them."""
