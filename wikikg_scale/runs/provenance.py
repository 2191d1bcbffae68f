"""The provenance of a result: its graph, hardware, software versions and settings."""

import platform
import socket
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from wikikg_scale.config.schema import Config
from wikikg_scale.distributed.world import World
from wikikg_scale.graph.prepared import Graph

PACKAGES = ("wikikg-scale", "torch", "triton", "numba", "numpy", "pyarrow", "ogb")


def collect_provenance(config: Config, graph: Graph, world: World) -> dict[str, Any]:
    """Return the provenance entries of `results.json`. All ranks must call it."""
    hosts, devices = zip(*world.all_gather_object((socket.gethostname(), _get_device_name(world.device))), strict=True)
    package_versions = {name: distribution.version for name in PACKAGES for distribution in distributions(name=name)}
    return {
        "graph": {"name": graph.name, "checksum": graph.checksum, "negatives": graph.negatives_origin},
        "hardware": {
            "device": world.device.type,
            "names": sorted(set(devices)),
            "ranks": world.size,
            "nodes": len(set(hosts)),
            "threads": torch.get_num_threads(),
            "platform": platform.platform(),
        },
        "versions": {"python": platform.python_version(), **package_versions, "cuda": torch.version.cuda},
        "config": asdict(config),
    }


def _get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((x.partition(":")[2].strip() for x in lines if x.startswith("model name")), platform.machine())
