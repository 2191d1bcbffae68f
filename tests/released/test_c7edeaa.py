"""Runs stored by c7edeaa open with the same outputs, and their original command finds and resumes them.

For each encoder, `settings.yaml` is the config, without `out`, and `runs/` has the run, interrupted after step 9.
`answers.json` has that release's outputs for the run, and under `unbroken` the results of an uninterrupted run.
"""

import json
import shutil
from pathlib import Path

import pytest

import wikikg_scale
from tests.using import run_command

FIXTURE_DIRECTORY = Path(__file__).parent


@pytest.fixture(params=["table", "attention"])
def stored(request, tmp_path, monkeypatch, isolated_cache):
    """The run directory, copied into the working directory, and the expected outputs."""
    shutil.copytree(FIXTURE_DIRECTORY / "c7edeaa" / request.param, tmp_path, dirs_exist_ok=True)
    shutil.copy(FIXTURE_DIRECTORY / "triples.tsv", tmp_path)
    monkeypatch.chdir(tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    return run, json.loads(Path("answers.json").read_text())


def assert_same_metrics(actual, expected):
    for split in ("valid", "test"):
        assert actual[split] == pytest.approx(expected[split], rel=1e-12)


def test_stored_run_gives_same_outputs(stored):
    run, expected = stored
    model, relation = wikikg_scale.load(run), expected["relation"]
    assert_same_metrics(model.evaluate(), expected["evaluation"])
    for key, query in (("tails", {"head": "e1"}), ("heads", {"tail": "e1"})):
        actual = model.predict(relation=relation, k=3, **query).to_pylist()
        assert actual == [row | {"score": pytest.approx(row["score"], rel=1e-12)} for row in expected[key]]
    if "newcomer" in expected:
        extended = model.with_new_entities([("newcomer", relation, "e1"), ("e2", relation, "newcomer")])
        assert extended.embed("newcomer").tolist() == pytest.approx(expected["newcomer"], abs=1e-6)


def test_same_command_resumes_to_same_metrics(stored):
    run, expected = stored
    model = wikikg_scale.train(config="settings.yaml")
    assert model.path.resolve() == run and model.results["resumed_from_step"] == 9
    assert_same_metrics(model.results, expected["unbroken"])


def test_run_directory_alone_resumes_to_same_metrics(stored):
    run, expected = stored
    Path("triples.tsv").unlink()
    assert run_command("train", "--out", run, "--runtime.device", "cpu").status == 0
    assert_same_metrics(wikikg_scale.load(run).results, expected["unbroken"])
