import io
import shutil
import tarfile

import pyarrow as pa
import pyarrow.dataset
import pytest

from tests.data.samples import (
    HEADER,
    RANDOM_TRIPLES,
    ROWS,
    format_csv,
    get_all_triples,
    get_display_names,
    get_labelled_triples,
    prepare_graph,
    write_file,
)
from wikikg_scale.data.prepare import prepare
from wikikg_scale.errors import UserError

SPLITS = {"train": ROWS[:5], "valid": ROWS[5:6], "test": ROWS[6:]}


def write_tables(directory, files):
    for name, rows in files.items():
        write_file(directory / name, format_csv(rows))
    return directory


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("Training.CSV", "Dev.tsv", "TEST"),
        ("_train.txt", "_valid.txt", "_test.txt"),
        ("kg/mtr100-train.txt", "kg/mtr100-validation.txt", "kg/mtr100-test.txt"),
        ("train/a.csv", "val/a.csv", "test/b.csv"),
    ],
)
@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_splits_are_detected_by_name_in_directory_or_archive(tmp_path, names, archive):
    source = write_tables(tmp_path / "test", dict(zip(names, SPLITS.values(), strict=True)))
    write_tables(source, {"README": [["words"]], "__MACOSX/._train.txt": [["x"]], "test_negatives.txt": ROWS})
    if archive:
        source = shutil.make_archive(tmp_path / "packed", archive, tmp_path, "test")
    graph = prepare(source)
    assert graph.checksum == prepare(SPLITS).checksum
    assert "test_negatives.txt" in graph.summary()


@pytest.mark.parametrize("names", [("people.csv", "places.csv"), ("train-0-of-2.csv", "train-1-of-2.csv")])
def test_part_files_are_concatenated(tmp_path, names):
    write_tables(tmp_path, {names[0]: [HEADER, *ROWS[:3]], names[1]: [HEADER, *ROWS[3:]]})
    assert prepare(tmp_path).checksum == prepare(ROWS).checksum


def test_part_with_any_name_is_read_and_skipped_files_are_reported(tmp_path):
    write_tables(
        tmp_path, {"license.csv": ROWS[:3], "people.csv": ROWS[3:], "LICENSE": [["MIT"]], "notes.md": [], "z.csv": []}
    )
    graph = prepare(tmp_path)
    assert get_all_triples(graph) == sorted(ROWS)
    assert "non-data files: LICENSE, notes.md" in graph.summary() and "empty files: z.csv" in graph.summary()


def test_empty_valid_and_test_files_are_ignored(tmp_path):
    graph = prepare(write_tables(tmp_path, {"train.txt": RANDOM_TRIPLES, "valid.txt": [], "test.txt": [HEADER]}))
    assert graph.checksum == prepare(RANDOM_TRIPLES).checksum and graph.triples("test").size


@pytest.mark.parametrize(
    ("nodes", "edges"),
    [
        (("id", "category", "name"), ("subject", "predicate", "object")),
        (("wugId:ID", ":LABEL", "name"), (":START_ID", ":TYPE", ":END_ID")),
    ],
)
def test_node_table_provides_display_names(tmp_path, nodes, edges):
    graph = prepare(
        write_tables(
            tmp_path, {"kg_nodes.csv": [nodes, ("e1", "Wug", "One")], "kg_edges.csv": [edges, *RANDOM_TRIPLES]}
        )
    )
    assert graph.checksum == prepare(RANDOM_TRIPLES).checksum and get_display_names(graph) == {"e1": "One"}


def write_openke(directory, splits):
    entities = sorted({entity for head, _, tail in ROWS for entity in (head, tail)})
    relations = sorted({relation for _, relation, _ in ROWS})
    files = {"entity2id": [f"{label}\t{i}" for i, label in enumerate(entities)]}
    files["relation2id"] = [f"{label}\t{i}" for i, label in enumerate(relations)]
    for split, rows in splits.items():
        files[f"{split}2id"] = [f"{entities.index(h)} {entities.index(t)} {relations.index(r)}" for h, r, t in rows]
    for name, lines in files.items():
        write_file(directory / f"{name}.txt", "\n".join([str(len(lines)), *lines]) + "\n")
    return write_tables(directory, {"type_constrain.txt": [["4"]]})


def test_openke_layout_is_read_with_labels(tmp_path):
    graph = prepare(write_openke(tmp_path, SPLITS))
    assert graph.checksum == prepare(SPLITS).checksum
    assert "belong to no split: type_constrain.txt" in graph.summary()


