"""Data is read whole, or a note or an error names the line. Past a limit it is refused."""

import csv
import gzip
import io
import json
import re
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_data_files import cells, notes, read, workbook

from recipes import InputError, load_data
from recipes.data import data_notes, limits


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


def lines(form):
    return "".join(
        form.format(text=f"film {i} was seen", name=("joy", "fear")[i % 2], n=i % 2) + "\n" for i in range(8)
    )


@given(
    st.lists(st.text('ab "\r\n', min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
)
def test_line_ends_inside_quoted_cells_are_kept(texts, ending):
    file = io.StringIO()
    rows = [(text, 1) for text in texts]
    csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator=ending).writerows([("text", "label"), *rows])
    found = read(file.getvalue(), quoting="standard")
    assert cells(found) == rows and not notes(found)


@pytest.mark.parametrize("ending", ["\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "a\nb\n"), ("a.conll", "a\tO\nb\tB-X\n\nc\tO\n"), ("a.jsonl", '"a"\n"b"\n'), ("a.tsv", "text\na\nb\n")],
)
def test_any_line_ending_gives_the_same_rows(name, content, ending):
    found = read(content.replace("\n", ending), name)
    assert cells(found) == cells(read(content, name)) and not notes(found)


def test_a_workbooks_escapes_give_the_text_as_written():
    rows = read(workbook(A=[["text"], ["a_x000D_\nb"], ["_xD83D__xDE00_"]]), "a.xlsx")
    assert cells(rows) == [("a\r\nb",), ("\U0001f600",)]


@pytest.mark.parametrize("header", ["text,label", '"text","label"', "Text, Label"])
def test_joined_files_lose_their_second_header(header):
    rows = read(f"\ufefftext,label\ngood,pos\n\ufeff{header}\nbad,neg\n")
    assert cells(rows) == [("good", "pos"), ("bad", "neg")] and "line 3" in notes(rows)


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", "label,text,\n0,bad,\n1,good, really\n", "Line 3 .*' really' in column 3.*quote marks"),
        ("a.csv", "text,label,,\nbad,0,,\ngood, really,1,\n", "Line 3 .*'1' in column 3"),
        ("a.xlsx", workbook(A=[["label", "text"], [1, "good", "really"]]), "Row 2 .*'really' in column 3"),
        ("a.csv", ",text,by\n0,a,me\n1,cut\n2,short,me\n", "Line 3 .*fewer cells"),
        ("a.csv", "text,label\na,x\nlabel,text\ny,b\n", "Line 3 .*like a header"),
        ("a.csv", "text\na\ntext\nb\n", "Line 3 .*like a header"),
        ("a.csv", "text\na\nb\rc\n", "Line 3 .*carriage return"),
        ("a.txt", "a\nb\rc\nd\n", "Line 2 .*carriage return"),
        ("a.txt", "a\n b\n", "Stripped .*line 2"),
        ("a.csv", "text, label\na, 1\n", "Spaces after"),
        ("a.csv", "text,label\na long text\0\0,1\n", "zero bytes.*line 2"),
        ("a.csv", "text,label\na,1\nb,0\nTotal,1\n", "Line 4 .*'Total'.*delete"),
        ("a.csv", "id,text,label\n1,a,1\nGrand total:,2,1\n", "Line 3 .*'Grand total:'"),
        ("a.xlsx", workbook(A=[["text", "score"], ["a", 1], ["Average", 1]]), "Row 3 .*'Average'"),
        ("a.txt", "a\nb\n__label__x c\n", "Line 3 .*__label__"),
        ("a.txt", lines("{text}\t{name}") + "alone\n", "Line 1 .*delimiter='tab'"),
        ("a.txt", jsonl([{"a": "b"}, {"a": "c"}]), r"Line 1 .*\.jsonl"),
        *(
            ("a.txt", lines(form), "Line 1 .*If that is a label")
            for form in ("{text};{name}", "{text},{n}", "{text}.@{name}", "{name}: {text}", "{n} {text}", "{text} {n}")
        ),
    ],
)
def test_a_doubtful_row_is_named(name, content, note):
    assert re.search(note, notes(read(content, name)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", ",text,label,\n0,a,1,\n1,Total disaster,0,\n"),
        ("a.csv", "text,label\na,average\nb,good\nc,average\n"),
        ("a.txt", lines("Well the {text}, twice.")),
    ],
)
def test_plain_rows_get_no_note(name, content):
    assert not notes(read(content, name))


