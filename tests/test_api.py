import logging
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wikikg_scale
from tests.using import get_labelled_triples, make_cycle_triples, train_briefly
from wikikg_scale import Config, UserError
from wikikg_scale.config.schema import ModelConfig
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.training.config import OptimiserConfig, TrainConfig
from wikikg_scale.training.metrics_logger import read_records
from wikikg_scale.training.tensorboard_writer import TensorBoardWriter


def test_moved_run_reproduces_results_without_cache(demo_model, tmp_path, monkeypatch):
    monkeypatch.setenv("WIKIKG_SCALE_CACHE", str(tmp_path / "empty"))
    trained = train_briefly("demo", tmp_path / "here", **{"prepare.cache": tmp_path / "cache"})
    results = trained.results
    shutil.rmtree(tmp_path / "cache")
    moved = wikikg_scale.load(shutil.move(tmp_path / "here", tmp_path / "there"))
    assert moved.evaluate() == {key: results[key] for key in ("protocol", "valid", "test")}


def test_demo_model_predicts_held_out_tails(demo_model):
    head, relation, tail = zip(*get_labelled_triples(demo_model.graph, "test"), strict=True)
    predictions = demo_model.predict(head, relation, k=1, keep_known=True).to_pydict()
    is_correct = np.array(predictions["tail"]) == tail
    assert is_correct.mean() > 0.9
    assert predictions["known"] == ["test" if is_hit else None for is_hit in is_correct]


def test_data_frame_array_and_file_train_same_model(isolated_cache, tmp_path):
    frame = pd.DataFrame(make_cycle_triples(list(range(30)), [7, 8]), columns=["head", "relation", "tail"])
    frame.to_csv(tmp_path / "triples.csv", index=False)
    sources = frame, frame.to_numpy(), tmp_path / "triples.csv"
    first, *others = (
        train_briefly(source, tmp_path / str(index)).embed(np.arange(30)) for index, source in enumerate(sources)
    )
    assert first.shape == (30, 8) and all((first == other).all() for other in others)


def test_keywords_override_config_file_or_object(small_graph, tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: {width: 16, score: transe}\ntrain: {steps: 3}\n")
    first = wikikg_scale.train(small_graph, tmp_path / "recipe.yaml", out=tmp_path / "a", model={"width": 8})
    second = wikikg_scale.train(small_graph, first.config, out=tmp_path / "b", **{"train.steps": 4})
    assert (second.config.model.score, second.embed("e1").shape, second.results["steps"]) == ("transe", (8,), 4)
    with pytest.raises(UserError, match="widht"):
        wikikg_scale.train(small_graph, model={"widht": 8})


def test_api_prints_nothing_and_does_not_configure_logging(small_graph, tmp_path, capfd):
    def get_logging_state():
        return [(log.level, list(log.handlers)) for log in (logging.getLogger(), logging.getLogger("wikikg_scale"))]

    before = get_logging_state()
    train_briefly(small_graph, tmp_path).predict("e1", "r1")
    assert get_logging_state() == before and capfd.readouterr() == ("", "")


def test_numpy_scalars_are_accepted_as_settings_and_arguments(small_graph, tmp_path):
    config = Config(
        seed=np.int64(3),
        model=ModelConfig(width=np.int32(8), inverse=np.True_),
        optimiser=OptimiserConfig(rate=np.float32(0.25), drops=np.array([0.25, 0.5])),
        train=TrainConfig(steps=np.uint8(2)),
    )
    trained = wikikg_scale.train(small_graph, config, out=tmp_path, loss={"margin": np.int64(4)})
    assert (trained.config.seed, trained.config.optimiser.rate, trained.config.loss.margin) == (3, 0.25, 4)
    model = wikikg_scale.load(tmp_path, RuntimeConfig(threads=np.int64(1)))
    assert len(model.predict("e1", "r1", k=np.int8(3))) == len(model.nearest("e1", k=np.uint64(3))) == 3
    with pytest.raises(UserError, match="must be an integer"):
        model.predict("e1", "r1", k=2.5)


def test_data_frame_is_accepted_as_queries_or_triples(demo_model):
    frame = pd.DataFrame(get_labelled_triples(demo_model.graph, "test")[:5], columns=["head", "relation", "tail"])
    head, relation, tail = (frame[name].tolist() for name in frame)
    assert demo_model.predict(frame[["relation", "head"]], k=2) == demo_model.predict(head, relation, k=2)
    assert demo_model.predict(frame[["tail", "relation"]]) == demo_model.predict(relation=relation, tail=tail)
    assert demo_model.score(frame) == demo_model.score(head, relation, tail)


def test_pickled_model_gives_same_predictions_with_new_entities(small_graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = train_briefly(small_graph, "run", **{"model.encoder": "attention"})
    extended = model.with_new_entities([("newcomer", "r1", "e1"), ("e2", "r1", "newcomer")])
    predictions = model.predict("e1", "r1"), extended.predict("newcomer", "r1")
    pickled = pickle.dumps((model, extended))
    monkeypatch.chdir("/")
    restored, restored_extended = pickle.loads(pickled)
    assert (restored.predict("e1", "r1"), restored_extended.predict("newcomer", "r1")) == predictions
    assert restored_extended.evaluate() == extended.evaluate() and restored.results == model.results


def test_pickled_model_rejects_missing_or_replaced_weights(small_graph, tmp_path):
    pickled = pickle.dumps(train_briefly(small_graph, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    without_files, with_other_files = pickle.loads(pickled), pickle.loads(pickled)
    with pytest.raises(UserError, match="gone or have changed"):
        without_files.embed("e1")
    train_briefly(small_graph, tmp_path / "run", seed=1)
    with pytest.raises(UserError, match="gone or have changed"):
        with_other_files.embed("e1")


def read_scalars(directory, tag):
    return {event.step: event.value for event in EventAccumulator(str(directory)).Reload().Scalars(tag)}


def test_tensorboard_events_match_metrics_file(demo_model):
    records = read_records(demo_model.path / "metrics.jsonl")
    for record_type, key in (("train", "loss"), ("train", "triples_per_second"), ("valid", "mrr")):
        expected = {record["step"]: record[key] for record in records if record["kind"] == record_type}
        assert read_scalars(demo_model.path / "tensorboard", f"{record_type}/{key}") == pytest.approx(expected)


def test_tensorboard_discards_steps_repeated_after_resume(tmp_path):
    for start, steps in ((0, [1, 2, 3, 4]), (2, [3])):
        log = TensorBoardWriter(tmp_path, start)
        for step in steps:
            log.add_record({"kind": "train", "step": step, "loss": start})
    assert read_scalars(tmp_path, "train/loss") == {1: 0, 2: 0, 3: 2}
