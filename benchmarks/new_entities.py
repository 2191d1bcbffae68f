"""Compare inductive link prediction on ILPC 2022 with a frequency baseline.

    python -m benchmarks.new_entities DIRECTORY [train flags]

DIRECTORY contains train.txt, inference.txt, inference_validation.txt and inference_test.txt.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import wikikg_scale
from benchmarks.measure import CONFIGS_DIRECTORY
from wikikg_scale.config.parsing import ConfigParser
from wikikg_scale.evaluation.metrics import compute_rank_metrics
from wikikg_scale.graph.filter_index import load_filter_index
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, get_directed_relation
from wikikg_scale.kernels import cpu
from wikikg_scale.kernels.interface import Scores, Spans


def compute_frequency_ranks(graph: Graph, split: str, side: Side) -> torch.Tensor:
    """Compute filtered ranks, scoring each entity by how often it is the relation's target in the train split."""
    train = graph.triples("train")
    queries = graph.triples(split)
    filter_index = load_filter_index(graph, SPLITS)
    counts = np.zeros((graph.num_relations, graph.num_entities), np.float32)
    np.add.at(counts, (train.relation, train.get_query_and_target(side)[1]), 1)
    query_entity, target = queries.get_query_and_target(side)
    scores = Scores(torch.tensor(counts[queries.relation, target])[None], torch.tensor(counts[queries.relation])[None])
    bounds = (
        torch.tensor(x)[None]
        for x in filter_index.get_spans(get_directed_relation(queries.relation, side), query_entity)
    )
    cpu.mask_known_targets(
        scores.negative, torch.arange(graph.num_entities)[None], Spans(torch.tensor(filter_index.targets), *bounds)
    )
    return 1 + cpu.count_higher_scores(scores)[0].double() / 2


def main(directory: Path, flags: list[str]) -> None:
    config = ConfigParser().parse_command(["--config", f"{CONFIGS_DIRECTORY}/ilpc2022/attention.yaml", *flags])[0]
    with tempfile.TemporaryDirectory() as run_directory:
        model = wikikg_scale.train(directory / "train.txt", config, out=run_directory)
        held_out = {"valid": directory / "inference_validation.txt", "test": directory / "inference_test.txt"}
        inductive_model = model.with_new_entities(
            directory / "inference.txt", valid=held_out["valid"], test=held_out["test"], alone=True
        )
        baseline = {
            x: compute_rank_metrics(
                torch.stack([compute_frequency_ranks(inductive_model.graph, x, side) for side in Side])
            )
            for x in held_out
        }
        metrics = {
            "entities": inductive_model.graph.num_entities,
            "encoder": inductive_model.evaluate("filtered"),
            "frequency": baseline,
        }
        print(json.dumps({"parameters": model.results["parameters"], **metrics}, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
