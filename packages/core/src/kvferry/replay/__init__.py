"""Replay traffic through the manager that serves, to see what a cache would hit."""
