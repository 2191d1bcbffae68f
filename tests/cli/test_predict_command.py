import csv
import io
import json
import os
import pty
import sys

import pyarrow.parquet as pq
import pytest

from tests.using import EDGE_CASE_LABELS, make_cycle_triples, run_command, train_briefly
from wikikg_scale import cli

FORMULAS = ["=1+1", "-x", "--", "+1", "@SUM(A1)", " =1", "\t1"]
LABELS = list(dict.fromkeys([*EDGE_CASE_LABELS, *FORMULAS, "\x1b[2J", "two\nlines", "a=b", '"q" a']))


@pytest.fixture(scope="module")
def model(isolated_cache, tmp_path_factory):
    return train_briefly(
        make_cycle_triples(LABELS, ["r", "null"]), tmp_path_factory.mktemp("run"), **{"prepare.train_on_all": True}
    )


def run_predict(model, *arguments):
    result = run_command("predict", model.path, *arguments)
    assert (result.status, result.err) == (0, "")
    return result.out


def predict_all_tails(model, *arguments):
    return run_predict(model, "--head", "nan", "--relation", "r", "-k", 99, "--keep-known", "--keep-self", *arguments)


@pytest.mark.parametrize("label", LABELS)
def test_label_reaches_model_unchanged(model, label):
    (row,) = json.loads(
        run_predict(model, "--head", label, "--relation", "null", f"--tail={label}", "--format", "json")
    )
    assert row == model.score(label, "null", label).to_pylist()[0] and row["head"] == row["tail"] == label


def test_machine_readable_formats_preserve_labels(model, tmp_path):
    rows = json.loads(predict_all_tails(model, "--format", "json"))
    assert sorted(row["tail"] for row in rows) == sorted(LABELS)
    assert [json.loads(line) for line in predict_all_tails(model, "--format", "jsonl").split("\n")[:-1]] == rows
    predict_all_tails(model, "--out", tmp_path / "predictions.parquet")
    assert pq.read_table(tmp_path / "predictions.parquet").to_pylist() == rows
    for output_format, delimiter in (("csv-exact", ","), ("tsv-exact", "\t")):
        reader = csv.DictReader(io.StringIO(predict_all_tails(model, "--format", output_format)), delimiter=delimiter)
        assert [(row["tail"], float(row["score"])) for row in reader] == [(row["tail"], row["score"]) for row in rows]


@pytest.mark.parametrize(("name", "delimiter"), [("predictions.csv", ","), ("predictions.tsv", "\t")])
def test_csv_and_tsv_escape_formulas_but_not_negative_scores(model, tmp_path, name, delimiter):
    predict_all_tails(model, "--out", tmp_path / name)
    rows = list(csv.DictReader(io.StringIO((tmp_path / name).read_text("utf-8")), delimiter=delimiter))
    assert {row["tail"] for row in rows} == {f"'{label}" if label in FORMULAS else label for label in LABELS}
    assert all(float(row["score"]) < 0 for row in rows)


def test_text_table_has_one_printable_line_per_prediction(model):
    lines = predict_all_tails(model).splitlines()
    assert lines[0].split() == ["rank", "head", "relation", "tail", "score", "known"]
    assert len(lines) == len(LABELS) + 1 and all(line.isprintable() for line in lines)


def test_empty_result_is_valid_output(model):
    arguments = ["--head", "nan", "--relation", "r", "--among", "nan"]
    assert json.loads(run_predict(model, *arguments, "--format", "json")) == []
    assert run_predict(model, *arguments).startswith("No predictions")


def test_candidates_combine_flags_and_file(model, tmp_path):
    (tmp_path / "among.txt").write_bytes("\ufeffZürich\r\n\r\na,b\r\n".encode())
    out = run_predict(
        model, "--nearest", "nan", "--among", "-x", "--among-file", tmp_path / "among.txt", "--format", "json"
    )
    assert {row["neighbour"] for row in json.loads(out)} == {"-x", "Zürich", "a,b"}


def test_triples_file_is_scored_in_order_with_its_encoding(model, tmp_path):
    (tmp_path / "triples.tsv").write_text('5" disk\tr\t00260881\nZürich\tnull\tNA\n', "utf-16")
    out = run_predict(model, "--triples", tmp_path / "triples.tsv", "--encoding", "utf-16", "--format", "json")
    assert json.loads(out) == model.score(['5" disk', "Zürich"], ["r", "null"], ["00260881", "NA"]).to_pylist()


