"""The `kvferry` program: one file per command."""
