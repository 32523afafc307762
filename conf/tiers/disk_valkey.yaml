# Host memory, then the folder disk.path, then the server valkey.url.
name: disk_valkey
