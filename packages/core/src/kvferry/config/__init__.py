"""Settings. Only `compose` imports Hydra."""
