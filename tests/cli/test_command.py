import json
import os
import signal
import subprocess
import sys

import pytest

from tests.using import make_cycle_triples, run_command, run_with_torchrun, train_briefly
from wikikg_scale import cli
from wikikg_scale.trained_model import TrainedModel


def test_help_imports_no_heavy_library():
    program = """
import contextlib, sys
from wikikg_scale.cli import COMMANDS, main
for arguments in [["--help"], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(arguments)
print("loaded:", sorted({"torch", "numpy", "pyarrow", "numba"} & set(sys.modules)))
"""
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert out.count("usage: wikikg-scale") == len(cli.COMMANDS) + 1 and out.endswith("loaded: []\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("trian", 2, "Unknown command 'trian'"),
        ("train --train.stepz 3", 2, "Did you mean --train.steps?"),
        ("train --train.steps many", 2, "train.steps"),
        ("export run", 2, "out"),
        ("predict run --head a", 2, "Give two or all of --head"),
        ("predict run --relation r --head", 2, "--head needs a label"),
        ("predict run --relation r --head a --head b", 2, "more than once"),
        ("predict run --relation r --head a --out predictions.xlsx", 2, "Give --format"),
        ("train --model.width 10", 1, "multiple of 4"),
        ("prepare nowhere.tsv", 1, "nowhere.tsv"),
        ("evaluate nowhere", 1, "nowhere is not a run"),
        ("report nowhere", 1, "nowhere is not a run"),
    ],
)
def test_error_prints_one_message_and_sets_exit_status(
    isolated_cache, tmp_path, monkeypatch, arguments, status, message
):
    monkeypatch.chdir(tmp_path)
    result = run_command(*arguments.split())
    assert (result.status, result.out, result.err.count("error: ")) == (status, "", 1) and message in result.err
    assert not any(tmp_path.iterdir())


def test_prepare_train_evaluate_export_and_report_work_in_sequence(isolated_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command("prepare", "demo", "--out", "graph").out == "graph\n"
    summary = run_command("train", "--data", "graph", "--out", "run", "--train.steps", 3, "--model.width", 8).out
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert summary.startswith("run: 7,104 parameters") and f"{results['test']['mrr']:.4f}" in summary
    assert summary.endswith(run_command("evaluate", "run").out)
    evaluation = json.loads(run_command("evaluate", "run", "--json").out)
    assert evaluation.pop("with_evidence").items() <= results["with_evidence"].items()
    assert evaluation.items() <= results.items()
    ogb_evaluation = json.loads(run_command("evaluate", "run", "--json", "--protocol", "ogb").out)
    assert ogb_evaluation["protocol"] == "ogb" and ogb_evaluation["test"]["mr"] < results["test"]["mr"]
    assert "entities.parquet" in run_command("export", "run", "--out", "vectors").out
    assert run_command("report", "run").out == "run/report.html\n"


def test_two_rank_evaluation_matches_single_process_and_prints_once(demo_model):
    result = run_with_torchrun("evaluate", demo_model.path, "--json", "--runtime.device", "cpu")
    assert result.status == 0, result.err
    assert json.loads(result.out)["test"]["mrr"] == pytest.approx(demo_model.results["test"]["mrr"], abs=1e-4)


def test_two_rank_export_matches_single_process(demo_model, tmp_path):
    result = run_with_torchrun("export", demo_model.path, "--out", tmp_path / "two")
    assert result.status == 0 and result.out.count("entities.parquet") == 1, result.err
    expected_directory = demo_model.export(tmp_path / "one")
    assert all(
        path.read_bytes() == (tmp_path / "two" / path.name).read_bytes() for path in expected_directory.iterdir()
    )


def test_two_ranks_print_usage_error_once():
    result = run_with_torchrun("train", "--train.stepz", 3)
    assert result.status == 1 and result.err.count("error: Unknown option") == 1


def test_broken_pipe_prints_no_traceback(demo_model, tmp_path):
    (tmp_path / "queries.tsv").write_text("silver_moonfern\tgrows_in\n" * 100)
    arguments = ["predict", demo_model.path, "--queries", tmp_path / "queries.tsv", "-k", "500", "--format", "csv"]
    command_line = [sys.executable, "-m", "wikikg_scale", *arguments]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'"query"')
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)


def test_keyboard_interrupt_prints_no_traceback_and_leaves_no_partial_file(demo_model, tmp_path, monkeypatch):
    def predict_then_interrupt(model, *_):
        yield model.predict("silver_moonfern", "grows_in")
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(TrainedModel, "predict_each", predict_then_interrupt)
    result = run_command("predict", demo_model.path, "--queries", "any", "--out", tmp_path / "predictions.csv")
    assert (result.status, result.err) == (130, "Interrupted.\n") and not any(tmp_path.iterdir())


def test_outputs_in_dataset_directory_are_not_parsed_as_triples(demo_model, tmp_path):
    (tmp_path / "g.csv").write_text("head,relation,tail\na,r,b\n")
    before = run_command("prepare", tmp_path)
    demo_model.export(tmp_path / "vectors")
    (tmp_path / "c.yaml").write_text("seed: 1\n")
    assert run_command("report", demo_model.path, "--out", tmp_path / "report.html").status == 0
    assert before.status == 0 and run_command("prepare", tmp_path).out == before.out
    run_command(
        "predict", demo_model.path, "--relation", "grows_in", "--tail", "marsh", "--out", tmp_path / "predictions.csv"
    )
    result = run_command("prepare", tmp_path)
    assert result.status == 1 and "predictions.csv has [" in result.err


@pytest.mark.parametrize(("name", "manifest"), [("export", "export.json"), ("prepare", "graph.json")])
def test_output_to_working_directory_keeps_that_directory(demo_model, tmp_path, monkeypatch, name, manifest):
    monkeypatch.chdir(tmp_path)
    assert run_command(name, demo_model.path if name == "export" else "demo", "--out", ".").status == 0
    assert manifest in os.listdir(".")


def test_new_display_names_update_existing_run_but_not_runs_sharing_its_graph(isolated_cache, tmp_path):
    rows = make_cycle_triples("abcd")
    other_model = train_briefly(rows, tmp_path / "other")
    train_briefly(rows, tmp_path / "run")
    (tmp_path / "names.tsv").write_text("a\tAlpha\n")
    named_model = train_briefly(rows, tmp_path / "run", prepare={"names": tmp_path / "names.tsv"})
    assert named_model.graph.entity_names[0].as_py() == "Alpha" and other_model.graph.entity_names is None


def test_evaluate_uses_cache_directory_of_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WIKIKG_SCALE_CACHE", str(tmp_path / "default"))
    splits = {"train": make_cycle_triples("abcd"), "test": [("a", "next", "c")]}
    run = train_briefly(splits, tmp_path / "run", prepare={"cache": tmp_path / "cache"}).path
    assert run_command("evaluate", run).status == 0
    (tmp_path / "cache").rename(tmp_path / "moved")
    assert run_command("evaluate", run, "--prepare.cache", tmp_path / "moved").status == 0
    assert not (tmp_path / "default").exists()
    assert run_command("evaluate", run).status == 0
    assert (tmp_path / "default").exists()
