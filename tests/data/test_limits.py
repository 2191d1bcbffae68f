import io
import subprocess
import sys
import tarfile
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.samples import HEADER, prepare_graph, write_file
from wikikg_scale.data import limits
from wikikg_scale.errors import UserError

REPETITIVE_TSV = b"head-label\tr\ttail-label\n" * 200_000
PROXY_POOL = pa.proxy_memory_pool(pa.default_memory_pool())
"""Records peak memory. It is global because it must outlive the buffers that it allocates."""


def write_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("g.tsv", REPETITIVE_TSV)


def write_tar(path):
    member = tarfile.TarInfo("g.tsv")
    member.size = len(REPETITIVE_TSV)
    with tarfile.open(path, "w:xz", preset=0) as archive:
        archive.addfile(member, io.BytesIO(REPETITIVE_TSV))


def write_parquet(path):
    pd.DataFrame([("a" * 100, "r", "b")] * 100_000, columns=HEADER).to_parquet(path)


@pytest.mark.parametrize(
    "write",
    [lambda path: write_file(path, bytes(pa.compress(REPETITIVE_TSV, "zstd"))), write_zip, write_tar, write_parquet],
)
def test_excessive_compression_ratio_is_rejected(tmp_path, monkeypatch, write):
    monkeypatch.setattr(limits, "UNCHECKED_BYTES", 1 << 20)
    write(tmp_path / "compressed")
    with pytest.raises(UserError, match="compressed expands to more than 500 times"):
        prepare_graph(tmp_path / "compressed")


def test_overlong_line_is_rejected(tmp_path):
    with pytest.raises(UserError, match="a line of more than 16 MB"):
        prepare_graph(write_file(tmp_path / "g.tsv", b"a" * (21 << 20)))


def test_sheet_with_huge_cell_range_is_rejected(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(("a", "r", "b"))
    book.active["XFD1048576"] = "x"
    book.save(tmp_path / "g.xlsx")
    with pytest.raises(UserError, match=r"g\.xlsx"):
        prepare_graph(tmp_path / "g.xlsx")


def test_file_exceeding_address_space_limit_is_rejected(tmp_path):
    code = (
        "import psutil, resource, sys; from wikikg_scale.cli import main\n"
        "assert main(['prepare', sys.argv[1]]) == 0\n"
        "limit = psutil.Process().memory_info().vms + 150_000_000\n"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit))\n"
        "sys.exit(main(['prepare', sys.argv[2]]))"
    )
    files = write_file(tmp_path / "small.tsv", "a\tr\tb\n"), write_file(tmp_path / "large.tsv", "a\tr\tb\n" * 2_000_000)
    result = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True)
    assert result.returncode == 1
    assert "large.tsv: it needs more than `ulimit -v`" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_parquet_dictionary_is_rejected_before_it_is_decoded(tmp_path, store_schema, is_nested):
    row_count, label_length = 10_000, 20_000
    column = pa.DictionaryArray.from_arrays(pa.repeat(0, row_count), ["a" * label_length])
    column = pa.ListArray.from_arrays(range(row_count + 1), column) if is_nested else column
    table = pa.table([column, *[pa.repeat("b", row_count)] * 2], HEADER)
    pq.write_table(table, tmp_path / "g.parquet", store_schema=store_schema)
    default_pool = pa.default_memory_pool()
    pa.set_memory_pool(PROXY_POOL)
    try:
        with pytest.raises(UserError, match="expands to more than 500 times"):
            prepare_graph(tmp_path / "g.parquet")
    finally:
        pa.set_memory_pool(default_pool)
    assert 0 < PROXY_POOL.max_memory() < row_count * label_length / 10


def test_deeply_nested_xml_entities_are_rejected(tmp_path):
    entities = "".join(f'<!ENTITY e{level + 1} "' + f"&e{level};" * 10 + '">' for level in range(5))
    content = f'<!DOCTYPE rdf:RDF [<!ENTITY e0 "text">{entities}]><rdf:RDF xmlns:rdf="urn:rdf"/>'
    with pytest.raises(UserError, match="the XML entity &e3; expands to more than 500 times"):
        prepare_graph(write_file(tmp_path / "g.rdf", content))
