"""Measure the time and peak memory of `prepare`, each case in a new process with an empty cache.

    python benchmarks/import_speed.py text --work DIR   # 1.6M and 16M labelled triples in one TSV file
    python benchmarks/import_speed.py rdf --work DIR    # 1M and 10M triples in N-Triples, with a label for each entity
    python benchmarks/import_speed.py ogb --work DIR    # a zip in OGB's layout, of ogbl-wikikg2's size

`text` also runs PyTorch-BigGraph's importer on the smaller file, if `torchbiggraph` is installed. The
inputs are generated into DIR and reused: 0.4 GB for `text`, 1.7 GB for `rdf`, 10 GB for `ogb`.
Memory is read from /proc.
"""

import argparse
import codecs
import contextlib
import gzip
import importlib.util
import io
import multiprocessing
import pickle
import struct
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.data.synthetic import SyntheticSpec, generate_graph
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side
from wikikg_scale.machine.peak import get_peak_rss

TEXT_SIZES = (1_600_000, 16_000_000)
RDF_SIZES = (1_000_000, 10_000_000)
PICKLE_CHUNK_SIZE = 1 << 22


def generate_labelled_triples(triple_count: int) -> pa.Table:
    """Generate shuffled triples with labels such as Q123 and P45, and ogbl-wikikg2's skew and mean degree."""
    graph = generate_graph(SyntheticSpec("text", triple_count * 10 // 64, 535, triple_count, 0, 0, False), seed=0)
    head, relation, tail = graph.splits["train"]
    columns = [graph.entities.take(head), graph.relations.take(relation), graph.entities.take(tail)]
    return pa.table(columns, ["head", "relation", "tail"])


def write_text(path: Path, triple_count: int) -> None:
    options = pa.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pa.csv.write_csv(generate_labelled_triples(triple_count), path, options)


def write_rdf(path: Path, triple_count: int) -> None:
    """Write N-Triples with Wikidata IRIs. `triple_count` excludes the rdfs:label statements."""
    table = generate_labelled_triples(triple_count)
    entity = "<http://www.wikidata.org/entity/{}>"
    link = f"{entity} <http://www.wikidata.org/prop/direct/{{}}> {entity} .\n"
    label = f'{entity} <http://www.w3.org/2000/01/rdf-schema#label> "the item {{}}"@en .\n'
    with open(path, "w") as file:
        for batch in table.to_batches(1 << 16):
            file.writelines(map(link.format, *batch.to_pydict().values()))
        file.writelines(label.format(name, name) for name in table["head"].unique().to_pylist())


def write_ogb(path: Path) -> None:
    """Write an uncompressed zip in OGB's layout, with only the members that the importer reads."""
    graph = prepare("synthetic-wikikg2")
    mappings = {"nodeidx2entityid": graph.entity_labels, "reltype2relid": graph.relation_labels}
    with zipfile.ZipFile(path, "w") as archive:
        for name, labels in mappings.items():
            text = io.BytesIO()
            pa.csv.write_csv(pa.table({"index": np.arange(len(labels)), "label": labels}), text)
            archive.writestr(f"wikikg-v2/mapping/{name}.csv.gz", gzip.compress(text.getvalue(), 1))
        for split in SPLITS:
            with (
                archive.open(f"wikikg-v2/split/time/{split}.pt", "w", force_zip64=True) as member,
                zipfile.ZipFile(member, "w") as container,
                container.open("archive/data.pkl", "w", force_zip64=True) as data,
            ):
                _pickle_split(graph, split, data)


class _Reduced:
    """An object whose `__reduce__` returns `value`."""

    def __init__(self, *value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return self.value


def _pickle_split(graph: Graph, split: str, file: IO[bytes]) -> None:
    """Stream a protocol 2 pickle of int64 arrays, of which `torch.save` would hold several copies in memory.

    Protocol 2 is the most expensive to read, because it encodes an array's bytes as text.
    """
    arrays = dict(zip(("head", "relation", "tail"), graph.triples(split), strict=True))
    for side in Side if split != "train" else []:
        rows = np.arange(graph.triples(split).size)
        arrays[f"{side.name.lower()}_neg"] = graph.read_fixed_negatives(split, side, rows)
    rebuild, empty = tuple(np.empty(0).__reduce__())[:2]
    skeleton = {}
    for key, array in arrays.items():
        data = _Reduced(codecs.encode, (f"<{key}>", "latin1"))
        skeleton[key] = _Reduced(rebuild, empty, (1, array.shape, np.dtype(np.int64), False, data))
    remainder = pickle.dumps(skeleton, protocol=2)
    for key, array in arrays.items():
        prefix, remainder = remainder.split(struct.pack("<I", len(key) + 2) + f"<{key}>".encode())
        chunks = np.array_split(array.reshape(-1), array.size // PICKLE_CHUNK_SIZE + 1)
        size = 8 * array.size + sum(np.count_nonzero(chunk.view(np.uint8) >= 128) for chunk in chunks)
        file.write(prefix + struct.pack("<I", size))
        for chunk in chunks:
            file.write(chunk.astype(np.int64).tobytes().decode("latin1").encode())
    file.write(remainder)


def import_with_wikikg_scale(path: Path, cache_directory: str) -> float:
    start_time = time.perf_counter()
    prepare(path, PrepareConfig(cache=cache_directory))
    return time.perf_counter() - start_time


def import_with_biggraph(path: Path, cache_directory: str) -> float:
    from torchbiggraph.config import EntitySchema, RelationSchema
    from torchbiggraph.converters.import_from_tsv import convert_input_data

    entities = {"all": EntitySchema(num_partitions=1)}
    relations = [RelationSchema(name="all", lhs="all", rhs="all")]
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        outputs = [f"{cache_directory}/edges"]
        convert_input_data(entities, relations, cache_directory, outputs, [path], 0, 2, 1, dynamic_relations=True)
    return time.perf_counter() - start_time


def _run_importer(importer: Callable[[Path, str], float], path: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(dir=path.parent) as cache_directory:
        seconds = importer(path, cache_directory)
    return seconds, get_peak_rss() / 1e9


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_import(label: str, importer: Callable[[Path, str], float], path: Path, triple_count: int) -> float:
    seconds, peak_gigabytes = run_in_new_process(_run_importer, importer, path)
    size = f"{triple_count:>11,} triples {path.stat().st_size / 1e6:>6,.0f} MB"
    print(
        f"{label:<17}{size} {seconds:7.2f} s {triple_count / seconds:>10,.0f} triples/s {peak_gigabytes:6.2f} GB peak"
    )
    return triple_count / seconds


def ensure_input(path: Path, write: Callable[..., None], *arguments: Any) -> Path:
    if not path.exists():
        run_in_new_process(write, path.with_suffix(".partial"), *arguments)
        path.with_suffix(".partial").rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["text", "rdf", "ogb"])
    parser.add_argument("--work", type=Path, required=True, help="directory for the generated inputs")
    parser.add_argument("--inputs-only", action="store_true", help="generate the inputs and stop")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.case == "ogb":
        spec = SyntheticSpec()
        inputs = {spec.train + spec.valid + spec.test: ensure_input(options.work / "wikikg-v2.zip", write_ogb)}
    elif options.case == "rdf":
        inputs = {size: ensure_input(options.work / f"{size}.nt", write_rdf, size) for size in RDF_SIZES}
    else:
        inputs = {size: ensure_input(options.work / f"{size}.tsv", write_text, size) for size in TEXT_SIZES}
    if options.inputs_only:
        return
    throughputs = [
        measure_import("wikikg-scale", import_with_wikikg_scale, path, size) for size, path in inputs.items()
    ]
    if options.case == "text" and importlib.util.find_spec("torchbiggraph"):
        peer_throughput = measure_import("PyTorch-BigGraph", import_with_biggraph, inputs[TEXT_SIZES[0]], TEXT_SIZES[0])
        print(
            "speedup over PyTorch-BigGraph: "
            + ", ".join(f"{throughput / peer_throughput:.1f}" for throughput in throughputs)
        )


if __name__ == "__main__":
    main()
