"""What the cache is doing, in figures. The adapter publishes them."""
