"""Runs, pickled models and a tuning history stored by 6d13017 open with the same results, and resume.

For each encoder, `<encoder>.yaml` is the config, `runs/` has the finished run with its reranker and task, and
`<encoder>.json` has that release's outputs. Its `resumed` are the results after extending the run to 36 steps.
A pickle holds absolute paths. These start with /proc/self/cwd, so they resolve inside any copy of the directory.
"""

import json
import pickle
import pickletools
import shutil
import sys
from pathlib import Path

import pytest

import wikikg_scale
from wikikg_scale.storage.checksums import read_json, write_json

needs_procfs = pytest.mark.skipif(sys.platform != "linux", reason="the pickled paths need /proc/self/cwd")


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch, isolated_cache):
    shutil.copytree(Path(__file__).parent / "6d13017", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["table", "attention"])
def encoder(request):
    return request.param


def read_expected(encoder):
    return json.loads(Path(f"{encoder}.json").read_text())


def assert_same_metrics(actual, expected):
    for split in ("valid", "test"):
        for name, value in expected[split].items():
            assert actual[split][name] == pytest.approx(value, rel=1e-6), (split, name)


def assert_same_outputs(model, expected):
    evaluation = model.evaluate()
    assert evaluation["task"] == expected["evaluation"]["task"]
    assert_same_metrics(evaluation, expected["evaluation"])
    assert_same_metrics(evaluation["with_evidence"], expected["evaluation"]["with_evidence"])
    assert model.embed("e1").tolist() == expected["embedding"]
    for key, query in (("tails", {"head": "e1"}), ("heads", {"tail": "e1"})):
        actual = model.predict(relation="sibling", k=3, **query).to_pylist()
        for actual_row, row in zip(actual, expected[key], strict=True):
            assert actual_row == row | {name: pytest.approx(row[name], rel=1e-3) for name in ("score", "probability")}


def test_stored_run_gives_same_outputs(encoder):
    expected = read_expected(encoder)
    assert_same_outputs(wikikg_scale.load(expected["run"]), expected)


def test_same_command_finds_finished_run_and_keeps_its_reranker(encoder):
    run = Path(read_expected(encoder)["run"])
    paths = run / "results.json", run / "evidence" / "stage.json"
    before = [path.read_bytes() for path in paths]
    assert wikikg_scale.train(config=f"{encoder}.yaml").path == run.absolute()
    assert [path.read_bytes() for path in paths] == before


def test_stored_reranker_that_did_not_help_keeps_embedding_order():
    run = Path(read_expected("table")["run"])
    description_path = run / "evidence" / "stage.json"
    write_json(description_path, read_json(description_path) | {"helps": False})
    results = wikikg_scale.load(run).evaluate()
    assert not results["with_evidence"]["helps"] and results["with_evidence"]["test"] == results["test"]


def test_stored_run_resumes_to_same_metrics(encoder):
    expected = read_expected(encoder)
    results = wikikg_scale.train(out=expected["run"], train={"steps": 36}, runtime={"device": "cpu"}).results
    assert results["resumed_from_step"] == expected["resumed"]["resumed_from_step"]
    for split in ("valid", "test"):  # float32 rounding differs between processors, and can swap adjacent ranks
        assert results[split]["mr"] == pytest.approx(expected["resumed"][split]["mr"], rel=1e-3)


@needs_procfs
def test_pickled_model_gives_same_outputs(encoder):
    assert_same_outputs(pickle.loads(Path(f"{encoder}.pickle").read_bytes()), read_expected(encoder))


@needs_procfs
def test_pickled_model_keeps_new_entities():
    model = pickle.loads(Path("new-entities.pickle").read_bytes())
    assert model.embed("newcomer").tolist() == read_expected("attention")["newcomer"]
    assert model.evaluate()["test"]["triples"] == read_expected("attention")["evaluation"]["test"]["triples"]


@needs_procfs
def test_repickled_model_references_no_internal_class():
    pickled = pickle.dumps(pickle.loads(Path("new-entities.pickle").read_bytes()))
    strings = {argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)}
    assert {text for text in strings if text.startswith("wikikg_scale.")} == {"wikikg_scale.trained_model"}
    assert pickle.loads(pickled).embed("newcomer").tolist() == read_expected("attention")["newcomer"]


def test_tuning_history_resumes_with_its_trials():
    pytest.importorskip("optuna")
    history = Path("tuned/trials.json")
    stored_trials = json.loads(history.read_text())["trials"]
    settings = {"model": {"width": 8}, "train": {"steps": 12}, "runtime": {"device": "cpu"}}
    wikikg_scale.tune("graph", out="tuned", minutes=0.03, **settings)
    assert stored_trials and json.loads(history.read_text())["trials"][: len(stored_trials)] == stored_trials
