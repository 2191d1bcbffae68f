"""Graceful stops on a signal or a stop file."""

import os
import signal
import threading
import time

import pytest
from filelock import FileLock

from tests.faults.runs import (
    SETTINGS,
    STEPS,
    assert_same_run,
    has_started,
    list_saved_steps,
    read_run_json,
    start_training,
    train_to_completion,
)
from wikikg_scale.config.parsing import ConfigParser
from wikikg_scale.data.prepare import prepare
from wikikg_scale.distributed.stop import STOP_FILE_VARIABLE, STOP_SIGNALS, Stopped, StopRequest, listen_for_stop
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.orchestration import fit
from wikikg_scale.orchestration import train as training


def make_config(run):
    return ConfigParser().parse_command([*SETTINGS, "--out", str(run)])[0]


def assert_stopped_and_saved(run):
    assert read_run_json(run, "status")["state"] == "stopped"
    assert not (run / "results.json").exists()
    assert 0 < list_saved_steps(run)[-1] < STEPS
    return list_saved_steps(run)[-1]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_repeated_signal_saves_checkpoint_and_run_resumes_exactly(run, reference_run, signal_number):
    with start_training(run) as job:
        job.wait_until(lambda: has_started(run))
        while job.all_alive and read_run_json(run, "status")["state"] == "running":
            job.send_signal(signal_number)
            time.sleep(0.001)
        assert job.wait(60)[0] in (128 + signal_number, -signal_number)  # a forked process runs no exit handlers
    step = assert_stopped_and_saved(run)
    train_to_completion(run)
    assert read_run_json(run, "results")["resumed_from_step"] == step
    assert_same_run(run, reference_run)


def test_signal_to_one_rank_stops_all_ranks_and_run_resumes_at_other_world_size(run, reference_run):
    with start_training(run, ranks=3) as job:
        job.wait_until(lambda: has_started(run))
        job.send_signal(signal.SIGUSR1, rank=2)
        assert job.wait(60) == [128 + signal.SIGUSR1] * 3
    assert_stopped_and_saved(run)
    assert "Traceback" not in job.log.read_text()
    train_to_completion(run)
    assert_same_run(run, reference_run, 1e-9)


def test_stop_does_not_wait_for_next_logging_step(run, tmp_path, monkeypatch):
    monkeypatch.setenv(STOP_FILE_VARIABLE, str(tmp_path / "stop"))
    with start_training(run, "--train.steps=1000000", "--train.log_every=1000000") as job:
        job.wait_until(lambda: "Training" in job.log.read_text())
        (tmp_path / "stop").touch()
        assert job.wait(60) == [0]
    assert read_run_json(run, "status")["state"] == "stopped"
    assert len(list_saved_steps(run)) == 1


def test_timed_checkpoints_are_saved_between_logging_steps_without_changing_result(run, reference_run):
    with start_training(run, "--checkpoint.every_minutes=1e-9") as job:
        job.wait_until(lambda: any(step % 25 for step in list_saved_steps(run)))
        assert job.wait(120) == [0]
    assert_same_run(run, reference_run)


def test_ranks_waiting_for_graph_preparation_stop_immediately(run, tmp_path, monkeypatch):
    name = prepare("demo").directory.name
    monkeypatch.setenv("WIKIKG_SCALE_CACHE", str(tmp_path))
    monkeypatch.setenv(STOP_FILE_VARIABLE, str(tmp_path / "stop"))
    with FileLock(tmp_path / "graphs" / f".{name}.lock"), start_training(run, ranks=2) as job:
        assert job.wait(2) == [None, None]
        (tmp_path / "stop").touch()
        assert job.wait(60) == [0, 0]
    assert not run.exists()


def test_stop_during_final_evaluation_writes_no_results_and_resume_finishes(run, reference_run, monkeypatch):
    scorer = LoadedRun.build_scorer

    def create_scorer_then_signal(*arguments, **options):
        result = scorer(*arguments, **options)
        signal.raise_signal(signal.SIGTERM)
        return result

    previous_handlers = [signal.getsignal(signal_number) for signal_number in STOP_SIGNALS]
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(LoadedRun, "build_scorer", create_scorer_then_signal)
        training.train(make_config(run))
    assert [signal.getsignal(signal_number) for signal_number in STOP_SIGNALS] == previous_handlers
    assert read_run_json(run, "status")["state"] == "stopped"
    assert not (run / "results.json").exists()
    train_to_completion(run)
    assert read_run_json(run, "results")["resumed_from_step"] == STEPS
    assert_same_run(run, reference_run)


def test_stop_during_validation_keeps_validation_result(run, reference_run, monkeypatch):
    stop, summarise = StopRequest(), fit.compute_rank_metrics
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(fit, "compute_rank_metrics", lambda ranks: stop.handle_signal(signal.SIGTERM) or summarise(ranks))
        training.train(make_config(run), stop=stop)
    assert assert_stopped_and_saved(run) > STEPS // 2
    train_to_completion(run)
    assert_same_run(run, reference_run)


def test_signal_after_final_evaluation_leaves_finished_run(run, reference_run, monkeypatch):
    provenance = training.collect_provenance
    monkeypatch.setattr(
        training, "collect_provenance", lambda *x: signal.raise_signal(signal.SIGTERM) or provenance(*x)
    )
    training.train(make_config(run))
    assert_same_run(run, reference_run)


def test_training_works_on_non_main_thread(run, reference_run):
    thread = threading.Thread(target=training.train, args=(make_config(run),))
    thread.start()
    thread.join()
    assert_same_run(run, reference_run)


def test_sighup_stays_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with listen_for_stop() as stop:
            os.kill(os.getpid(), signal.SIGHUP)
        assert not stop.signal_number
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