SPANS = [{"text": "tea", "label": []}, {"text": "cold soup", "label": [[5, 9, "DISH"]]}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", lines("__label__{name} {text}"), "Line 1 .*fastText.*columns named text and label"),
        ("a.csv", "text\n" + lines("{text} __label__{n}"), "Line 2 .*fastText"),
        ("a.jsonl", jsonl(SPANS), "Line 2 .*spans.*CoNLL.*label=False"),
        ("a.csv", pd.DataFrame(SPANS).to_csv(index=False), "Line 3 .*spans"),
        ("a.parquet", pd.DataFrame([{"text": "a", "label": [{"start": 0, "end": 1}]}]).to_parquet, "Row 1 .*spans"),
        ("a.jsonl", jsonl([{"text": "a"}, {"text": "b \ud83d"}, {"text": "c"}]), r"Line 2 .*'text'.*\\ud83d.*Delete"),
        ("a.json", json.dumps([{"tokens": ["a"]}, {"tokens": ["\ude00"]}]), r"Record 2 .*\\ude00"),
        ("a.jsonl", jsonl({"text": "a", "label": x} for x in (0, "b", "\ud83d")), "Line 3 .*half .*'label'"),
        ("a.jsonl", jsonl({"text": "a", "label": x} for x in ("a", "b", ["c"], "d")), r"Line 3 .*\['c'\].*same kind"),
        ("a.jsonl", jsonl({"text": "a", "label": x} for x in ([1], nested(200))), "Line 2 .*20 deep.*Flatten"),
        ("a.jsonl", '"a"\n' + "[" * 100_000 + "]" * 100_000, "Line 2 .*20 deep"),
        ("a.json", '["[[a",\n' + "[" * 100_000 + "]" * 100_001, "Line 2 .*20 deep"),
        ("a.csv", f"text,label\na,[1]\nb,{nested(150)}\n", "Line 3 .*20 deep"),
        ("a.parquet", pd.DataFrame({"text": ["a"], "label": [nested(25)]}).to_parquet, "'label' .*20 deep"),
    ],
    ids=range(14),
)
def test_what_is_not_read_is_refused_with_its_line_and_a_fix(name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("label", "message"), [([[5, 9, "DISH"]], "spans"), (nested(200), "20 deep"), (["\ud83d"], "half")], ids=range(3)
)
@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_rows_in_memory_are_refused_alike_and_need_no_labels(form, label, message):
    data = form([{"text": "a", "label": []}, {"text": "cold soup", "label": label}])
    with pytest.raises(InputError, match=f"Row 1 .*{message}"):
        load_data(data)
    assert cells(load_data(data, label=False)["train"]) == [("a",), ("cold soup",)]


def test_entities_that_are_passed_over_are_named():
    assert "'entities'" in notes(read(jsonl([{"text": "tea", "entities": [[0, 3, "DISH"]]}]), "a.jsonl"))


def test_a_label_at_the_limit_of_nesting_is_read():
    assert read(jsonl([{"text": "a", "label": nested(20)}]), "a.jsonl")[0]["label"] == nested(20)


def stray(row):
    book = openpyxl.Workbook()
    for one in [("text", "label"), *((f"text {i}", i % 2) for i in range(2000))]:
        book.active.append(one)
    book.active[f"XFD{row}"] = "stray"
    return book.save


OWN_KEYS = [{"text": f"text {i}", "label": i % 2, f"key {i}": i} for i in range(2000)]


@pytest.mark.parametrize(
    "load",
    [
        lambda: read(stray(1), "a.xlsx"),
        lambda: read(stray(900), "a.xlsx"),
        lambda: read(jsonl(OWN_KEYS), "a.jsonl"),
        lambda: load_data(OWN_KEYS)["train"],
        lambda: read("text,label" + "," * 5000 + "\n" + "".join(f"text {i},{i % 2}\n" for i in range(2000))),
    ],
)
def test_memory_follows_the_cells_that_are_filled(load):
    tracemalloc.start()
    try:
        rows, peak = load(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cells(rows) == [(f"text {i}", i % 2) for i in range(2000)] and peak < 20e6


@given(st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=4).filter(any), st.integers(0, 40))
def test_a_rare_key_or_a_far_column_keeps_its_rows(labels, others):
    rows = [(f"text {i}", label) for i, label in enumerate([None] * others + labels)]
    expected = [row for row in rows if row[1] is not None]
    records = [{"text": text} | ({} if label is None else {"label": label}) for text, label in rows]
    assert cells(read(jsonl(records), "a.jsonl")) == expected
    wide = [("text", "label"), *((text, "" if label is None else label) for text, label in rows)]
    assert cells(read("".join(f"{text}{',' * 80}{label}\n" for text, label in wide))) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(b"text\n" + b"a\n" * 100), "100 lines"),
        ("a.txt", "a\r" * 101, "100 lines"),
        ("a.json", json.dumps(["a"] * 101), "100 rows"),
        ("a.xlsx", workbook(A=[["text"]] + [["a"]] * 100), "100 rows"),
        ("a.parquet", pd.DataFrame({"text": ["a"] * 101}).to_parquet, "100 rows"),
        ("a.csv", "a,b,c,d,e,f\n" * 90, "400 cells"),
        ("a.json", json.dumps([[1] * 500]), "400 cells"),
        ("a.parquet", pd.DataFrame({"tokens": [["a"] * 500]}).to_parquet, "400 cells"),
        ("a.csv", "text" + ",a" * 10, "Line 1 .*10 columns"),
    ],
    ids=range(9),
)
def test_counts_are_limited(monkeypatch, name, content, message):
    for limit, value in {"MAX_ROWS": 100, "MAX_CELLS": 400, "MAX_COLUMNS": 10}.items():
        monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_numpy_values_are_taken_as_arguments():
    content = "words,a,b\nx,1,0\n"
    assert cells(read(content, text=np.int64(1), label=np.uint8(2), header=np.int32(1))) == [("x", 1)]
    assert cells(read(content, label=np.array([2, 3]), multi_label=np.True_)) == [("x", [0])]
    assert cells(read(content, label=pd.Index(["b", "a"]))) == [("x", [1])]
    rows = load_data([("x", 1)], label=np.False_)["train"]
    assert cells(rows) == [("x",)] and not data_notes(rows)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("multi_label", "false"), ("label", True), ("label", [True]), ("label", 1.5), ("text", False)),
        *(("text", ["text"]), ("header", True), ("header", "no"), ("sheet", True), ("delimiter", 1), ("encoding", 8)),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"^{name}="):
        read("text,label\na,1\n", **{name: value})
