# Learn from traffic which prefixes return, and when. Acts as lru until it has evidence.
name: learned
