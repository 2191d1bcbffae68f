import hashlib
import os
import random
import shutil
import stat
import tarfile
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.data.samples import get_labelled_triples, write_file
from wikikg_scale.data import benchmark_datasets
from wikikg_scale.data.benchmark_datasets import Benchmark, Download
from wikikg_scale.data.prepare import prepare
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.storage import download as downloader

DATASET_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
FILES = {"train.txt": b'a\tr\tb\na\tr\tb\n"b"\tr\tc\n', "valid.txt": b"a\tr\tc\n", "test.txt": b"c\tr\ta\n"}


class RangeRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.files`. As RFC 9110 requires, a weak ETag in If-Range never matches."""

    def do_GET(self):
        server = self.server
        body = server.files.get(self.path[1:], b"")
        validators = server.get_validators(hashlib.sha256(body).hexdigest())
        condition = self.headers["If-Range"] if server.supports_if_range else None
        is_unchanged = condition is None or (condition in validators.values() and not condition.startswith("W/"))
        is_resumed = server.supports_ranges and "Range" in self.headers and is_unchanged
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-")) if is_resumed else 0
        server.request_offsets.append(start)
        if server.error_statuses or not body:
            self.send_headers(server.error_statuses.pop() if server.error_statuses else 404, server.error_headers)
            return
        if start >= len(body):
            self.send_headers(416, {"Content-Range": f"bytes */{len(body)}"})
            return
        headers = validators | ({"Content-Length": len(body) - start} if server.sends_length else {})
        if is_resumed:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        self.send_headers(206 if is_resumed else 200, headers)
        self.wfile.write(body[start : server.disconnect_offsets.pop(0) if server.disconnect_offsets else None])

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


VALIDATORS = {
    "strong": lambda digest: {"ETag": f'"{digest}"'},
    "weak": lambda digest: {"ETag": f'W/"{digest}"'},
    "date": lambda digest: {"Last-Modified": formatdate(int(digest[:7], 16), usegmt=True)},
    "none": lambda _: {},
}


@pytest.fixture
def server(monkeypatch):
    """A local HTTP server for `toy-1`, which replaces the benchmark registry. Its test file has no checksum."""
    with HTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.files = dict(FILES)
        server.request_offsets = []  # The byte offset that each request was served from.
        server.supports_ranges = server.supports_if_range = server.sends_length = True
        server.get_validators = VALIDATORS["strong"]
        server.error_headers = {}
        server.error_statuses = []  # HTTP statuses to return before serving any file.
        server.disconnect_offsets = []  # The byte offsets at which the next transfers are interrupted.
        digests = {name: hashlib.sha256(FILES[name]).hexdigest() for name in ("train.txt", "valid.txt")}
        base_url = f"http://127.0.0.1:{server.server_port}/"
        downloads = tuple(Download(name, base_url + name, digests.get(name)) for name in FILES)
        monkeypatch.setattr(benchmark_datasets, "BENCHMARKS", [Benchmark("toy-1", (3, 1, 1), downloads)])
        server.base_url = base_url
        monkeypatch.setattr(downloader, "RETRY_DELAYS", (0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def list_downloads(cache):
    return sorted(path.name for path in cache.glob("downloads/toy-1/[!.]*"))


def test_benchmark_is_downloaded_once_and_read_verbatim(server):
    assert get_labelled_triples(prepare("Toy1"), "train") == [("a", "r", "b"), ("a", "r", "b"), ('"b"', "r", "c")]
    assert prepare("TOY-1").name == "toy-1"
    assert len(server.request_offsets) == 3


def test_download_with_wrong_checksum_is_discarded(server, cache):
    server.files["valid.txt"] = b"x\tr\ty\n"
    with pytest.raises(UserError, match="SHA256"):
        prepare("toy-1")
    assert list_downloads(cache) == ["train.txt"]


def test_interrupted_download_leaves_no_file_and_retry_succeeds(server, cache):
    for name in ("train.txt", "valid.txt"):
        write_file(cache / "downloads/toy-1" / name, FILES[name])
    server.disconnect_offsets = [2] * 3
    with pytest.raises(UserError, match="Cannot download"):
        prepare("toy-1")
    assert list_downloads(cache) == ["train.txt", "valid.txt"]
    assert prepare("toy-1").num_entities == 4


CHUNK_SIZE = downloader.CHUNK_BYTES
LARGE_CONTENT = random.Random(0).randbytes(6 * CHUNK_SIZE)


def fetch_large(server, directory):
    server.files.setdefault("large", LARGE_CONTENT)
    downloader.download_file(server.base_url + "large", directory / "large", None)
    assert os.listdir(directory) == ["large"]
    return (directory / "large").read_bytes()


@pytest.mark.parametrize("sends_length", [True, False])
@pytest.mark.parametrize("validator", ["strong", "weak", "date"])
def test_download_resumes_after_each_interruption_while_it_progresses(server, tmp_path, validator, sends_length):
    server.get_validators, server.sends_length = VALIDATORS[validator], sends_length
    server.error_statuses = [503, 429]
    server.disconnect_offsets = [CHUNK_SIZE, 2 * CHUNK_SIZE, 3 * CHUNK_SIZE, 4 * CHUNK_SIZE]
    assert fetch_large(server, tmp_path) == LARGE_CONTENT
    assert server.request_offsets == [0, 0, 0, CHUNK_SIZE, 2 * CHUNK_SIZE, 3 * CHUNK_SIZE, 4 * CHUNK_SIZE]


@pytest.mark.parametrize(("change", "start"), [(None, CHUNK_SIZE), ("no ranges", 0), ("new file", 0), ("too long", 0)])
def test_later_command_resumes_download_only_if_partial_file_is_valid(server, tmp_path, change, start):
    server.disconnect_offsets = [CHUNK_SIZE] * 3
    with pytest.raises(OSError, match="broken"):
        fetch_large(server, tmp_path)
    server.supports_ranges = change != "no ranges"
    if change == "new file":
        server.files["large"] = LARGE_CONTENT[::-1]
    if change == "too long":
        (tmp_path / ".partial-large").write_bytes(LARGE_CONTENT * 2)
    assert fetch_large(server, tmp_path) == server.files["large"]
    assert server.request_offsets[-1] == start


@pytest.mark.parametrize("validator", VALIDATORS)
def test_two_versions_are_not_spliced_if_server_ignores_if_range(server, tmp_path, validator):
    server.get_validators, server.supports_if_range = VALIDATORS[validator], False
    server.disconnect_offsets = [CHUNK_SIZE] * 10
    with pytest.raises(OSError, match="broken"):
        fetch_large(server, tmp_path)
    server.disconnect_offsets.clear()
    server.files["large"] = LARGE_CONTENT[::-1]
    assert fetch_large(server, tmp_path) == LARGE_CONTENT[::-1]


def test_body_without_length_is_confirmed_by_range_request(server, tmp_path):
    server.sends_length = False
    assert fetch_large(server, tmp_path) == LARGE_CONTENT
    assert server.request_offsets == [0, len(LARGE_CONTENT)]


def test_body_without_length_or_ranges_is_published_only_if_checksum_matches(server, tmp_path):
    server.sends_length = server.supports_ranges = False
    server.disconnect_offsets = [CHUNK_SIZE] * 4
    with pytest.raises(OSError, match="does not confirm"):
        fetch_large(server, tmp_path)
    assert not (tmp_path / "large").exists()
    downloader.download_file(server.base_url + "large", tmp_path / "large", hashlib.sha256(LARGE_CONTENT).hexdigest())
    assert (tmp_path / "large").read_bytes() == LARGE_CONTENT and not server.disconnect_offsets


@pytest.mark.parametrize(("header", "expected_delay"), [("90", 90), ("date", 90), ("soon", 0)])
def test_retry_waits_as_long_as_retry_after_asks(server, tmp_path, monkeypatch, header, expected_delay):
    delays = []
    monkeypatch.setattr(downloader, "time", SimpleNamespace(sleep=delays.append))
    server.error_statuses = [429]
    server.error_headers = {"Retry-After": formatdate(time.time() + 90, usegmt=True) if header == "date" else header}
    assert fetch_large(server, tmp_path) == LARGE_CONTENT
    assert delays == [pytest.approx(expected_delay, abs=10)]


def test_very_long_retry_after_fails_without_another_request(server):
    server.error_statuses, server.error_headers = [503], {"Retry-After": "3600"}
    with pytest.raises(UserError, match="wait 3,600 s"):
        prepare("toy-1")
    assert len(server.request_offsets) == 1


def test_http_404_is_not_retried(server):
    server.files.clear()
    with pytest.raises(UserError, match="404"):
        prepare("toy-1")
    assert len(server.request_offsets) == 1


def test_download_and_graph_permissions_follow_umask(server, cache):
    previous_umask = os.umask(0o002)
    try:
        prepare("toy-1")
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.rglob("*") if path.is_file()} == {0o664}


def test_split_sizes_are_checked_when_checksum_is_unknown(server):
    server.files["test.txt"] *= 2
    with pytest.raises(UserError, match=r"instead of \(3, 1, 1\)"):
        prepare("toy-1")


def test_manually_downloaded_files_are_used_and_verified(server, cache):
    server.files.clear()
    with pytest.raises(UserError, match="fetch and save") as error:
        prepare("toy-1")
    target_paths = [line.removeprefix("    as ") for line in str(error.value).splitlines() if line.startswith("    as")]
    for path in map(Path, target_paths):
        write_file(path, FILES[path.name])
    server.request_offsets.clear()
    assert prepare("toy-1").num_entities == 4
    write_file(Path(target_paths[0]), b"x\tr\ty\n")
    with pytest.raises(UserError, match="not the published file"):
        prepare("toy-1")
    assert not server.request_offsets


@pytest.mark.skipif(not DATASET_DIRECTORY.exists(), reason="the benchmark datasets are not available")
@pytest.mark.parametrize(
    ("name", "path", "entities", "relations", "diagnostic"),
    [
        ("wn18rr", "archives/WN18RR.tar.gz", 40_943, 11, "entities in no training triple: 384"),
        ("fb15k-237", "archives/FB15k-237.tar.gz", 14_541, 237, "272,115 / 17,535 / 20,466"),
        ("umls", "archives/umls.tar.gz", 135, 46, "5,216 / 652 / 661"),
        ("codex-s", "codex-s", 2_034, 42, "32,888 / 1,827 / 1,828"),
        ("wd50k", "wd50k", 41_334, 486, "valid triples also in training: 676"),
    ],
)
def test_real_benchmarks_have_published_sizes_by_path_and_by_name(cache, name, path, entities, relations, diagnostic):
    graph = prepare(DATASET_DIRECTORY / path)
    assert (graph.num_entities, graph.num_relations) == (entities, relations)
    assert diagnostic in graph.summary()
    benchmark = benchmark_datasets.find_benchmark(name)
    assert tuple(graph.triples(split).size for split in SPLITS) == benchmark.split_sizes
    directory = cache / "downloads" / name
    directory.mkdir(parents=True)
    for download in benchmark.downloads:  # Fill the cache, so that nothing is downloaded.
        source = (
            DATASET_DIRECTORY / path / download.file_name
            if (DATASET_DIRECTORY / path).is_dir()
            else DATASET_DIRECTORY / path
        )
        shutil.copyfile(source, directory / download.file_name)
    assert prepare(name).checksum == graph.checksum


@pytest.mark.slow
@pytest.mark.skipif(not DATASET_DIRECTORY.exists(), reason="the benchmark datasets are not available")
@pytest.mark.parametrize("name", ["CoDEx-L", "DB100K"])
def test_repacked_published_files_pass_checksums_and_split_sizes(cache, name):
    benchmark = benchmark_datasets.find_benchmark(name)
    with tarfile.open(DATASET_DIRECTORY / "archives" / f"{name}.tar.bz2") as archive:
        for download in benchmark.downloads:  # Fill the cache, so that nothing is downloaded.
            content = archive.extractfile(download.file_name).read()
            assert hashlib.sha256(content).hexdigest() == download.sha256
            write_file(cache / "downloads" / benchmark.name / download.file_name, content)
    graph = prepare(name)
    assert tuple(graph.triples(split).size for split in SPLITS) == benchmark.split_sizes
