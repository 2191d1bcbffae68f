"""The registry of published benchmark datasets, with their download URLs, checksums and split sizes."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.storage.cache import get_file_digest, lock_cache_entry
from wikikg_scale.storage.disk import exists_uncached

log = logging.getLogger("wikikg_scale")


@dataclass(frozen=True)
class Download:
    """One file of a benchmark. `sha256` is None if no checksum is known."""

    file_name: str
    url: str
    sha256: str | None = None


@dataclass(frozen=True)
class Benchmark:
    """A dataset. Its published `split_sizes` (train, valid, test) validate downloads that have no checksum."""

    name: str
    split_sizes: tuple[int, int, int]
    downloads: tuple[Download, ...]


_GITHUB_URL = "https://raw.githubusercontent.com/"
_CODEX_URL = _GITHUB_URL + "tsafavi/codex/3132e426c2a6b643b70bad679905a3a6270be440/data/triples/"
_WD50K_URL = _GITHUB_URL + "migalkin/StarE/f40a5ee082d61851477e9870c21e991c7d91deb3/data/clean/wd50k/triples/"
_DB100K_URL = _GITHUB_URL + "iieir-km/ComplEx-NNE_AER/47fb01b3fa876a3d5154fa9b4e3c2b9fc2f29f08/datasets/DB100K/_"
_OGB_URL = "https://snap.stanford.edu/ogb/data/linkproppred/"


def _make_conve_download(file_name: str, sha256: str | None = None) -> tuple[Download, ...]:
    base_url = _GITHUB_URL + "TimDettmers/ConvE/f3c0eb286025410fa5b4c04696c918264163d0ca/"
    return (Download(file_name, base_url + file_name, sha256),)


def _make_everest_download(file_name: str) -> tuple[Download, ...]:
    return (Download(file_name, f"https://everest.hds.utc.fr/lib/exe/fetch.php?media=en:{file_name}"),)


def _make_split_downloads(url_prefix: str, *sha256: str) -> tuple[Download, ...]:
    digests = dict(zip(SPLITS, sha256, strict=True))
    return tuple(Download(f"{split}.txt", f"{url_prefix}{split}.txt", digests[split]) for split in SPLITS)


BENCHMARKS = [
    Benchmark(
        "wn18rr",
        (86_835, 3_034, 3_134),
        _make_conve_download("WN18RR.tar.gz", "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060"),
    ),
    Benchmark(
        "fb15k-237",
        (272_115, 17_535, 20_466),
        _make_conve_download("FB15k-237.tar.gz", "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8"),
    ),
    Benchmark(
        "umls",
        (5_216, 652, 661),
        _make_conve_download("umls.tar.gz", "26223aa91f0ec8db2324e0f489b9a4425e04d1d0df72ce5cfd62af4b91aee6fd"),
    ),
    Benchmark(
        "codex-s",
        (32_888, 1_827, 1_828),
        _make_split_downloads(
            _CODEX_URL + "codex-s/",
            "64f93b7f314f3936a6f65739721429db3f6a7c8f5a1e1104ec3bb544f7434f59",
            "3831c0e57daef03c3a18cdd1a72e370b496f696c5218883d35c7d2ab8a6a772c",
            "27127fcb34688c4778e88a39ef3c9b540807da846021e9d9685660ac1838aca1",
        ),
    ),
    Benchmark(
        "wd50k",
        (164_631, 23_860, 46_023),
        _make_split_downloads(
            _WD50K_URL,
            "4f3d368a3ea20721e2f45ecc770bb8de2b3c5f0319967873322b25dcdbb92ba8",
            "d82f76567f5b13008e48c2767681c666aa1448b6b40d23c5bca755fd8f46532b",
            "f17b0ed15046f44d5599fca6fa0e2166424c9fbb968567eb6308947edd82aee6",
        ),
    ),
    Benchmark(
        "codex-m",
        (185_584, 10_310, 10_311),
        _make_split_downloads(
            _CODEX_URL + "codex-m/",
            "d99c3437ab51690391a26d96976adf6e5494dba7ef6902e77000551bfa566556",
            "11c323096367354940846b9ed940c5dabddc1d20a70474222babe7e7fd28b28d",
            "0575ce05e4ce915e395bb4f708e8df9547989dd4c8c71407cbfd78c19daffcf7",
        ),
    ),
    Benchmark(
        "codex-l",
        (551_193, 30_622, 30_622),
        _make_split_downloads(
            _CODEX_URL + "codex-l/",
            "4f2a696eb192a5fb076551b363a09a753565da7e4b7962202907309d39bf5f17",
            "f0119a22dc663e8df4a942cde7404927935b0c42e5a8980f5fb48ac6886e416f",
            "2d8188d6f199fc548c8e5fb97336a7ffd079240fc84c0425ed9c29d39bfdab8d",
        ),
    ),
    Benchmark("yago3-10", (1_079_040, 5_000, 5_000), _make_conve_download("YAGO3-10.tar.gz")),
    Benchmark(
        "db100k",
        (597_572, 50_000, 50_000),
        _make_split_downloads(
            _DB100K_URL,
            "52a6df67b1acf64ee439e420fdd9b727b877a5a400c3db1ed0f05689ee76a78f",
            "ab1abc4327c4c18ae3b9384be2d876e51eb5dab7b71bfc06ddc42f4a974811da",
            "99c562445be98a57a1781fba6f09c30346469c96a91c208a74936bfbb2e540b9",
        ),
    ),
    Benchmark("fb15k", (483_142, 50_000, 59_071), _make_everest_download("fb15k.tgz")),
    Benchmark("wn18", (141_442, 5_000, 5_000), _make_everest_download("wordnet-mlj12.tar.gz")),
    Benchmark("ogbl-wikikg2", (16_109_182, 429_456, 598_543), (Download("wikikg-v2.zip", _OGB_URL + "wikikg-v2.zip"),)),
]


def find_benchmark(name: str) -> Benchmark | None:
    """Look up a benchmark by `name`, ignoring case, hyphens and underscores."""
    normalised = re.sub("[-_]", "", name.lower())
    return next((benchmark for benchmark in BENCHMARKS if benchmark.name.replace("-", "") == normalised), None)


def fetch_benchmark(benchmark: Benchmark, cache: Path) -> Path:
    """Download any files of `benchmark` that `cache` lacks, verify them, and return its archive or directory."""
    directory = cache / "downloads" / benchmark.name
    for download in benchmark.downloads:
        path = directory / download.file_name
        if not path.exists():
            with lock_cache_entry(directory):
                if not exists_uncached(path):
                    _download_file(benchmark, download, directory)
        require(
            download.sha256 in (None, get_file_digest(path, cache)),
            f"{path} is not the published file: its SHA-256 should be {download.sha256}. "
            f"Delete it to download it again from {download.url}",
        )
    return directory if len(benchmark.downloads) > 1 else path


def _download_file(benchmark: Benchmark, download: Download, directory: Path) -> None:
    from wikikg_scale.storage import download as downloader  # Slow to import, and needed only on a cache miss.

    log.info("Downloading %s", download.url)
    try:
        downloader.download_file(download.url, directory / download.file_name, download.sha256)
    except (OSError, ValueError) as error:
        missing = [entry for entry in benchmark.downloads if not (directory / entry.file_name).exists()]
        instructions = "".join(f"\n  {entry.url}\n    as {directory / entry.file_name}" for entry in missing)
        raise UserError(
            f"Cannot download {benchmark.name}: {error}\nOn a machine with network access, fetch and save"
            f"{instructions}\nThen run the same command again. Alternatively, pass the path of the archive, or of a "
            "directory with the files, instead of the benchmark's name."
        ) from None
