"""Descriptions of caches, layouts and pools. Plain numbers only."""
