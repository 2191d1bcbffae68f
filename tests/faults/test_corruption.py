"""Corrupt run files, divergence, a full disk and an unshared file system."""

import shutil
import subprocess
import sys

import pytest

from tests.faults.runs import (
    SETTINGS,
    STEPS,
    assert_same_run,
    list_saved_steps,
    open_checkpoint,
    read_run_json,
    train_in_rank_local_directory,
    train_to_completion,
)
from tests.ranks import RankProcesses
from wikikg_scale.cli import main

UNSHARE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def get_table_shard(run, step):
    return next(run.glob(f"checkpoints/step-{step}/table.weights-*"))


@pytest.mark.parametrize("line", [b'{"kind": "tra', b"\xff\0\0", b"[]"])
def test_corrupt_metrics_log_line_is_reported_and_log_is_preserved(finished_run, line):
    log = finished_run / "metrics.jsonl"
    first_line, remainder = log.read_bytes().split(b"\n", 1)
    log.write_bytes(corrupt_bytes := b"\n".join([first_line, line, remainder]))
    assert f"{log}, line 2 is corrupt" in train_to_completion(finished_run, f"--train.steps={STEPS + 1}", status=1)
    assert log.read_bytes() == corrupt_bytes


@pytest.mark.parametrize(("corrupt", "ranks"), [(truncate_file, 1), (flip_middle_bit, 2)])
def test_corrupt_shard_is_reported_and_resume_uses_previous_checkpoint(
    unfinalised_run, reference_run, capsys, corrupt, ranks
):
    shard = get_table_shard(unfinalised_run, STEPS)
    corrupt(shard)
    corrupt_bytes = shard.read_bytes()
    assert main(["evaluate", str(unfinalised_run)]) == 1
    assert str(shard) in capsys.readouterr().err

    assert str(shard) in train_to_completion(unfinalised_run, ranks=ranks)
    assert read_run_json(unfinalised_run, "results")["resumed_from_step"] == STEPS // 2
    assert (unfinalised_run / f"checkpoints/damaged-step-{STEPS}" / shard.name).read_bytes() == corrupt_bytes
    assert_same_run(unfinalised_run, reference_run, 1e-9)


def test_corrupt_best_checkpoint_fails_evaluation_until_best_is_reselected(run, capsys):
    tiny_learning_rate = "--optimiser.rate=1e-30"  # so that the first validation stays the best
    train_to_completion(run, tiny_learning_rate)
    assert read_run_json(run, "results")["best_step"] == STEPS // 2
    flip_middle_bit(get_table_shard(run, STEPS // 2))
    assert main(["evaluate", str(run)]) == 1
    assert str(get_table_shard(run, STEPS // 2)) in capsys.readouterr().err

    assert "is lost" in train_to_completion(run, tiny_learning_rate)
    assert (read_run_json(run, "results")["best_step"], read_run_json(run, "results")["lost_best_step"]) == (
        STEPS,
        STEPS // 2,
    )
    assert read_run_json(run, "results.previous")["best_step"] == STEPS // 2
    assert main(["summarise", str(run)]) == 0
    assert "because its best one was corrupt" in capsys.readouterr().out


def test_diverged_run_fails_and_saves_only_finite_weights(run):
    assert "diverged" in train_to_completion(run, "--optimiser.rate=1e307", "--checkpoint.every_steps=1", status=1)
    assert read_run_json(run, "status")["state"] == "failed"
    assert not (run / "results.json").exists()
    assert all(
        open_checkpoint(run, step).read_array("table.weights").isfinite().all() for step in list_saved_steps(run)
    )


def test_full_disk_is_reported_and_run_resumes_on_larger_disk(run, reference_run, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE_MOUNTS, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace, for a small file system")
    checkpoint_bytes = sum(x.stat().st_blocks * 512 for x in (reference_run / f"checkpoints/step-{STEPS}").iterdir())
    graph_bytes = sum(x.stat().st_blocks * 512 for x in (reference_run / "graph").iterdir())
    script = 'size=$1 disk=$2 copy=$3; shift 3; mount -t tmpfs -o "size=$size" none "$disk" && "$@" --out "$disk/run"'
    script += '; status=$?; cp -r "$disk/run" "$copy"; exit $status'
    (tmp_path / "disk").mkdir()
    arguments = [
        str(graph_bytes + checkpoint_bytes * 7 // 4),
        tmp_path / "disk",
        run,
        sys.executable,
        "-m",
        "wikikg_scale",
        "train",
    ]
    job = subprocess.run(
        [*UNSHARE_MOUNTS, "sh", "-c", script, "sh", *arguments, *SETTINGS], capture_output=True, text=True, check=False
    )
    assert job.returncode == 1 and "Traceback" not in job.stderr
    assert "Cannot write a checkpoint" in job.stderr and "No space left on device" in job.stderr
    assert read_run_json(run, "status")["state"] == "failed"
    assert [x.name for x in (run / "checkpoints").iterdir()] == [f"step-{STEPS // 2}"]
    train_to_completion(run)
    assert_same_run(run, reference_run)


def test_moved_run_resumes_without_cache_or_source(unfinalised_run, reference_run, tmp_path, monkeypatch):
    shutil.rmtree(unfinalised_run / f"checkpoints/step-{STEPS}")
    monkeypatch.setenv("WIKIKG_SCALE_CACHE", str(tmp_path / "empty"))
    train_to_completion(unfinalised_run, "--data", unfinalised_run / "graph")
    assert_same_run(unfinalised_run, reference_run)


def test_run_directory_invisible_to_one_rank_is_reported_at_startup(isolated_cache, tmp_path):
    with RankProcesses(2, tmp_path / "log", train_in_rank_local_directory, tmp_path) as job:
        assert job.wait(60) == [1, 1]
    assert "Rank 1 on " in job.log.read_text() and "cannot write to the run directory" in job.log.read_text()
    assert not any(tmp_path.glob("*/run/run.json"))
