"""Measure peak memory and checkpoint write time at scale. Requires Linux.

    python -m benchmarks.scale memory --work DIR   # 25M entities on 4 ranks: needs 10 GB of memory and 15 GB of disk
    python -m benchmarks.scale save --work DIR     # ogbl-wikikg2's 2 GB table: needs 8 GB of disk

`memory` trains, saves, evaluates and exports.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from wikikg_scale import cli
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.data.synthetic import SyntheticSpec
from wikikg_scale.diagnostics.memory_estimate import MemoryEstimate, format_gigabytes
from wikikg_scale.distributed.world import World
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.tables.vectors import RowBlock

RECIPE = Path(__file__).parent.parent / "configs/wikikg2/transerr.yaml"
GRAPH_SPEC = SyntheticSpec("synthetic-25m", entities=25_006_040, train=16_000_000, valid=5_000, test=5_000)
WORLD_SIZE, EMBEDDING_DIM, STEP_COUNT = 4, 64, 40


def read_proc_value(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[0])


def get_mapped_graph_bytes(cache: Path) -> int:
    """Return the resident bytes of the graph's read-only files, in the cache or linked into the run directory."""
    maps = re.findall(r"^\S+-\S+ (?:\S+ +){4}(.*)\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.M)
    return 1024 * sum(int(size) for file, size in maps if file.startswith(str(cache)) or "/graph/" in file)


def monitor_memory(cache: Path, stop_event: threading.Event) -> dict[str, int]:
    """Track peak RSS in 0.5 s intervals, with and without the graph pages resident at each interval's start."""
    peak = peak_without_graph = 0
    while not stop_event.is_set():
        graph_bytes = get_mapped_graph_bytes(cache)
        stop_event.wait(0.5)
        high_water_mark = 1024 * read_proc_value("status", "VmHWM")
        Path("/proc/self/clear_refs").write_text("5")
        peak, peak_without_graph = max(peak, high_water_mark), max(peak_without_graph, high_water_mark - graph_bytes)
    return {"peak": peak, "peak_without_graph": peak_without_graph}


def run_monitored(report_path: Path, arguments: list[str]) -> int:
    """Run a `wikikg-scale` command, and write this rank's peak RSS to `report_path` suffixed with the rank."""
    with ThreadPoolExecutor(1) as executor:
        peaks = executor.submit(
            monitor_memory, report_path.with_name("cache").resolve(), stop_event := threading.Event()
        )
        try:
            exit_code = cli.main(arguments)
        finally:
            stop_event.set()
    report_path.with_suffix(f".{os.environ.get('RANK', 0)}").write_text(json.dumps(peaks.result()))
    return exit_code


def launch_monitored(work_directory: Path, world_size: int, *arguments: object) -> list[dict[str, Any]]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={world_size}"] * (world_size > 1)
    command = [sys.executable, *launcher, "-m", "benchmarks.scale", "rank", "--work", work_directory, *arguments]
    subprocess.run([str(x) for x in command], check=True)
    return [json.loads((work_directory / f"memory.{rank}").read_text()) for rank in range(world_size)]


def format_peaks(peaks: dict[str, Any]) -> str:
    without_graph, with_graph = format_gigabytes(peaks["peak_without_graph"]), format_gigabytes(peaks["peak"])
    return f"peak {without_graph} without the graph's files, {with_graph} with"


def benchmark_memory(work_directory: Path) -> None:
    run_directory, cache = work_directory / "run", work_directory / "cache"
    for directory in (run_directory, work_directory / "export", cache / "derived"):
        shutil.rmtree(directory, ignore_errors=True)
    graph = prepare(GRAPH_SPEC, PrepareConfig(cache=str(cache)))
    options = [f"--config={RECIPE}", f"--data={graph.directory}", f"--prepare.cache={cache}", f"--out={run_directory}"]
    options += [
        f"--model.width={EMBEDDING_DIM}",
        f"--train.steps={STEP_COUNT}",
        "--train.validations=1",
        "--runtime.device=cpu",
    ]
    rank_peaks = launch_monitored(work_directory, WORLD_SIZE, "train", *options)
    export_peaks = launch_monitored(work_directory, 1, "export", run_directory, "--out", work_directory / "export")[0]
    config = RunDirectory(run_directory).read_config()
    estimate = MemoryEstimate(config, graph, WORLD_SIZE, "cpu").peak_bytes
    print(f"estimate: {format_gigabytes(estimate)}")
    for rank, peaks in enumerate(rank_peaks):
        print(f"rank {rank}: {format_peaks(peaks)}, {peaks['peak'] / estimate:.0%} of the estimate")
    print(f"export: {format_peaks(export_peaks)}")
    for directory in (run_directory, work_directory / "export"):
        shutil.rmtree(directory)


def benchmark_save(work_directory: Path) -> None:
    """Time full checkpoint saves (validation, checksums, deleting the old one), alternating with raw fsynced writes."""
    table = torch.rand(SyntheticSpec().entities, 200)
    plain_path = work_directory / "plain"
    store = CheckpointStore(work_directory / "checkpoints", World(table.device))
    save_seconds = []
    write_seconds = []
    for step in range(1, 6):
        start_time = time.perf_counter()
        store.save(step, {"table": [RowBlock(0, table)]}, {"best_step": None})
        save_seconds.append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
        with open(plain_path, "wb") as file:
            file.write(table.numpy().data)
            os.fsync(file.fileno())
        write_seconds.append(time.perf_counter() - start_time)
        plain_path.unlink()
    shutil.rmtree(store.directory)
    for name, seconds in (("save", save_seconds), ("plain write", write_seconds)):
        print(f"{name}: median {statistics.median(seconds):.2f} s of {', '.join(f'{x:.2f}' for x in seconds)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=["memory", "save", "rank"])
    parser.add_argument("--work", type=Path, required=True, help="scratch directory, used only by this script")
    options, command_arguments = parser.parse_known_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.case == "rank":
        return run_monitored(options.work / "memory", command_arguments)
    (benchmark_memory if options.case == "memory" else benchmark_save)(options.work)
    return 0


if __name__ == "__main__":
    sys.exit(main())
