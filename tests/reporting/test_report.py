import json
import shutil
from html.parser import HTMLParser
from statistics import fmean, stdev

import pytest

import wikikg_scale
from tests.using import make_cycle_triples, train_briefly
from wikikg_scale import UserError
from wikikg_scale.reporting import charts
from wikikg_scale.storage.checksums import read_json, write_json


class ParsedPage(HTMLParser):
    """A parsed report. `rows` contains the cell texts of every row of every table."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.rows, self.in_row = [], False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_row = True

    def handle_endtag(self, tag):
        self.in_row = self.in_row and tag != "tr"

    def handle_data(self, data):
        self.texts.append(data.strip())
        if self.in_row:
            self.rows[-1][-1] = f"{self.rows[-1][-1]} {data.strip()}".strip()


@pytest.mark.parametrize("split", ["valid", "test"])
def test_each_breakdown_averages_to_split_mrr(demo_model, split):
    breakdown = json.loads((demo_model.path / "breakdown.json").read_text())["splits"][split]
    metrics = demo_model.results[split]
    for buckets in (breakdown[dimension] for dimension in ("direction", "relation", "degree")):
        assert len(buckets) > 1 and sum(bucket["queries"] for bucket in buckets) == 2 * metrics["triples"]
        assert sum(bucket["mrr"] * bucket["queries"] for bucket in buckets) == pytest.approx(
            2 * metrics["triples"] * metrics["mrr"]
        )
    triples, degree = demo_model.graph.triples(split), demo_model.graph.degree
    target_degrees = [*degree[triples.head], *degree[triples.tail]]
    assert all(
        bucket["queries"] == sum(bucket["least"] <= value <= bucket["most"] for value in target_degrees)
        for bucket in breakdown["degree"]
    )


def test_version_1_breakdown_is_readable(demo_model, tmp_path):
    run = shutil.copytree(demo_model.path, tmp_path / "run")
    metrics = {"queries": 7, "mrr": 0.125}
    buckets = {
        "direction": [{"predicted": "tail", **metrics}],
        "relation": [{"label": "P31", "name": "is a", **metrics}],
        "degree": [{"least": 2, "most": 3, **metrics}],
    }
    (run / "breakdown.json").write_text(json.dumps({"version": 1, "split": "test", **buckets}))
    rows = ParsedPage(wikikg_scale.report(run)).rows
    assert all([title, "7", "0.125"] in rows for title in ("tail", "is a (P31)", "2 to 3"))
    (run / "breakdown.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="format version"):
        wikikg_scale.report(run)


def test_runs_are_grouped_by_seed_and_sorted_by_validation_mrr_with_differing_settings(small_graph, tmp_path):
    def train_model(embedding_dim, seed):
        return train_briefly(
            small_graph, tmp_path / f"{embedding_dim}-{seed}", seed=seed, **{"model.width": embedding_dim}
        )

    def get_mrrs(embedding_dim, split):
        return [model.results[split]["mrr"] for model in models[embedding_dim]]

    def read_tail_mrr(model, split):
        return json.loads((model.path / "breakdown.json").read_text())["splits"][split]["direction"][0]["mrr"]

    models = {
        embedding_dim: [train_model(embedding_dim, seed) for seed in range(1 + (embedding_dim == 8))]
        for embedding_dim in range(4, 28, 4)
    }
    page = ParsedPage(
        wikikg_scale.report(*(model.path for seeds in models.values() for model in seeds), out=tmp_path / "page.html")
    )
    heading, *ranking = page.rows[:7]
    expected_order = sorted(models, key=lambda embedding_dim: -fmean(get_mrrs(embedding_dim, "valid")))
    assert expected_order not in (
        list(models),
        sorted(models, key=lambda embedding_dim: -fmean(get_mrrs(embedding_dim, "test"))),
    )
    assert heading[5:] == ["model. width"] and [int(row[-1]) for row in ranking] == expected_order
    expected_cells = [
        f"{fmean(get_mrrs(8, split)):.4f} ± {stdev(get_mrrs(8, split)):.4f}" for split in ("valid", "test")
    ]
    assert ranking[expected_order.index(8)][2:5] == ["2", *expected_cells]

    _, _, valid_bars, _, test_bars = next(row for row in page.rows if row[0] == "tail")
    for split, bars in (("valid", valid_bars), ("test", test_bars)):
        assert bars.split() == [
            f"{fmean(read_tail_mrr(model, split) for model in models[embedding_dim]):.3f}"
            for embedding_dim in expected_order[:5]
        ]


def test_runs_are_sorted_by_reranked_validation_mrr_if_they_have_a_reranker(small_graph, tmp_path):
    def train_with_mrrs(name, embedding_mrr, reranked_mrr=None, **settings):
        """Train a run, and replace its MRRs on both splits."""
        path = train_briefly(small_graph, tmp_path / name, **settings).path / "results.json"
        results = read_json(path)
        for split in ("valid", "test"):
            results[split]["mrr"] = embedding_mrr
        if reranked_mrr:
            metrics = {split: results[split] | {"mrr": reranked_mrr} for split in ("valid", "test")}
            fitted_on = {"split": "valid", "triples": 1}
            summary = {"helps": True, "calibration": [], "parameters": 1, "fitted_on": fitted_on}
            results["with_evidence"] = metrics | summary
        write_json(path, results)
        return path.parent

    runs = [
        train_with_mrrs("plain", 0.5),
        train_with_mrrs("small gain", 0.3, 0.4, seed=1, **{"evidence.hops": 2}),
        train_with_mrrs("large gain", 0.2, 0.6, seed=2, **{"evidence.epochs": 1}),
    ]
    ranking = ParsedPage(wikikg_scale.report(*runs, out=tmp_path / "page.html")).rows[1:4]
    assert [row[1:7] for row in ranking] == [
        [str(runs[2]), "1", "0.6000", "0.6000", "0.2000", "0.2000"],
        [str(runs[0]), "1", "0.5000", "0.5000", "0.5000", "0.5000"],
        [str(runs[1]), "1", "0.4000", "0.4000", "0.3000", "0.3000"],
    ]


def test_page_shows_metrics_and_loads_no_external_resource(demo_model, tmp_path):
    page = ParsedPage(wikikg_scale.report(demo_model.path, out=tmp_path / "page.html"))
    assert {f"{demo_model.results['test']['mrr']:.4f}", "grows_in", "head", "4 to 7"} <= set(page.texts)
    assert page.tags.count("polyline") == 3
    assert not {"src", "href"} & page.attributes and not {"script", "link"} & set(page.tags)


def test_labels_and_directory_names_are_escaped(isolated_cache, tmp_path):
    label, run = "<script>alert(1)</script>", tmp_path / '"><img src=x>'
    train_briefly(
        make_cycle_triples(list("abcdefghijklmnopqrst"), [label, "{{ 7 * 7 }}"]), run, **{"prepare.test_size": 12}
    )
    page = ParsedPage(wikikg_scale.report(run))
    assert {label, "{{ 7 * 7 }}", str(run)} <= set(page.texts)
    assert not {"script", "img"} & set(page.tags) and "src" not in page.attributes


def test_unfinished_and_incomparable_runs_are_marked(demo_model, small_graph, tmp_path):
    unfinished = shutil.copytree(demo_model.path, tmp_path / "unfinished")
    (unfinished / "results.json").unlink()
    other = train_briefly(small_graph, tmp_path / "other").path
    page = ParsedPage(wikikg_scale.report(demo_model.path, unfinished, other, out=tmp_path / "page.html"))
    assert page.tags.count("polyline") == 9 and "Not finished." in page.texts
    assert any("cannot be compared" in text for text in page.texts)


def test_report_overwrites_only_another_report(demo_model, tmp_path):
    page = wikikg_scale.report(demo_model.path, out=tmp_path / "page.html")
    assert wikikg_scale.report(demo_model.path, out=page) == page
    page.write_text("my notes")
    with pytest.raises(UserError, match="is not a report"):
        wikikg_scale.report(demo_model.path, out=page)
    assert page.read_text() == "my notes"


@pytest.mark.parametrize("pairs", [[(0, 0)], [(1e-3, 1e-9)], [(i * 9.0, 3e6 - i) for i in range(5000)]])
def test_curve_stays_within_axes_with_bounded_point_count(pairs):
    points = charts.build_time_chart("title", [[], pairs]).lines[0].points
    assert 1 <= len(points) <= charts.MAX_POINTS
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in points)
