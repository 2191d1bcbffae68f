"""`wikikg-scale train --dry-run`."""

import os

from wikikg_scale.cli.console import align_columns, is_rank_zero
from wikikg_scale.config.settings import Settings
from wikikg_scale.diagnostics.memory_estimate import MemoryEstimate, format_gigabytes
from wikikg_scale.errors import require
from wikikg_scale.machine.capacity import get_node_memory_limit
from wikikg_scale.machine.runtime import select_device
from wikikg_scale.runs.resolution import load_stored_settings, resolve_config_and_graph


def print_memory_estimate(explicit_settings: Settings, world_size: int | None) -> None:
    """Print the estimated memory per rank. It needs no GPU, so it works for `cuda` on a login node."""
    rank_count = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
    require(rank_count >= 1, f"--world-size must be at least 1, not {rank_count}.")
    config, graph = resolve_config_and_graph(explicit_settings, load_stored_settings(explicit_settings))
    device = select_device("auto").type if config.runtime.device == "auto" else config.runtime.device
    estimate = MemoryEstimate(config, graph, rank_count, device)
    rows = [[component.name, format_gigabytes(component.size_bytes)] for component in estimate.compute_items()]
    rows += [
        ["peak", format_gigabytes(estimate.peak_bytes)],
        ["lower bound", format_gigabytes(estimate.required_bytes)],
    ]
    if is_rank_zero():
        print(f"Estimated memory of each rank, on {rank_count} x {device}:\n{align_columns(rows, [False, True])}")
        if device == "cpu":
            print(f"This node has {format_gigabytes(get_node_memory_limit())} for all its ranks.")
