"""Train ComplEx with PyTorch-BigGraph. Runs in the peers' virtual environment, given a `Job` directory."""

import logging
import re
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torchbiggraph.config import parse_config
from torchbiggraph.edgelist import EdgeList
from torchbiggraph.entitylist import EntityList
from torchbiggraph.graph_storages import EDGE_STORAGES, ENTITY_STORAGES, RELATION_TYPE_STORAGES
from torchbiggraph.train import train_and_report_stats

from benchmarks.peers.job import Job

# PyTorch-BigGraph's FB15k example config. The job sets the dimension and the negatives.
BASE_CONFIG = {
    "entities": {"all": {"num_partitions": 1}},
    "relations": [{"name": "all_edges", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}],
    "dynamic_relations": True,
    "global_emb": False,
    "comparator": "dot",
    "loss_fn": "softmax",
    "lr": 0.1,
    "eval_fraction": 0,
}


class ChunkTimeHandler(logging.Handler):
    """Collects the training time logged for each edge chunk, which excludes loading, shuffling and saving."""

    def __init__(self) -> None:
        super().__init__()
        self.chunks: list[tuple[int, float]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.search(r"Processed (\d+) edges in ([\d.]+) s", record.getMessage()):
            self.chunks.append((int(match[1]), float(match[2])))


def write_graph(job: Job, path: str) -> None:
    """Write the graph with PyTorch-BigGraph's storage classes; its importer takes 15 minutes for 16M triples."""
    entities, relations, edges = (
        x.make_instance(path) for x in (ENTITY_STORAGES, RELATION_TYPE_STORAGES, EDGE_STORAGES)
    )
    entities.prepare()
    entities.save_count("all", 0, job.num_entities)
    relations.save_count(job.num_relations)
    head, relation, tail = torch.from_numpy(np.random.default_rng(0).permutation(job.splits["train"]).T.copy())
    with edges.save_edges_by_appending(0, 0) as appender:
        appender.append_edges(EdgeList(EntityList.from_tensor(head), EntityList.from_tensor(tail), relation))


def main(job: Job) -> None:
    graph_directory = str(job.directory / "graph")
    handler = ChunkTimeHandler()
    write_graph(job, graph_directory)
    paths = {
        "entity_path": graph_directory,
        "edge_paths": [graph_directory],
        "checkpoint_path": str(job.directory / "checkpoints"),
    }
    # With the default hogwild_delay, the second worker is idle for the first two seconds.
    config = parse_config(BASE_CONFIG | paths | {"hogwild_delay": 0} | job.settings["config"])
    logging.getLogger("torchbiggraph").addHandler(handler)
    logging.getLogger("torchbiggraph").setLevel(logging.INFO)
    for _ in islice(train_and_report_stats(config), job.settings["chunks"]):
        pass
    triple_count, seconds = np.sum(handler.chunks[1:], 0)  # skip the first chunk, which includes worker start-up
    job.save_metrics({"triples_per_second": triple_count / seconds})


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])))
