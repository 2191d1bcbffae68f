"""Time `--help`, prediction and export on a run of ogbl-wikikg2's size. RUN is trained if it does not exist.

python -m benchmarks.predict_speed RUN [--only help cold loaded batch export]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import wikikg_scale
from wikikg_scale.data.synthetic import SyntheticSpec

RECIPE = Path(__file__).parent.parent / "configs/wikikg2/transerr.yaml"
GRAPH_SPEC = SyntheticSpec("synthetic-predict", valid=2000, test=2000)
PARTS = ("help", "cold", "loaded", "batch", "export")


def print_timing(title: str, function: Callable[[], object], repeat_count: int) -> None:
    """Print the median wall time and CPU time. CPU time is far less sensitive to other load on the machine."""
    times = []
    for _ in range(repeat_count):
        start_times = np.array([time.perf_counter(), sum(os.times()[:4])])
        function()
        times.append([time.perf_counter(), sum(os.times()[:4])] - start_times)
    wall_seconds, cpu_seconds = np.median(times, 0)
    print(f"{title}: {wall_seconds:.2f} s, {cpu_seconds:.2f} s of CPU", flush=True)


def run_cli_process(*arguments: object) -> int:
    """Run `wikikg-scale` in a new process and return its peak resident bytes, mapped pages included."""
    program = (
        "import sys; from wikikg_scale.cli import main; from wikikg_scale.machine.peak import get_peak_rss; "
        "status = main(); print(get_peak_rss(), file=sys.stderr); sys.exit(status)"
    )
    process = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, check=True)
    return int(process.stderr.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    run_directory = options.run
    if not (run_directory / "results.json").exists():
        wikikg_scale.train(GRAPH_SPEC, RECIPE, out=run_directory, train={"steps": 50, "validations": 1})
    model = wikikg_scale.load(run_directory)
    graph = model.graph
    train = model.graph.triples("train")
    top_relation = int(np.bincount(train.relation).argmax())
    heads = graph.entity_labels.take(np.unique(train.head[train.relation == top_relation])[:1000]).to_pylist()
    relation = graph.relation_labels[top_relation].as_py()
    print(
        f"{graph.num_entities:,} entities, dimension {model.config.model.width}, {len(os.sched_getaffinity(0))} cores"
    )
    for arguments in (["--help"], ["train", "--help"]) if "help" in options.only else ():
        print_timing(
            " ".join(arguments), partial(subprocess.check_output, [sys.executable, "-m", "wikikg_scale", *arguments]), 3
        )
    if "cold" in options.only:
        print_timing(
            "one query, new process",
            partial(run_cli_process, "predict", run_directory, "--head", heads[0], "--relation", relation),
            3,
        )
    if "loaded" in options.only:
        model.predict(heads[0], relation)
        print_timing("one query, loaded model", partial(model.predict, heads[1], relation), 7)
        print_timing(
            "one query, loaded model, no reranker", partial(model.predict, heads[1], relation, evidence=False), 7
        )
    with tempfile.TemporaryDirectory(dir=run_directory.parent) as directory:
        queries_path, output_path = Path(directory, "queries.tsv"), Path(directory, "predictions.parquet")
        queries_path.write_text("".join(f"{head}\t{relation}\n" for head in heads))
        if "batch" in options.only:
            print_timing(
                f"{len(heads):,} queries",
                partial(run_cli_process, "predict", run_directory, "--queries", queries_path, "--out", output_path),
                1,
            )
        if "export" in options.only:
            peaks: list[int] = []
            print_timing(
                "export",
                lambda: peaks.append(run_cli_process("export", run_directory, "--out", Path(directory, "export"))),
                1,
            )
            print(f"export's peak memory: {peaks[0] / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
