# Host memory, then the folder disk.path.
name: disk
