import csv
import gzip
import json
import random

import pytest

from astra_fx.integrations.data import sources, text_files
from astra_fx.integrations.data.sources import DataSource

TEXTS = ["Première, ligne", "a\u2028b = c", "None"]
JSONL = [json.dumps({"id": "7", "text": text}, ensure_ascii=False) for text in TEXTS]


def read_column(path, field="text"):
    return [record.fields[field] for record in DataSource(str(path), "train").read_records({"text", "label"})]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", TEXTS),
        ("A.TXT.GZ", TEXTS),
        ("a.jsonl", JSONL),
        ("a.json", JSONL),
        ("a.jsonlines", JSONL),
        ("a.tsv", ["text", *TEXTS]),
        ("a.jsonl.gz", JSONL),
        ("A.JSONL", [line.replace("text", "Text") for line in JSONL]),
        ("a.csv", ["label,text", *(f'1,"{text}"' for text in TEXTS)]),
        ("a.csv", ["Text;Label", ";", *(f"{text};1" for text in TEXTS)]),
        ("a.tsv", ["text\tlabel", *(f'{text}\t"1' for text in TEXTS)]),
    ],
)
@pytest.mark.parametrize(
    ("prefix", "separator", "suffix"),
    [("", "\n", ""), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n \n\n", "\n\n"), ("", "\r", "")],
)
def test_read_records_ignores_bom_line_endings_and_blank_lines(tmp_path, name, lines, prefix, separator, suffix):
    contents = (prefix + separator.join(lines) + suffix).encode()
    (tmp_path / name).write_bytes(gzip.compress(contents, mtime=0) if name.lower().endswith(".gz") else contents)
    assert read_column(tmp_path / name) == TEXTS


def test_examples_that_resemble_units_or_totals_are_read(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n(laughs),1\nTotal,0\ntotal failure,0")
    assert read_column(tmp_path / "a.csv") == ["(laughs)", "Total", "total failure"]


def test_read_records_keeps_indentation(tmp_path):
    (tmp_path / "a.py").write_text("if a:\n    b()\n")
    assert read_column(tmp_path / "a.py") == ["if a:", "    b()"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "café".encode("utf-16"), "not UTF-8"),
        ("a.csv", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "truncated"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        ("a.csv", b"text,label\na, b,1", "line 2 has 3 cells"),
        ("a.csv", b"text,Text\na,b", "more than one column"),
        ("a.csv", b"text,label\n", "is empty"),
        ("a.csv", b"text,score\na,1.5\nb,2\nTotal,3.5\n,\n", "line 4 looks like a row of totals"),
        ("a.csv", b"text,score\n,-\na,1", "line 2 looks like a row of units"),
        ("a.csv", b"text,score\n(text),[stars]\na,1", "line 2 looks like a row of units"),
        ("a.csv", b"Reviews\ntext;label\na;1", "line 1 must be the header"),
        ("a.tsv", b'text\n"a\nb"\n', "line 3 closes a quotation"),
        ("a.jsonl.1", b'{"text": "a"}', "name it .jsonl"),
    ],
)
def test_read_records_rejects_ambiguous_or_corrupt_file(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        read_column(tmp_path / name)


def test_read_records_reads_saved_and_parquet_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"Body": TEXTS, "title": ["x", "y", "z"]})
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "saved")
    (tmp_path / "repository").mkdir()
    rows.to_parquet(tmp_path / "repository" / "train.parquet")
    for source in ("saved", "repository", "repository/train.parquet"):
        assert read_column(tmp_path / source, "body") == TEXTS


@pytest.mark.parametrize("row_format", ["{}\t1", "1\t{}"])
def test_unquoted_tsv_keeps_rows_between_quotation_marks(tmp_path, row_format):
    texts = ["a", '"b', "c", 'd"', "e"]
    header = row_format.replace("1", "label").format("text")
    (tmp_path / "a.tsv").write_text("\n".join([header, *map(row_format.format, texts)]))
    assert read_column(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.csv", "|"), ("a.tsv", "\t")])
def test_quoted_table_round_trips(tmp_path, name, delimiter):
    generator = random.Random(0)
    texts = ["a" + "".join(generator.choices('b ,;|"\n', k=6)) + "z" for _ in range(200)] + ["a\tz"]
    with (tmp_path / name).open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("label", "text"), *((1, text) for text in texts)])
    assert read_column(tmp_path / name) == texts


def test_gzip_over_expansion_limit_is_refused_before_parsing(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 2**19, mtime=0) * 6000)
    with pytest.raises(ValueError, match="exceeds the gzip limit"):
        next(DataSource(str(tmp_path / "a.txt.gz"), "train").read_records())


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_record_over_size_limit_is_refused(tmp_path, monkeypatch, name):
    for module in (sources, text_files):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 10)
    (tmp_path / name).write_text('["some long text"]')
    with pytest.raises(ValueError, match="limit of 10 characters"):
        read_column(tmp_path / name)
