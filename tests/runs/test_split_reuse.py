import pytest

import wikikg_scale
from tests.data.samples import RANDOM_TRIPLES, format_csv, write_file
from tests.using import train_briefly
from wikikg_scale import UserError
from wikikg_scale.storage.disk import remove_path


@pytest.mark.parametrize("out", [None, "run"])
def test_run_keeps_its_split_when_source_rows_are_reordered(tmp_path, monkeypatch, cache, out):
    monkeypatch.chdir(tmp_path)
    first = train_briefly(write_file(tmp_path / "g.csv", format_csv(RANDOM_TRIPLES)), out)
    remove_path(cache)
    names_file = str(write_file(tmp_path / "names.csv", "e1,One\n"))
    resumed = train_briefly(
        write_file(tmp_path / "g.csv", format_csv(sorted(RANDOM_TRIPLES))), out, **{"prepare.names": names_file}
    )
    assert (resumed.path, resumed.graph.checksum, resumed.results) == (first.path, first.graph.checksum, first.results)
    assert "One" in wikikg_scale.load(first.path).graph.entity_names.to_pylist()


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([*RANDOM_TRIPLES[1:], ("e1", "r0", "e1")], {}),
        (RANDOM_TRIPLES, {"prepare.seed": 1}),
        (RANDOM_TRIPLES, {"prepare.valid_size": 3}),
    ],
)
def test_other_triples_or_split_settings_are_different_run(tmp_path, cache, rows, settings):
    train_briefly(RANDOM_TRIPLES, tmp_path / "run")
    with pytest.raises(UserError, match="holds a different run"):
        train_briefly(rows, tmp_path / "run", **settings)
