import re

import numpy as np
import pytest

import wikikg_scale
from tests.reranking.graphs import SHORT_RUN_SETTINGS, train_short_run
from tests.using import get_labelled_triples, run_command
from wikikg_scale import UserError
from wikikg_scale.config.defaults import resolve_defaults
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.holdout import create_holdout
from wikikg_scale.runs.task import build_run_task

pytestmark = pytest.mark.usefixtures("isolated_cache")


def make_pairs(count):
    pairs = np.unique(np.sort(np.random.default_rng(0).integers(300, size=(2 * count, 2))), axis=0)
    pairs = np.random.default_rng(0).permutation(pairs[pairs[:, 0] != pairs[:, 1]])[:count]
    return [(f"e{first}", f"e{second}") for first, second in pairs]


def make_linked_triples():
    """`meets` is symmetric, and half of its pairs are also linked by `calls`, which is not."""
    pairs = make_pairs(2400)
    rows = [(head, "meets", tail) for pair in pairs[:1600] for head, tail in (pair, pair[::-1])]
    return rows + [(head, "calls", tail) for head, tail in pairs[800:]]


def measure_holdout_links(source, directory, train_on_all=False):
    """Return the fractions of the holdout that have their inverse, and any edge between their entities, in training."""
    graph = prepare(source, PrepareConfig(train_on_all=train_on_all))
    config, run = resolve_defaults({"data": "graph", "evidence.hold_back": 400}, graph), RunDirectory(directory)
    run.initialise_run(config, graph)
    create_holdout(config, build_run_task(config, graph, None), run)
    triples = get_labelled_triples(graph, "train")
    holdout = {triples[row] for row in run.read_holdout_rows()}
    train = set(triples) - holdout
    pairs = {frozenset(row[::2]) for row in train}
    assert 395 <= len(holdout) <= 400
    return np.mean([row[::-1] in train for row in holdout]), np.mean([frozenset(row[::2]) in pairs for row in holdout])


@pytest.mark.parametrize(
    ("get_group", "has_inverses", "has_links"),
    [
        (lambda row: row, True, True),
        (lambda row: (min(row[::2]), max(row[::2]), row[1]), False, True),
        (lambda row: (min(row[::2]), max(row[::2])), False, False),
    ],
    ids=["triples", "inverses", "pairs"],
)
def test_holdout_is_drawn_like_given_validation_split(tmp_path, get_group, has_inverses, has_links):
    rows = make_linked_triples()
    groups = sorted(set(map(get_group, rows)))
    valid_groups = {groups[index] for index in np.random.default_rng(0).choice(len(groups), 200, replace=False)}
    valid = [row for row in rows if get_group(row) in valid_groups]
    source = {"train": sorted(set(rows) - set(valid)), "valid": valid}
    fractions = measure_holdout_links(source, tmp_path)
    for fraction, is_expected in zip(fractions, (has_inverses, has_links), strict=True):
        assert fraction > 0.2 if is_expected else fraction == 0


def test_train_on_all_holds_back_inverses_together(tmp_path):
    inverse_fraction, link_fraction = measure_holdout_links(make_linked_triples(), tmp_path, train_on_all=True)
    assert inverse_fraction == 0 and link_fraction > 0.2


def make_graph_with_small_relation(size):
    return make_linked_triples()[:2000] + [(head, "treats", tail) for head, tail in make_pairs(3000)[-size:]]


def test_small_held_out_relation_gets_reranker_by_default(tmp_path):
    model = train_short_run(make_graph_with_small_relation(600), tmp_path / "run", prepare={"hold_out": "treats"})
    assert model.results["valid"]["triples"] == 60 and model.results["with_evidence"]["fitted_on"]["triples"] == 200


def test_tiny_relation_is_reported_before_training_without_advice(tmp_path, caplog):
    caplog.set_level("INFO", "wikikg_scale")

    def check_log(*_):
        assert "gets no reranker" in caplog.text and "--evidence.hold_back" not in caplog.text

    settings = {"prepare": {"hold_out": "treats"}, "on_validation": check_log}
    model = train_short_run(make_graph_with_small_relation(300), tmp_path / "run", **settings)
    with pytest.raises(UserError, match="too few training triples") as error:
        model.explain("e1", "treats", "e2")
    assert "wikikg-scale evidence" not in str(error.value)


def test_advice_for_too_few_validation_triples_gives_reranker(tmp_path):
    path = tmp_path / "graph.tsv"
    path.write_text("".join("\t".join(row) + "\n" for row in make_linked_triples()[:1000]))
    arguments = [
        "train",
        "--data",
        path,
        *(x for key, value in SHORT_RUN_SETTINGS.items() for x in (f"--{key}", value)),
    ]
    log = run_command(*arguments, "--out", tmp_path / "first").err
    advice = re.search(r"Train again with (\S+ \d+) and another --out", log)
    assert advice[0] in run_command("evidence", tmp_path / "first").err
    assert run_command(*arguments, *advice[1].split(), "--out", tmp_path / "second").status == 0
    assert "with_evidence" in wikikg_scale.load(tmp_path / "second").results