def test_existing_output_file_is_not_overwritten(model, tmp_path):
    (tmp_path / "q.csv").write_text("nan,r\n")
    result = run_command("predict", model.path, "--queries", tmp_path / "q.csv", "--out", tmp_path / "q.csv")
    assert result.status == 1 and (tmp_path / "q.csv").read_text() == "nan,r\n"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('entity\n"a,b"\nNA \n', []),
        ("name;id\nx;a,b\ny;NA\n", []),
        ("nan|a,b\nnan|NA\n", ["--prepare.columns", "2"]),
    ],
)
def test_candidates_are_read_from_table_column(model, tmp_path, content, options):
    (tmp_path / "among.csv").write_text(content)
    arguments = ["--nearest", "nan", "--among-file", tmp_path / "among.csv", "--format", "json"]
    assert {row["neighbour"] for row in json.loads(run_command("predict", model.path, *arguments, *options).out)} == {
        "a,b",
        "NA",
    }


def test_column_setting_applies_to_queries_not_candidates(model, tmp_path):
    (tmp_path / "q.csv").write_text("nan,r,?\n")
    (tmp_path / "among.txt").write_text("NA\n")
    files = ["--queries", tmp_path / "q.csv", "--among-file", tmp_path / "among.txt"]
    (row,) = json.loads(run_predict(model, *files, "--prepare.columns", "3,2,1", "--format", "json"))
    assert (row["head"], row["tail"]) == ("NA", "nan")


@pytest.mark.parametrize(
    ("line", "unused_option"),
    [
        ("predict --nearest nan --among-answers", "--among-answers"),
        ("predict --nearest nan --keep-known", "--keep-known"),
        ("predict --head nan --relation r --tail NA -k 10", "--k"),
        ("predict --head nan --tail NA --approximate", "--approximate"),
        ("predict --head nan --relation r --skip-unknown", "--skip-unknown"),
        ("predict --triples t.csv --among NA", "--among"),
        ("predict --triples t.csv --triples t.csv", "--triples"),
        ("predict --triples t.csv --prepare.sheet edges", "prepare.sheet"),
        ("predict --triples t.csv --prepare.truth 4", "prepare.truth"),
        ("predict --nearest nan --encoding cp1252", "prepare.encoding"),
        ("predict --nearest nan --runtime.collectives gloo", "--runtime.collectives"),
        ("evaluate --prepare.columns 3,2,1", "prepare.columns"),
        ("evaluate --runtime.cuda_graph false", "--runtime.cuda_graph"),
        ("export --out vectors --prepare.header true", "prepare.header"),
    ],
)
def test_option_without_effect_is_rejected(model, tmp_path, monkeypatch, line, unused_option):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("nan,r,NA\n")
    name, *options = line.split()
    result = run_command(name, model.path, *options)
    assert result.status and unused_option in result.err and not result.out


@pytest.mark.parametrize("output_format", ["table", "csv-exact", "jsonl"])
def test_control_characters_are_escaped_on_terminal_in_every_format(
    isolated_cache, tmp_path, monkeypatch, output_format
):
    model = train_briefly(make_cycle_triples(["a", "\x1b[2J", "\x9b2J"]), tmp_path / "run")
    master_fd, slave_fd = pty.openpty()
    with open(slave_fd, "w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        assert cli.main(["predict", str(model.path), "--nearest", "a", "--format", output_format]) == 0
        output = ""
        while output.count("2J") < 2:
            output += os.read(master_fd, 4096).decode()
    os.close(master_fd)
    assert "\x1b" not in output and "\x9b" not in output


def test_control_characters_are_escaped_in_logs_and_errors(isolated_cache, tmp_path):
    path = tmp_path / "g\x1b[2J.csv"
    for row, status in [("a,r,b,c", 0), ("a,r", 1)]:
        path.write_text(f"head,relation,tail,x\n{row}\n")
        result = run_command("prepare", path)
        assert result.status == status and "\\x1b[2J" in result.err and "\x1b" not in result.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("output_format", ["table", "csv", "parquet"])
def test_full_output_device_gives_clear_error(model, monkeypatch, capsys, output_format):
    with open("/dev/full", "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert cli.main(["predict", str(model.path), "--nearest", "nan", "--format", output_format]) == 1
    assert "Cannot write the output: No space left" in capsys.readouterr().err
