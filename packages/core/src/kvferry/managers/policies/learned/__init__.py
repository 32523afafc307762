"""The learned policy: what came back (history), a model of it (hazard), and the ranking."""
