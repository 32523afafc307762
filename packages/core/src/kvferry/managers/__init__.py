"""The manager, which knows what is cached, and the policies, which say what leaves."""
