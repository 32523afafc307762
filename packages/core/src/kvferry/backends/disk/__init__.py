"""The disk tier."""

from kvferry.backends.disk.storage import DiskStorage

__all__ = ["DiskStorage"]
