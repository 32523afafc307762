# Host memory, then the server valkey.url.
name: valkey
