"""Moves chunks between host slots and the storage tiers, off the scheduler's thread."""
