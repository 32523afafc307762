"""Moving blocks between a device cache and the host pool."""
