"""`kvferry bench suite=tiers`."""
