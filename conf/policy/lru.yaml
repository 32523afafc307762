# Evict the prefix that was used longest ago, from its end.
name: lru
