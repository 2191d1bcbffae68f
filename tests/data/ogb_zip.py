"""Write a prepared graph as a zip in the layout of OGB's wikikg-v2.zip."""

import gzip
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from wikikg_scale.graph.negatives import load_evaluation_negatives
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Side, Triples


def write_ogb_zip(graph, path, compression=zipfile.ZIP_STORED, **save_options):
    """Write `graph` to `path`. `save_options` go to `torch.save`, to select the pickle protocol or legacy format."""
    edges = Triples.concatenate(*(graph.triples(split) for split in SPLITS))
    tables = {
        "raw/edge": {"head": edges.head, "tail": edges.tail},
        "raw/edge_reltype": {"relation": edges.relation},
        "raw/num-node-list": {"count": [graph.num_entities]},
        "raw/num-edge-list": {"count": [edges.size]},
        "mapping/nodeidx2entityid": {
            "node idx": np.arange(graph.num_entities),
            "entity id": graph.entity_labels,
        },
        "mapping/reltype2relid": {"reltype": np.arange(graph.num_relations), "rel id": graph.relation_labels},
    }
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("wikikg-v2/RELEASE_v1.txt", "Version 1\n")
        archive.mkdir("wikikg-v2/processed")
        for name, columns in tables.items():
            archive.writestr(f"wikikg-v2/{name}.csv.gz", _encode_csv_gz(columns, header=name.startswith("mapping")))
        for split in SPLITS:
            with archive.open(f"wikikg-v2/split/time/{split}.pt", "w", force_zip64=True) as member:
                torch.save(build_split_arrays(graph, split), member, **save_options)
    return path


def build_split_arrays(graph, split):
    triples = graph.triples(split)
    arrays = {key: column.astype(np.int64) for key, column in zip(("head", "relation", "tail"), triples, strict=True)}
    for side in Side if split != "train" else []:
        negatives = load_evaluation_negatives(graph, split, side, np.arange(triples.size))
        arrays["head_neg" if side == Side.HEAD else "tail_neg"] = negatives.astype(np.int64)
    return arrays


def _encode_csv_gz(columns, header):
    sink = pa.BufferOutputStream()
    pa.csv.write_csv(pa.table(columns), sink, pa.csv.WriteOptions(include_header=header))
    return gzip.compress(sink.getvalue(), compresslevel=1)
