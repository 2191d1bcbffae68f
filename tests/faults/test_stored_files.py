"""Corrupt each stored file in turn. Every operation must then give unchanged results or raise a `UserError`."""

import os
import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

import wikikg_scale
from tests.using import get_labelled_triples, make_cycle_triples, train_briefly
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.data.synthetic import SyntheticSpec
from wikikg_scale.errors import CorruptFileError, UserError
from wikikg_scale.graph import integrity
from wikikg_scale.graph.prepared import SPLITS, Graph

RELEASED_GRAPH = next((Path(__file__).parents[1] / "released").glob("*/table/runs/*/graph"))
SPEC_WITH_NEGATIVES = SyntheticSpec("tiny", entities=700, relations=4, train=3000, valid=20, test=20)
TRIPLES = make_cycle_triples([f"e{i}" for i in range(60)], ["r", "s", "t"])
PAGE_BYTES = 4096


def zero_random_page(path, rng):
    size = path.stat().st_size
    with open(path, "r+b") as file:  # in place, so that every hard link is affected
        start = file.seek(rng.randrange(0, size, PAGE_BYTES))
        file.write(bytes(min(PAGE_BYTES, size - start)))


def flip_random_bit(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def truncate_file(path, rng):
    os.truncate(path, rng.randrange(path.stat().st_size))


def delete_file(path, _):
    path.unlink()


CORRUPTIONS = (zero_random_page, flip_random_bit, truncate_file, delete_file)


class RunUnderTest:
    """A finished run and its cache, under the working directory."""

    def __init__(self, encoder):
        self.data = SPEC_WITH_NEGATIVES if encoder == "table" else TRIPLES
        self.settings = {"model.encoder": encoder, "optimiser.rule": "adam", "runtime.threads": 1}
        self.settings["evaluation.protocol"] = "ogb" if encoder == "table" else "filtered"
        self.settings |= {"train.validations": 2, "optimiser.rate": 1e-30}  # so that the best is not the latest
        self.settings |= {"sampling.batch": 64, "sampling.negatives": 4}
        self.train()
        graph = wikikg_scale.load("run").graph
        self.query = get_labelled_triples(graph, "train")[0][:2]

    def train(self):
        return self.select_metrics(train_briefly(self.data, "run", **self.settings).results)

    @staticmethod
    def select_metrics(results):
        return results["valid"], results["test"], results["parameters"], results["best_step"]

    def evaluate(self):
        return wikikg_scale.load("run").evaluate()

    def predict(self):
        return wikikg_scale.load("run").predict(*self.query).to_pydict()

    def read_results(self):
        return self.select_metrics(wikikg_scale.load("run").results)

    def write_report(self):
        return wikikg_scale.report("run", out="page.html").exists()


def restore_backup(backup, work_directory):
    shutil.rmtree(work_directory, ignore_errors=True)
    subprocess.run(["cp", "-a", backup, work_directory], check=True)  # preserves the cache's hard links to the run
    os.chdir(work_directory)


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "corruption_count"), [("table", 2), ("attention", 1)])
def test_corrupt_file_gives_same_results_or_user_error(tmp_path, monkeypatch, encoder, corruption_count):
    work_directory, backup = tmp_path / "work", tmp_path / "backup"
    work_directory.mkdir()
    monkeypatch.chdir(work_directory)
    monkeypatch.setenv("WIKIKG_SCALE_CACHE", str(work_directory / "cache"))
    run = RunUnderTest(encoder)
    queries = (run.evaluate, run.predict, run.read_results)
    expected = {operation: operation() for operation in (*queries, run.write_report, run.train)}
    (work_directory / "page.html").unlink()
    files = sorted(x.relative_to(work_directory) for x in work_directory.rglob("*") if x.is_file() and x.stat().st_size)
    assert {"run.json", "results.json", "train.arrow", "keys.arrow", "manifest.json"} <= {x.name for x in files}
    assert any(work_directory.glob("run/checkpoints/step-1/table.first-*")) == (encoder != "table")
    assert any(work_directory.glob("run/checkpoints/step-2/table.first-*"))
    work_directory.rename(backup)

    rng = random.Random(corruption_count)
    for file in files:
        # The report reads only the run's top-level files.
        operations = (*queries, run.write_report) if len(file.parts) == 2 else queries
        for corrupt in rng.sample(CORRUPTIONS, corruption_count):
            restore_backup(backup, work_directory)
            corrupt(work_directory / file, rng)
            case = f"{corrupt.__name__} in {file}"
            for operation in operations:
                try:
                    assert operation() == expected[operation], case
                except UserError as error:
                    assert file.parts[:2] != ("cache", "derived"), case
                    assert "run" in str(error), case
            if file.parts[0] == "cache" or file.parts[1] in ("graph", "results.json"):
                for operation in (run.train, *operations):
                    assert operation() == expected[operation], case
            else:
                with suppress(UserError):
                    # If the best checkpoint is lost, a new best is selected and the results record that.
                    assert run.train() == expected[run.train] or get_lost_best_step(), case


