"""The commands that need vLLM."""
