import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.data.ogb_zip import write_ogb_zip
from tests.data.samples import make_random_triples
from tests.using import train_briefly
from wikikg_scale.cli import main
from wikikg_scale.config.parsing import load_config, load_settings
from wikikg_scale.data.benchmark_datasets import Benchmark
from wikikg_scale.data.prepare import prepare
from wikikg_scale.errors import UserError
from wikikg_scale.orchestration.train import train
from wikikg_scale.reporting.summary import summarise_runs

ROWS = make_random_triples(200, 20, 2)


@pytest.fixture(scope="module")
def run_factory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")

    def train_run(name, settings):
        base = {"model.width": 8, "train.steps": 4, "train.validations": 1, "prepare.cache": str(directory / "cache")}
        return train(load_settings(settings={**base, "out": str(directory / name), **settings})).path

    return train_run


@pytest.fixture(scope="module")
def seed_runs(run_factory):
    return [run_factory(f"seed-{seed}", {"seed": seed}) for seed in range(3)]


def read_results(run):
    return json.loads((run / "results.json").read_text())


def test_results_record_provenance(seed_runs):
    results = read_results(seed_runs[1])
    config = load_config(settings=results["config"])
    assert (config.seed, config.model.width) == (1, 8)
    assert results["graph"]["checksum"] == prepare("demo", config.prepare).checksum
    assert torch.__version__.startswith(results["versions"]["torch"])
    assert (results["hardware"]["ranks"], results["hardware"]["nodes"]) == (1, 1)


def test_summary_has_mean_and_unbiased_std(seed_runs, capsys):
    assert main(["summarise", "--json", *map(str, seed_runs)]) == 0
    summary = json.loads(capsys.readouterr().out)
    for split in ("valid", "test"):
        values = [read_results(run)[split]["mrr"] for run in seed_runs]
        assert summary[f"{split}_mrr"] == pytest.approx({"mean": np.mean(values), "deviation": np.std(values, ddof=1)})
    assert summary["parameters"] == read_results(seed_runs[0])["parameters"]
    assert "not among OGB's own negatives" in summary["caveats"][0] and "10 seeds, not 3" in summary["caveats"][1]


def test_sampled_negatives_are_reported_as_caveat(run_factory):
    summary = summarise_runs([run_factory("drawn", {"evaluation.protocol": "ogb"})])
    assert "are not OGB's own" in summary.caveats[0]
    assert summary.test_mrr.std is None


def get_caveats(runs):
    return "\n".join(summarise_runs(runs).caveats)


def test_plain_runs_have_no_caveat_about_seeds_or_outside_data(seed_runs):
    assert summarise_runs(seed_runs).caveats[2:] == ["demo is not an OGB dataset in its published form."]


def test_seed_outside_zero_to_nine_is_reported(isolated_cache, tmp_path):
    runs = [train_briefly(ROWS, tmp_path / str(seed), seed=seed).path for seed in (9, 10)]
    assert "the runs include 10." in get_caveats(runs)


def test_shared_warm_start_is_reported_through_chain_of_runs(isolated_cache, tmp_path):
    def train_seed(seed, source=None):
        return train_briefly(ROWS, f"{source or tmp_path / 'seed'}-{seed}", seed=seed, init_from=source).path

    first_runs = [train_seed(seed) for seed in range(2)]
    independent = [train_seed(seed, first_runs[seed]) for seed in range(2)]
    assert "warm start" not in get_caveats(independent)
    assert "The seeds 0, 1 share a warm start" in get_caveats(
        [train_seed(0, independent[0]), train_seed(1, first_runs[0])]
    )


def test_outside_data_of_ancestors_is_reported(isolated_cache, tmp_path):
    vectors = tmp_path / "vectors.parquet"
    pq.write_table(pa.table({"label": ["e0", "e1"], "vector": [[1.0] * 8, [0.5] * 8]}), vectors)
    first = train_briefly(ROWS, tmp_path / "first", model={"encoder": "attention"}, prepare={"features": vectors})
    updated = first.update([("e0", "r0", "newcomer")], tmp_path / "updated")
    last = train_briefly(ROWS, tmp_path / "last", init_vectors=updated.export(tmp_path / "export"))
    assert "must declare: entity features (prepare.features)." in get_caveats([first.path])
    assert (
        "must declare: entity features (prepare.features); initial vectors (init_vectors); triples added by `update`; "
        "up to 1 triples that only earlier runs were trained on." in get_caveats([last.path])
    )


def test_graph_is_ogbs_only_with_published_split_sizes(isolated_cache, small_graph, tmp_path, monkeypatch):
    run = train_briefly(write_ogb_zip(small_graph, tmp_path / "wikikg-v2.zip"), tmp_path / "run").path
    assert "none has 392 / 30 / 30 triples" in get_caveats([run])
    monkeypatch.setattr("wikikg_scale.reporting.summary.BENCHMARKS", [Benchmark("ogbl-small", (392, 30, 30), ())])
    assert "OGB dataset" not in get_caveats([run])


def test_repeated_seed_is_rejected(seed_runs, tmp_path):
    with pytest.raises(UserError, match="both have seed 0"):
        summarise_runs([*seed_runs, shutil.copytree(seed_runs[0], tmp_path / "copy")])


def test_unfinished_run_is_rejected(seed_runs, tmp_path):
    (shutil.copytree(seed_runs[0], tmp_path / "copy") / "results.json").unlink()
    with pytest.raises(UserError, match="copy is not finished"):
        summarise_runs([tmp_path / "copy", *seed_runs[1:]])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("loss.margin", 3, "loss.margin"), ("train.steps", 5, "train.steps"), ("prepare.seed", 1, "checksum")],
)
def test_differing_setting_or_graph_is_named_in_error(seed_runs, run_factory, key, value, message):
    with pytest.raises(UserError, match=message):
        summarise_runs([*seed_runs, run_factory(key, {"seed": 9, key: value})])


def test_extended_run_is_rejected_for_its_schedule(seed_runs, run_factory):
    run_factory("extended", {"seed": 9, "train.steps": 2})
    with pytest.raises(UserError, match="the schedule"):
        summarise_runs([*seed_runs, run_factory("extended", {"seed": 9})])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"model.width": 12}, "model.width was 8"), ({"prepare.seed": 1}, "checksum"), ({"train.steps": 2}, "be reduced")],
)
def test_resuming_with_other_settings_names_difference_and_modifies_nothing(seed_runs, run_factory, settings, message):
    before = {path: path.read_bytes() for path in seed_runs[0].rglob("*.json")}
    with pytest.raises(UserError, match=message):
        run_factory("seed-0", settings)
    assert {path: path.read_bytes() for path in seed_runs[0].rglob("*.json")} == before
