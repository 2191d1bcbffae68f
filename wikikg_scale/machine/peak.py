"""Peak memory of a process. Imports only the standard library, so that measuring does not increase it."""

import re
import resource
import sys
from pathlib import Path


def get_peak_rss() -> int:
    """Return the peak resident set size in bytes. Prefers VmHWM, as Linux's `ru_maxrss` starts at the parent's."""
    if sys.platform == "linux" and (match := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())):
        return 1024 * int(match[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
