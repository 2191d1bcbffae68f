"""Compare restricted evaluation with PyKEEN's on the same TransE embeddings. Needs `pip install pykeen==1.11.1`.

python -m benchmarks.restricted_evaluation [--data codex-s]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import TransE
from pykeen.triples import CoreTriplesFactory

import wikikg_scale
from wikikg_scale.graph.prepared import SPLITS

PYKEEN_METRIC_NAMES = {"mrr": "inverse_harmonic_mean_rank", "mr": "arithmetic_mean_rank", "hits@10": "hits_at_10"}


def convert_to_pykeen(model: wikikg_scale.TrainedModel, train: torch.Tensor, directory: Path) -> TransE:
    export_directory = model.export(directory, "npy")
    factory = CoreTriplesFactory(train, model.graph.num_entities, model.graph.num_relations)
    pykeen_model = TransE(
        triples_factory=factory, embedding_dim=model.config.model.width, scoring_fct_norm=1, random_seed=0
    )
    for file, [representation] in (
        ("entities", pykeen_model.entity_representations),
        ("relations", pykeen_model.relation_representations),
    ):
        weights = representation._embeddings.weight
        weights.data = torch.from_numpy(np.load(export_directory / f"{file}.npy")).view_as(weights)
    return pykeen_model


def compare_evaluators(model: wikikg_scale.TrainedModel, directory: Path) -> None:
    graph = model.graph
    splits = {split: torch.from_numpy(np.stack(graph.triples(split), 1)).long() for split in SPLITS}
    pykeen_model = convert_to_pykeen(model, splits["train"], directory)
    train = splits["train"]
    test = splits["test"]

    def print_comparison(title: str, options: dict[str, Any], triples: torch.Tensor, **pykeen_options: Any) -> None:
        pykeen_metrics = RankBasedEvaluator().evaluate(
            pykeen_model, triples, 64, additional_filter_triples=list(splits.values()), use_tqdm=False, **pykeen_options
        )
        metrics = model.evaluate(**options)["test"]
        side = options.get("side", "both")
        pairs = (
            f"{x} {metrics[x]:.6f} / {pykeen_metrics.get_metric(f'{side}.realistic.{name}'):.6f}"
            for x, name in PYKEEN_METRIC_NAMES.items()
        )
        print(f"{title}, {metrics['triples']:,} triples: {', '.join(pairs)}")

    relations = test[:, 1].bincount().argsort(descending=True)[:3].tolist()
    labels = graph.relation_labels.take(relations).to_pylist()
    candidate_ids = list(range(0, graph.num_entities, 2))
    seen_targets = train[train[:, 1] == relations[0], 2].unique()
    relation_filter = {"restrict_relations_to": relations, "pre_filtered_triples": False}
    print_comparison("three relations", {"relation": labels}, test, **relation_filter)
    print_comparison(
        "three relations, head side", {"relation": labels, "side": "head"}, test, targets=["head"], **relation_filter
    )
    candidate_options = {"relation": labels, "among": graph.entity_labels.take(candidate_ids)}
    print_comparison(
        "half of the entities as candidates",
        candidate_options,
        test,
        restrict_entities_to=candidate_ids,
        **relation_filter,
    )
    print_comparison(
        "one relation, its training tails as candidates",
        {"relation": labels[0], "side": "tail", "among_answers": True},
        test[(test[:, 1] == relations[0]) & torch.isin(test[:, 2], seen_targets)],
        targets=["tail"],
        restrict_entities_to=seen_targets.tolist(),
        do_time_consuming_checks=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="codex-s")
    settings: dict[str, Any] = {
        "model.score": "transe",
        "model.width": 32,
        "train.steps": 100,
        "evidence.enabled": False,
    }
    with tempfile.TemporaryDirectory() as directory:
        model = wikikg_scale.train(parser.parse_args().data, out=Path(directory, "run"), **settings)
        print("wikikg-scale / PyKEEN")
        compare_evaluators(model, Path(directory, "embeddings"))


if __name__ == "__main__":
    main()
