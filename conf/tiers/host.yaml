# Host memory alone.
name: host
