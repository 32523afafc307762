"""The storage tiers inside vLLM."""
