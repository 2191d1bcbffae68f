"""Random sequences of train, update, warm start and export never report a triple that an ancestor was trained on.

The expected values are computed here from sets of labels, with none of the package's leakage or inverse detection.
"""

import random
import shutil
from collections import Counter

import pyarrow as pa
import pytest

from tests.using import get_labelled_triples, train_briefly
from wikikg_scale import UserError

OPERATION_COUNT = 7
EXPECTED_REJECTIONS = ("it was trained on", "consists mostly of triples", "already contains all")


def make_all_triples(rng):
    """`friend` is near the threshold for a symmetric relation, so that a subset can fall on either side of it."""
    triples = set()
    for relation, inverse, inverse_fraction in (
        ("spouse", "spouse", 1),
        ("friend", "friend", 0.75),
        ("parent", "child", 1),
        ("likes", None, 0),
    ):
        for _ in range(60):
            head, tail = (f"e{index}" for index in rng.sample(range(40), 2))
            triples.add((head, relation, tail))
            if rng.random() < inverse_fraction:
                triples.add((tail, inverse, head))
    return sorted(triples)


def sample_graph(all_triples, rng):
    """Drop some entity pairs, some single triples, and sometimes one of the two inverse relations."""
    dropped_pairs = {frozenset((head, tail)) for head, _, tail in all_triples if rng.random() < 0.15}
    dropped_relation = rng.choice([None, None, "parent", "child"])
    drop_probability = rng.choice([0, 0.1, 0.25])
    return [
        (head, relation, tail)
        for head, relation, tail in all_triples
        if {head, tail} not in dropped_pairs and relation != dropped_relation and rng.random() >= drop_probability
    ]


def find_inverse_relations(triples):
    """Return the pairs (r, s), in both orders, where at least 80% of the triples (h, r, t) have a match (t, s, h)."""
    counts = Counter(relation for _, relation, _ in triples)
    matches = Counter(
        (relation, other) for head, relation, tail in triples for other in counts if (tail, other, head) in triples
    )
    pairs = {pair for pair, count in matches.items() if count >= 0.8 * counts[pair[0]]}
    return pairs | {pair[::-1] for pair in pairs}


def train_on_sample(all_triples, rng, trained, output_directory, **settings):
    triples = sample_graph(all_triples, rng)
    split_method = rng.choice(["random", "random", "random", "given", "none"])
    if split_method == "given":
        candidates = [triple for triple in triples if triple not in trained] if rng.random() < 0.7 else triples
        test = rng.sample(candidates, min(10, len(candidates)))
        splits = {"train": [triple for triple in triples if triple not in test], "test": test}
        return train_briefly(splits, output_directory, **settings)
    prepare = {"seed": rng.randrange(100), "train_on_all": split_method == "none"}
    return train_briefly(triples, output_directory, prepare=prepare, **settings)


def apply_operation(operation, model, all_triples, rng, trained, output_directory):
    if operation == "update":
        return model.update(rng.sample(all_triples, 120), output_directory)
    if operation == "init_from":
        return train_on_sample(all_triples, rng, trained, output_directory, init_from=model.path)
    export = model.export(f"{output_directory}-export", rng.choice(["parquet", "npy"]))
    moved_export = export.rename(f"{export}-moved")
    new_model = train_on_sample(all_triples, rng, trained, output_directory, init_vectors=moved_export)
    shutil.rmtree(moved_export)
    return new_model


def assert_no_leakage(model, all_triples, trained):
    """`trained` has the training triples of `model` and of all its ancestors."""
    held_out = {triple for split in ("valid", "test") for triple in get_labelled_triples(model.graph, split)}
    assert not held_out & trained
    if model.graph.manifest.split_method == "random":
        graph_triples = held_out | set(get_labelled_triples(model.graph, "train"))
        pairs = find_inverse_relations(graph_triples) | find_inverse_relations(graph_triples | trained)
        inverses = {(tail, s, head) for head, relation, tail in held_out for r, s in pairs if r == relation}
        assert not inverses & trained
    rows = model.ranks(
        pa.table(list(zip(*all_triples, strict=True)), ["head", "relation", "tail"]), skip_unknown=True
    ).to_pylist()
    assert not {(row["head"], row["relation"], row["tail"]) for row in rows if row["left_out"] is None} & trained


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_no_reported_triple_was_trained_on_by_any_ancestor(isolated_cache, tmp_path, seed):
    rng = random.Random(seed)
    all_triples = make_all_triples(rng)
    model = train_briefly(sample_graph(all_triples, rng), tmp_path / "first")
    trained = set(get_labelled_triples(model.graph, "train"))
    for index in range(OPERATION_COUNT):
        operation = rng.choice(["update", "init_from", "init_vectors"])
        try:
            new_model = apply_operation(operation, model, all_triples, rng, trained, tmp_path / f"{index}-{operation}")
        except UserError as error:
            assert any(message in str(error) for message in EXPECTED_REJECTIONS), error
            continue
        shutil.rmtree(model.path)
        model = new_model
        trained |= set(get_labelled_triples(model.graph, "train"))
        assert_no_leakage(model, all_triples, trained)
    assert model.path.name != "first"
