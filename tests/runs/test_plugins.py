"""User-defined encoders, scores and losses, in every command."""

import json
import shutil
from pathlib import Path

import pytest

from tests.using import run_command, run_with_torchrun
from wikikg_scale.runs.plugins import REGISTRIES

PLUGIN = Path(__file__).with_name("toy_plugin.py")
PLUGIN_OPTIONS = "--model.encoder projected --model.score shifted --loss.kind squared --optimiser.rate 0.02"
SHORT_RUN_OPTIONS = (
    "--data demo --model.width 16 --sampling.negatives 16 --train.validations 1 --evidence.enabled false"
)
QUERY_OPTIONS = "--head silver_moonfern --relation grows_in --keep-known --format json"


@pytest.fixture
def registry_reset(isolated_cache):
    original_entries = {key: dict(registry) for key, registry in REGISTRIES.items()}

    def restore_registries():
        for key, registry in REGISTRIES.items():
            registry.clear()
            registry.update(original_entries[key])

    yield restore_registries
    restore_registries()


def run_training(run, *flags, steps=150):
    return run_command("train", "--out", run, "--train.steps", steps, *SHORT_RUN_OPTIONS.split(), *flags)


def read_test_mrr(run):
    return json.loads((run / "results.json").read_text())["test"]["mrr"]


def test_plugin_encoder_score_and_loss_support_train_resume_predict_and_export(tmp_path, registry_reset):
    run = tmp_path / "run"
    assert run_training(run, "--plugin", PLUGIN, *PLUGIN_OPTIONS.split()).status == 0
    assert read_test_mrr(run) > 0.15, "chance is below 0.01"
    registry_reset()
    assert run_command("train", "--out", run, "--train.steps", 160, f"--plugin={PLUGIN}").status == 0
    assert len(json.loads(run_command("predict", run, *QUERY_OPTIONS.split()).out)) == 10
    assert run_command("export", run, "--out", tmp_path / "vectors", "--format", "npy").status == 0
    assert json.loads((tmp_path / "vectors/export.json").read_text())["parts"] == ["translation", "bias"]


@pytest.mark.parametrize("name", ["shifted", "transe"])
def test_run_requires_its_plugin_and_never_executes_it_implicitly(tmp_path, registry_reset, name):
    plugin, run, marker = tmp_path / "mine.py", tmp_path / "run", tmp_path / "was-run"
    plugin.write_text(
        PLUGIN.read_text().replace('SCORES["shifted"]', f"SCORES[{name!r}]") + f"open({str(marker)!r}, 'w').close()\n"
    )
    assert run_training(run, "--plugin", plugin, "--model.score", name, steps=2).status == 0
    registry_reset()
    marker.unlink()
    for arguments in (["predict", run, *QUERY_OPTIONS.split()], ["evaluate", run], ["train", "--out", run]):
        outcome = run_command(*arguments)
        assert outcome.status == 1 and f"--plugin {plugin}" in outcome.err
    assert run_command("report", run).status == 0 and not marker.exists()
    assert run_command("evaluate", run, "--plugin", shutil.move(plugin, tmp_path / "moved.py")).status == 0


def test_plugin_error_is_reported_with_line_number(tmp_path, registry_reset):
    (tmp_path / "bad.py").write_text("import torch\ntorch.nothing\n")
    assert "bad.py, line 2: AttributeError" in run_training(tmp_path / "run", "--plugin", tmp_path / "bad.py").err


@pytest.mark.parametrize("loss_name", ["margin-ranking", "binary-cross-entropy"])
def test_losses_without_kernel_learn_with_fused_score(tmp_path, isolated_cache, loss_name):
    assert run_training(tmp_path / "run", "--loss.kind", loss_name, "--optimiser.rate", 0.02).status == 0
    assert read_test_mrr(tmp_path / "run") > 0.15


@pytest.mark.slow
def test_plugin_training_on_two_ranks_matches_one_rank(tmp_path, registry_reset):
    flags = ["--plugin", PLUGIN, *PLUGIN_OPTIONS.split(), "--runtime.dtype", "float64"]
    assert run_training(tmp_path / "one", *flags, steps=20).status == 0
    outcome = run_with_torchrun(
        "train", "--out", tmp_path / "two", "--train.steps", 20, *SHORT_RUN_OPTIONS.split(), *flags
    )
    assert outcome.status == 0, outcome.err
    assert read_test_mrr(tmp_path / "two") == pytest.approx(read_test_mrr(tmp_path / "one"), abs=1e-9)
