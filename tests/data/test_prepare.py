import json
import os
import subprocess
import sys

import pytest

from tests.data.samples import ROWS, format_csv, get_labelled_triples, prepare_graph, write_file
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.errors import UserError
from wikikg_scale.storage import cache as cache_module


def start_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)


def test_same_content_and_settings_hit_cache(tmp_path):
    first = prepare(write_file(tmp_path / "a" / "g.csv", format_csv(ROWS)))
    modification_time = (first.directory / "train.arrow").stat().st_mtime_ns
    second = prepare(write_file(tmp_path / "b" / "g.csv", format_csv(ROWS)))
    assert (second.directory / "train.arrow").stat().st_mtime_ns == modification_time
    assert prepare_graph(tmp_path / "a" / "g.csv", seed=1).directory != first.directory


@pytest.mark.parametrize(
    ("source", "expected"),
    [("demo", "demo-dc49c06cb7c83d863f7c1fa64b7a1b3a"), ("g.csv", "g-c955e7a12205e1c0f8a2b5313ad06347")],
)
def test_only_importer_version_invalidates_graphs_of_released_version(tmp_path, monkeypatch, source, expected):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "g.csv", format_csv(ROWS))
    assert prepare(source).directory.name != expected
    monkeypatch.setattr("wikikg_scale.data.prepare.IMPORTER_VERSION", 2)
    assert prepare(source).directory.name == expected


def test_changed_file_misses_cache_despite_same_size_and_mtime(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(cache_module, "DIGEST_CACHE_MIN_BYTES", 0)
    monkeypatch.setattr(cache_module, "DIGEST_CACHE_MIN_AGE_SECONDS", -1)
    path = write_file(tmp_path / "g.csv", "a,r,b\n")
    before = path.stat()
    prepare(path)
    assert list((cache / ".digests").iterdir())
    while write_file(path, "a,r,c\n").stat().st_ctime_ns == before.st_ctime_ns:
        pass
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert get_labelled_triples(prepare(path), "train") == [("a", "r", "c")]


def test_output_directory_is_never_overwritten_with_different_content(tmp_path):
    out = tmp_path / "out"
    graph = prepare(ROWS, out=out)
    assert graph.directory == out
    assert prepare(ROWS, out=out).checksum == graph.checksum
    with pytest.raises(UserError, match="different graph"):
        prepare(ROWS[1:], out=out)
    with pytest.raises(UserError, match="different display names"):
        prepare(ROWS, PrepareConfig(names=str(write_file(tmp_path / "names.csv", "Bern,Berne\n"))), out)
    assert sorted(get_labelled_triples(prepare(out), "train")) == sorted(ROWS)
    notes = write_file(tmp_path / "mine" / "notes.txt", "keep")
    with pytest.raises(UserError, match="not a prepared graph"):
        prepare(ROWS, out=notes.parent)
    assert list(notes.parent.iterdir()) == [notes]


def test_failed_import_leaves_no_files(tmp_path, cache):
    with pytest.raises(UserError, match="short row"):
        prepare(write_file(tmp_path / "g.csv", "a,r,b\nc,r\n"), out=tmp_path / "out")
    assert not [path for path in (cache / "graphs").iterdir() if path.is_dir()]
    assert not (tmp_path / "out").exists()


def test_unsupported_format_version_is_rejected(tmp_path):
    manifest = prepare(ROWS, out=tmp_path / "out").directory / "graph.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        prepare(tmp_path / "out")


def test_misspelt_benchmark_name_suggests_closest_match():
    with pytest.raises(UserError, match="Did you mean fb15k-237"):
        prepare("FB15k-273")


def test_local_data_shadows_builtin_name_but_run_directory_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(ROWS).link_to(tmp_path / "demo" / "seed-0" / "graph")
    assert prepare("demo").num_relations == 8
    write_file(tmp_path / "demo" / "g.csv", "a,r,b\n")
    assert prepare("demo").num_relations == 1


def test_unwritable_cache_error_names_setting(tmp_path):
    with pytest.raises(UserError, match=r"prepare\.cache"):
        prepare_graph(ROWS, cache=str(write_file(tmp_path / "file", "") / "cache"))


def test_concurrent_processes_prepare_once_without_importing_torch(tmp_path):
    code = (
        "import logging, sys; from wikikg_scale.data.prepare import prepare\n"
        "logging.basicConfig(stream=sys.stdout, level='INFO')\n"
        "print(prepare('demo', out=sys.argv[1]).checksum); assert 'torch' not in sys.modules"
    )
    processes = [start_python(code, tmp_path / "out") for _ in range(3)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sum("Preparing demo" in output for output in outputs) == 1
    assert len({output.split()[-1] for output in outputs}) == 1


def test_waiting_process_takes_over_build_when_builder_is_killed(tmp_path):
    code = (
        "import pathlib, sys, time; from wikikg_scale.storage.cache import build_once\n"
        "def write(directory):\n"
        "    (directory / sys.argv[2]).touch(); print('building', flush=True); time.sleep(int(sys.argv[2]))\n"
        "print('ready', flush=True); build_once(pathlib.Path(sys.argv[1]), write)"
    )
    with start_python(code, tmp_path / "built", 60) as builder:
        try:
            assert [builder.stdout.readline() for _ in range(2)] == ["ready\n", "building\n"]
            waiter = start_python(code, tmp_path / "built", 0)
            assert waiter.stdout.readline() == "ready\n"
            with pytest.raises(subprocess.TimeoutExpired):
                waiter.wait(0.5)
        finally:
            builder.kill()
    assert waiter.communicate(timeout=30)[0] == "building\n"
    assert [path.name for path in tmp_path.glob("*/[0-9]*")] == ["0"]
