# Adaptive replacement: protect prefixes that a second request has used.
name: arc
