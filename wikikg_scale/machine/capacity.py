"""Memory limits of a rank and of a node."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # data preparation uses this module, and should not pay for importing PyTorch
    import torch


def get_rank_memory_limit(device: "torch.device") -> int:
    """Return a rank's memory limit in bytes: its GPU's memory, or the node's limit divided by the local world size."""
    if device.type == "cuda":
        import torch

        return torch.cuda.get_device_properties(device).total_memory
    return get_node_memory_limit() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_node_memory_limit(root: Path = Path("/")) -> int:
    """Return the physical memory in bytes, or the cgroup limit of a Slurm job or container if that is lower."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_cgroup_limits(root)])


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of its ancestors, for cgroup v1 or v2."""
    cgroup_file = root / "proc/self/cgroup"
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup = Path(name.lstrip("/"))
            limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
            for ancestor in (cgroup, *cgroup.parents):
                with suppress(OSError, ValueError):  # the cgroup is not mounted, or its limit is "max"
                    yield int((root / "sys/fs/cgroup" / controllers / ancestor / limit_file).read_text())
