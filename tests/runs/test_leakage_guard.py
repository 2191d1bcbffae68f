import shutil

import pytest

from tests.data.samples import make_random_triples
from tests.using import get_labelled_triples, train_briefly
from wikikg_scale import UserError

ROWS = make_random_triples(330, 30, 3)


def get_held_out_triples(model):
    return {*get_labelled_triples(model.graph, "valid"), *get_labelled_triples(model.graph, "test")}


@pytest.fixture(scope="module")
def source_model(isolated_cache, tmp_path_factory):
    return train_briefly(ROWS[:300], tmp_path_factory.mktemp("first"))


def test_extended_graph_holds_out_no_trained_triple_and_resumes_without_source_run(source_model, tmp_path, caplog):
    source_copy = shutil.copytree(source_model.path, tmp_path / "earlier")
    with caplog.at_level("INFO", "wikikg_scale"):
        warm_started = train_briefly(ROWS, tmp_path / "warm", init_from=source_copy)
    held_out, train = get_held_out_triples(warm_started), set(get_labelled_triples(warm_started.graph, "train"))
    assert (
        len(held_out) == 60
        and not held_out & set(get_labelled_triples(source_model.graph, "train"))
        and held_out | train == set(ROWS)
    )
    assert "30 valid and 30 test triples that" in caplog.text
    shutil.rmtree(source_copy)
    extended = train_briefly(ROWS, warm_started.path, init_from=f"{source_copy}/", **{"train.steps": 4})
    assert extended.results["resumed_from_step"] == 2 and get_held_out_triples(extended) == held_out
    with pytest.raises(UserError, match="different run"):
        train_briefly(ROWS[1:], warm_started.path, init_from=source_model.path, **{"train.steps": 4})


def test_triples_trained_by_ancestor_run_are_not_held_out(source_model, tmp_path):
    second = train_briefly(ROWS[:40], tmp_path / "second", init_from=source_model.path)
    third = train_briefly(ROWS, tmp_path / "third", init_from=second.path)
    assert get_held_out_triples(third) and not get_held_out_triples(third) & {
        *get_labelled_triples(source_model.graph, "train"),
        *get_labelled_triples(second.graph, "train"),
    }
    same_graph_model = train_briefly(ROWS[:300], tmp_path / "again", init_from=source_model.path)  # it inherits no rows
    assert get_held_out_triples(
        train_briefly(ROWS[:300], tmp_path / "last", init_from=same_graph_model.path)
    ) == get_held_out_triples(source_model)


def test_given_splits_that_leak_trained_triples_are_rejected(source_model, tmp_path):
    train = get_labelled_triples(source_model.graph, "train")
    with pytest.raises(UserError, match="trained on 3 of the validation and test triples"):
        train_briefly({"train": train[3:], "test": train[:5]}, tmp_path / "run", init_from=source_model.path)
    assert not (tmp_path / "run").exists()
    model = train_briefly({"train": train, "test": train[:5]}, tmp_path / "run", init_from=source_model.path)
    assert get_labelled_triples(model.graph, "test") == train[:5]
