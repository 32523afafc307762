"""Name the hardware that a figure was measured on."""

import os
import platform
import re
from pathlib import Path


def describe_cpu() -> str:
    name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