@pytest.mark.parametrize(
    ("file", "message"),
    [("train2id.txt", "has 4 triples, but its first line declares 5"), ("entity2id.txt", "no label")],
)
def test_truncated_openke_file_is_rejected(tmp_path, file, message):
    path = write_openke(tmp_path, SPLITS) / file
    write_file(path, "".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(UserError, match=message):
        prepare(tmp_path)


def test_output_directories_inside_source_are_skipped(tmp_path):
    write_tables(tmp_path, {"graph.csv": ROWS})
    first = prepare(tmp_path, out=tmp_path / "prepared")
    first.link_to(tmp_path / "run" / "graph")
    write_file(tmp_path / "run" / "log.txt", "step 1")
    assert prepare(tmp_path).checksum == first.checksum


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no files"),
        ({"valid.csv": ROWS, "edges.csv": ROWS}, "no train file"),
        ({"train.csv": ROWS, "train.txt": ROWS}, "more than once"),
        ({"a/train.csv": ROWS, "b/train.csv": ROWS}, "several training sets"),
        ({"train.csv": ROWS, "my_test.csv": ROWS}, "is not named like train.csv"),
        ({"train.txt": ROWS, "test.txt": ROWS, "facts.txt": ROWS}, "facts.txt may hold training triples"),
        ({"train.txt": ROWS, "kg_background.csv": ROWS}, "kg_background.csv may hold training triples"),
        ({"train_stations.csv": ROWS, "roads.csv": ROWS}, "cannot determine whether"),
        ({"edges.csv": [HEADER, *ROWS], "nodes.csv": [("a", "b", "c")]}, "nodes.csv does not"),
        ({"edges.csv": ROWS, "names.csv": [("Bern", "Berne")]}, "holds triples, but .*names.csv holds pairs"),
        ({"treats.csv": [("a", "b")], "causes.csv": [("b", "c")]}, "may hold different relations"),
        ({"train.csv": [("head", "tail", "relation"), *ROWS], "test.csv": ROWS}, "test.csv does not"),
    ],
)
def test_ambiguous_directory_is_rejected(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        prepare(write_tables(tmp_path, files))


def test_splits_with_inconsistent_quoting_are_rejected(tmp_path):
    write_file(tmp_path / "train.csv", '"a,r,b\nb,r,c\n')
    write_file(tmp_path / "test.csv", '"b",r,c\n')
    with pytest.raises(UserError, match=r"prepare\.quoted"):
        prepare(tmp_path)
    assert get_labelled_triples(prepare_graph(tmp_path, quoted=False), "test") == [('"b"', "r", "c")]


def test_archive_members_are_not_extracted_and_symlinks_are_not_followed(tmp_path, cache):
    outside_file = write_file(tmp_path / "private.csv", "x,r,y\n")
    with tarfile.open(tmp_path / "g.tar", "w") as archive:
        for name in ("../escaped.csv", str(cache / "escaped.csv")):
            member = tarfile.TarInfo(name)
            member.size = 6
            archive.addfile(member, io.BytesIO(b"a,r,b\n"))
        link = tarfile.TarInfo("link.csv")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside_file)
        archive.addfile(link)
    assert get_labelled_triples(prepare(tmp_path / "g.tar"), "train") == [("a", "r", "b")]
    assert not list(cache.parent.rglob("escaped.csv"))


def test_archive_of_prepared_graph_is_rejected(tmp_path, demo):
    with pytest.raises(UserError, match="Extract it"):
        prepare(shutil.make_archive(tmp_path / "packed", "zip", demo.directory))


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
@pytest.mark.parametrize("keys", [["relation"], ["split", "relation"], ["relation", "split", "year"]])
def test_partition_directories_provide_columns(tmp_path, file_format, keys):
    relations = {"r0": "train", "r1": "test", "r2": "007", "r3": "part of/a=b"}
    rows = [(head, relations[relation], tail) for head, relation, tail in RANDOM_TRIPLES[:40]]
    splits = ["test" if index % 4 == 0 else "train" for index in range(len(rows))]
    table = pa.table([*zip(*rows, strict=True), splits, [2020] * len(rows)], [*HEADER, "split", "year"])
    pa.dataset.write_dataset(table, tmp_path, format=file_format, partitioning=keys, partitioning_flavor="hive")
    graph = prepare(tmp_path)
    assert get_all_triples(graph) == sorted(rows)
    if "split" in keys:
        assert sorted(get_labelled_triples(graph, "test")) == sorted(rows[::4])


def test_unrelated_partition_does_not_affect_headerless_triples(tmp_path):
    write_tables(tmp_path, {"batch=1/a.csv": ROWS[:4], "batch=2/a.csv": ROWS[4:]})
    assert prepare(tmp_path).checksum == prepare(ROWS).checksum


def test_null_partition_is_rejected(tmp_path):
    write_tables(tmp_path, {"relation=__HIVE_DEFAULT_PARTITION__/a.csv": [("head", "tail"), ("a", "b")]})
    with pytest.raises(UserError, match="line 2: the relation is missing"):
        prepare(tmp_path)


@pytest.mark.parametrize(
    ("header", "settings"),
    [((), {}), ((), {"columns": "1,2,3"}), ((), {"truth": 4}), ((*HEADER, "gold"), {"truth": "gold"})],
)
def test_truth_column_may_occur_only_in_held_out_splits(tmp_path, header, settings):
    train, test = RANDOM_TRIPLES[:100], RANDOM_TRIPLES[100:]
    labelled = [(*row, -1 if index % 2 else 1) for index, row in enumerate(test)]
    write_tables(tmp_path, {"train.csv": [header[:3], *train], "test.csv": [header, *labelled]})
    graph = prepare_graph(tmp_path, **settings)
    assert sorted(get_labelled_triples(graph, "train")) == sorted(train)
    assert get_labelled_triples(graph, "test") == test[::2]
    assert f"marked as false: {len(test[1::2])}" in graph.summary()


def test_truth_column_that_no_file_has_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"prepare\.truth: .* has no column 4"):
        prepare_graph(write_tables(tmp_path, {"train.csv": ROWS, "test.csv": ROWS}), truth=4)
