"""Hydra config groups. This file lets Hydra find them in an installed package."""
