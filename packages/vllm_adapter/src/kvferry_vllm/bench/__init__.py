"""Benchmarks that run vLLM's own code beside kvferry."""
