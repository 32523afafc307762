"""Layout-aware copies of KV-cache blocks between a device and host memory. Needs no vLLM."""

from kvferry_kernels.cache_engine import CacheEngine, CacheEngineConfig

__all__ = ["CacheEngine", "CacheEngineConfig"]
