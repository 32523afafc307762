"""One rank's part of the pool, and the check that the machine can hold it."""

import mmap
import os
from pathlib import Path

from kvferry.config.sizes import format_size
from kvferry.errors import SettingError


def map_pool(size: int) -> mmap.mmap:
    """Map exactly `size` zeroed bytes.

    The memory is a memfd: it has no name to leave behind after a kill, and no /dev/shm limit.
    """
    descriptor = os.memfd_create("kvferry-pool")
    try:
        os.ftruncate(descriptor, size)
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


def check_memory(pool_bytes: int, replicas: int = 1, root: Path = Path("/")) -> None:
    """Refuse pools that would end in an out-of-memory kill."""
    limit, owner = _memory_limit(root)
    if pool_bytes * replicas > limit:
        asked = format_size(pool_bytes * replicas)
        if replicas > 1:
            asked += f" ({replicas} data-parallel replicas of {format_size(pool_bytes)})"
        raise SettingError(
            f"The host pool needs {asked} on this node, but {owner} {format_size(limit)}. "
            "Lower host.size."
        )


def _memory_limit(root: Path) -> tuple[int, str]:
    total_kib = (root / "proc/meminfo").read_text().partition("MemTotal:")[2].split()[0]
    limits = [(int(total_kib) * 1024, "the machine has")]
    for file in _cgroup_limit_files(root):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append((int(text), "the cgroup's memory limit is"))
    return min(limits)


def _cgroup_limit_files(root: Path) -> list[Path]:
    """The limits of this process's cgroup and of its ancestors, in cgroup v1 and v2."""
    membership = root / "proc/self/cgroup"
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        files += [mount / folder / name for folder in (group, *group.parents)]
    return files