def get_lost_best_step():
    return wikikg_scale.load("run").results["lost_best_step"]


def test_repairing_one_run_does_not_modify_hard_linked_file_of_another(cache, tmp_path):
    for run in ("one", "other"):
        train_briefly(TRIPLES, tmp_path / run)
    shared = tmp_path / "other/graph/test.arrow"
    flip_random_bit(shared, random.Random(0))
    corrupt_bytes = shared.read_bytes()
    train_briefly(TRIPLES, tmp_path / "one").evaluate()
    assert shared.read_bytes() == corrupt_bytes
    with pytest.raises(CorruptFileError, match=r"other/graph/test\.arrow is corrupt.*`train` command repairs"):
        wikikg_scale.load(tmp_path / "other").evaluate()


@pytest.mark.parametrize("name", ["graph.json", "train.arrow"])
def test_prepared_directory_with_missing_file_is_rejected_as_source(cache, tmp_path, name):
    (prepare(TRIPLES, out=tmp_path / "graph").directory / name).unlink()
    with pytest.raises(CorruptFileError, match=name):
        prepare(tmp_path / "graph")


def test_corrupt_graph_is_not_replaced_by_different_graph(cache, tmp_path):
    train_briefly(TRIPLES, tmp_path / "run")
    (tmp_path / "run/graph/test.arrow").unlink()
    with pytest.raises(CorruptFileError, match="cannot be rebuilt from"):
        train_briefly(TRIPLES[:120], tmp_path / "run")


def test_run_with_missing_inherited_triples_is_rejected_as_warm_start_source(cache, tmp_path):
    train_on_all = {"prepare.train_on_all": True}
    train_briefly(TRIPLES, tmp_path / "first", **train_on_all)
    train_briefly(TRIPLES[:120], tmp_path / "second", init_from=str(tmp_path / "first"), **train_on_all)
    (tmp_path / "second/inherited.arrow").unlink()
    with pytest.raises(CorruptFileError, match=r"inherited\.arrow is missing"):
        train_briefly(TRIPLES, tmp_path / "third", init_from=str(tmp_path / "second"))


def read_graph_content(directory, cache):
    graph = Graph.open(directory, cache)
    sizes = graph.num_entities, graph.num_relations, graph.seed
    return sizes, graph.degree.tolist(), [get_labelled_triples(graph, split) for split in SPLITS]


def test_graph_without_file_checksums_is_verified_by_graph_checksum(cache, tmp_path):
    expected = read_graph_content(RELEASED_GRAPH, cache)
    rng = random.Random(0)
    for file in sorted(RELEASED_GRAPH.iterdir()):
        for index, corrupt in enumerate([*CORRUPTIONS, *[flip_random_bit] * 30]):
            copy = shutil.copytree(RELEASED_GRAPH, tmp_path / f"{file.name}-{index}")
            corrupt(copy / file.name, rng)
            with suppress(UserError):
                assert read_graph_content(copy, cache) == expected


def test_large_graph_without_file_checksums_is_hashed_once_and_still_verified(cache, tmp_path, monkeypatch):
    directory = shutil.copytree(RELEASED_GRAPH, tmp_path / "graph")
    monkeypatch.setattr(integrity, "DIGEST_CACHE_MIN_BYTES", 0)
    Graph.open(directory)
    monkeypatch.setattr(integrity, "compute_graph_checksum", lambda *_: pytest.fail("the graph was hashed again"))
    original_stat = (directory / "test.arrow").stat()
    flip_random_bit(directory / "test.arrow", random.Random(0))
    os.utime(directory / "test.arrow", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # simulates bit rot
    with pytest.raises(CorruptFileError, match=r"test\.arrow"):
        Graph.open(directory).triples("test")


def test_loaded_model_survives_chdir_and_further_training_of_its_run(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"train.validations": 1, "prepare.names": "names.tsv"}
    Path("names.tsv").write_text("e1\tone\n")
    splits = {"train": TRIPLES[:120], "test": [("e1", "r", "e3")]}  # with no validation, the latest is the best
    reference_model = train_briefly(splits, "run", **settings)
    expected = reference_model.results, reference_model.evaluate(), reference_model.predict("e1", "r")["score"]
    model = wikikg_scale.load("run")
    Path("names.tsv").write_text("e1\tuno\n")
    train_briefly(splits, "run", **settings, **{"train.steps": 200})
    assert not Path("run/checkpoints/step-2").exists()
    monkeypatch.chdir("/")
    assert (model.results, model.evaluate(), model.predict("e1", "r")["score"]) == expected


def test_read_only_cache_still_returns_derived_arrays(cache, tmp_path):
    (tmp_path / "not a directory").touch()
    graph = Graph.open(prepare(TRIPLES, PrepareConfig()).directory, tmp_path / "not a directory")
    assert (
        graph.load_derived_arrays("example", lambda: {"degree": graph.degree * 2})["degree"].sum()
        == 2 * graph.degree.sum()
    )
