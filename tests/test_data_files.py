import csv
import gzip
import io
import json
import re
import tempfile
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes import InputError, load_data
from recipes.data import data_name, data_notes, limits

ROWS = [("Très bon café, merci", "good"), ("NA", "bad"), ('He said "no"', "null"), ("It costs 5 €; fine", "good")]
FRAME = pd.DataFrame(ROWS, columns=["Review", "Sentiment"])
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")


def read(content, name="rows.csv", **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        rows = load_data(path, **options)["train"]
        assert list(Path(folder).iterdir()) == [path] and not rows.cache_files
    return rows


def cells(rows):
    return [tuple(row.values()) for row in rows]


def notes(rows):
    return " ".join(data_notes(rows))


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book.save


SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "wide.csv": CLEAN.encode("utf-16"),
    "unmarked.csv": CLEAN.encode("utf-16-le"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(sep=";"),
    "titled.csv": "Feedback\nExported,today\n\n" + CLEAN,
    "gaps.csv": "".join(f",{line},,\n,,,\n" for line in CLEAN.splitlines()),
    "spaces.csv": CLEAN.replace("Review,", " REVIEW ,").replace(",good", ", good\xa0"),
    "padded.csv": CLEAN.replace("NA,", "NA\0\0,"),
    "joined.csv": CLEAN.replace("NA,", "Review,Sentiment\nNA,"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "quoted.tsv": FRAME.to_csv(sep="\t", quoting=csv.QUOTE_ALL, index=False),
    "unicode.txt": FRAME.to_csv(sep="\t", index=False).encode("utf-16"),
    **{f"{how}.json": FRAME.to_json(orient=how) for how in ("records", "columns", "index", "split", "table")},
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "wrapped.json": json.dumps({"version": 1, "data": FRAME.to_dict("records")}),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True),
    "rows.parquet": FRAME.astype({"Sentiment": "category"}).to_parquet,
    "book.xlsx": workbook(About=[["Made in May"]], Rows=[["Feedback"], [], ["Review", "Sentiment"], *ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_a_file_is_saved_it_gives_the_same_rows(name):
    rows = read(SAVED[name], name)
    assert (rows.column_names, cells(rows), data_name(rows)) == (["text", "label"], ROWS, name)


awkward = st.sampled_from(['"', '"a', 'a"', '"a"', "NA", "null", "a,b", "a;b", "a\u2028b", "007", "text", "é"])
texts = (st.text('ab ,;"|\t\né', max_size=8) | awkward).filter(str.strip)
tables = st.lists(st.tuples(texts, st.integers(0, 2)), min_size=1, max_size=6)


@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_what_a_csv_writer_wrote_is_read_back_or_called_ambiguous(rows, delimiter, encoding, crlf):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([("text", "label"), *rows])
    content = file.getvalue().replace("\n", "\r\n" if crlf else "\n").encode(encoding)
    rows = [(text.replace("\n", "\r\n" if crlf else "\n"), label) for text, label in rows]
    try:
        assert cells(read(content)) == rows
    except InputError as error:
        assert "quoting='standard'" in str(error)
        assert cells(read(content, quoting="standard")) == rows


@given(st.lists(st.tuples(awkward, st.integers(0, 1)), min_size=1, max_size=6))
def test_bare_quote_marks_never_merge_rows_in_silence(rows):
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert cells(read(content, "rows.tsv", quoting="none")) == rows
    try:
        assert len(read(content, "rows.tsv")) == len(rows)
    except InputError as error:
        assert "quoting='none'" in str(error)


@given(tables, st.booleans())
@settings(max_examples=25)
def test_json_is_read_back_unchanged(rows, lines):
    records = [json.dumps({"text": text, "label": label}, ensure_ascii=False) for text, label in rows]
    assert cells(read("\n".join(records), "a.jsonl") if lines else read(f"[{','.join(records)}]", "a.json")) == rows


@given(st.binary(max_size=30) | texts, st.sampled_from(["csv", "json", "txt", "conll", "xlsx", "parquet", "csv.gz"]))
def test_any_bytes_give_rows_or_an_input_error(content, ending):
    try:
        assert len(read(content, f"rows.{ending}"))
    except InputError as error:
        assert f"rows.{ending}" in str(error) or "not text" in str(error)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café", "cp1252"),
        ("it\u2019s £5", "cp1252"),
        ("I said €20 today", "cp1252"),
        ("I said naïve today", "cp1252"),
        ("Schöne Grüße aus München, die Qualität überzeugt", "cp1252"),
        ("Zażółć gęślą jaźń, to był bardzo dobry film, dziękuję", "cp1250"),
        ("¿Dónde está mi niño? Mañana", "cp1252"),
        ("Это очень хороший фильм, и мне он понравился больше, чем книга", "cp1251"),
        ("この映画はとても面白かったです。また見たいと思います。", "cp932"),
    ],
)
def test_an_old_encoding_is_found_and_named(text, encoding):
    rows = read(f'text,label\n"{text}",1\nplain,0\n'.encode(encoding))
    assert rows[0]["text"] == text and "encoding=" in notes(rows)


def test_a_few_letters_at_the_end_of_a_long_english_file_decide_its_encoding():
    texts = [*(f"film {i} was seen" for i in range(3000)), "Это очень хороший фильм, и мне он понравился", "the end"]
    assert read("\n".join(texts).encode("cp1251"), "a.txt")[:]["text"] == texts


def test_french_in_an_unsupported_code_page_gets_a_note_and_is_not_read_as_another_script():
    text = "Le problème a été réglé très vite et la deuxième pièce est arrivée"
    assert re.search("read as cp125[0247]; .*encoding=", notes(read(f"text\n{text}\n".encode("mac_roman"))))
    assert cells(read(f"text\n{text}\n".encode("mac_roman"), encoding="mac_roman")) == [(text,)]


@pytest.mark.parametrize(
    ("column", "options", "labels"),
    [
        (["1.0", " 2"], {}, [1, 2]),
        (["TRUE", "false"], {}, [1, 0]),
        (["3,5", "4"], {}, [3.5, 4.0]),
        (["1,234", "4"], {"decimal": ","}, [1.234, 4.0]),
        (["1,234", "4"], {"decimal": "."}, [1234, 4]),
        (["1,2", "", "4"], {"decimal": "."}, ["1,2", "", "4"]),
        (["0.5", "NA", "#DIV/0!", "inf", "\uff12"], {}, [0.5, 2.0]),
        (["007", "010"], {}, ["007", "010"]),
        (["a|b", "", "a"], {}, ["a|b", "", "a"]),
        (["cafe\u0301", "", "NA"], {}, ["café", "NA"]),
        (["['a', 'b']", "[]", "['a' 'c']"], {}, [["a", "b"], [], ["a", "c"]]),
    ],
)
def test_labels_take_the_type_that_they_all_have(column, options, labels):
    found = read("text;label\n" + "".join(f"a;{cell}\n" for cell in column), **options)[:]["label"]
    assert repr(found) == repr(labels)


def test_all_that_is_left_out_is_counted_and_the_count_survives():
    rows = read("Survey\nMay\ntext,label\na,1\n\n ,0\nb,\nc\nd,0\n")
    assert cells(rows) == [("a", 1), ("d", 0)]
    assert data_notes(rows) == (
        "Skipped 2 title lines above the header of rows.csv.",
        "Skipped 1 empty row in rows.csv.",
        "Dropped 1 row with no text from rows.csv, starting at line 6.",
        "Dropped 2 rows with no label from rows.csv, starting at line 7.",
    )
    again = load_data(rows.select([1]))["train"]
    assert (data_name(again), data_notes(again), cells(again)) == ("rows.csv", data_notes(rows), [("d", 0)])


@pytest.mark.parametrize(
    ("content", "options", "expected", "note"),
    [
        ("text,label\na,\nb,\n", {}, [("a",), ("b",)], "unlabelled"),
        ("text\nwell, yes\nno\n", {}, [("well, yes",), ("no",)], ""),
        ("id,remark\n1,fine\n2,poor\n", {}, [("fine",), ("poor",)], "text='remark'"),
        ("fine,1\npoor,0\n", {"label": "2"}, [("fine", 1), ("poor", 0)], "no header"),
        ("x,fine\ny,poor\n", {"header": 0, "text": 2, "label": 1}, [("fine", "x"), ("poor", "y")], ""),
        ("a,b\nc,d\ne,f\n", {"header": 2, "text": "c"}, [("e",)], "1 title line"),
        ("why,question\nhow,question\n", {"text": 1}, [("why",), ("how",)], "no header"),
        ("text,label,score\na,1,0.5\n", {}, [("a", 1)], "'score'"),
        ("text,mood\na,x\nb,y\nc,x\n", {}, [("a",), ("b",), ("c",)], "'mood'"),
        ("text,label\na,1\nb,0\nc,?\n", {}, [("a", "1"), ("b", "0"), ("c", "?")], "Line 4"),
        ("Query,Passage,Relevance\nq,p,2\n", {}, [("q", "p", 2)], "text_pair='Passage'"),
        ('text,label\n"a\nb",1\n', {}, [("a\nb", 1)], "in 1 row"),
        ('text\tlabel\n"Oh" no\t1\n', {}, [('"Oh" no', 1)], "read as text"),
    ],
)
def test_every_guess_is_noted(content, options, expected, note):
    rows = read(content, **options)
    assert cells(rows) == expected and note in notes(rows)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "text,label\na,1\nwell, no,0\n", {}, "Line 3 .* 3 cells, not 2.*delimiter="),
        ("a.csv", 'text,label\n"a,b",1\n"c,0\n', {}, "Line 3 .*quoting='none'"),
        ("a.tsv", 'text\tlabel\n"a\t1\nb"\t0\n', {}, "Line 2 .*quoting='none'.*quoting='standard'"),
        ("a.csv", 'text,label\na,"1,2"\n', {}, "Line 2 .*'1,2'.*decimal="),
        ("a.csv", "text;score\na;1,234\n", {}, "Line 2 .*decimal="),
        ("a.csv", "text,score\na,0.5\nb,1\nc,about 2\n", {}, "Line 4 .*'about 2'"),
        ("a.csv", "review,comment\na,b\n", {}, "'review' .*'comment' .*text="),
        ("a.csv", "text,intent,category\na,b,c\n", {}, "'intent' .*'category' .*label="),
        ("a.csv", "text,label\na,1\n", {"label": 3}, "no column 3"),
        ("a.csv", "text\néé\n".encode() + b"\xff\n", {}, "Line 3 .*encoding="),
        ("a.csv", "text,x\na,2\n", {"label": ["x"]}, "Line 2 .*0 or 1"),
        ("a.csv", CLEAN, {"encoding": "klingon"}, "encoding="),
        ("a.csv", CLEAN, {"header": -1}, "header=-1"),
        ("a.csv", CLEAN, {"delimeter": ";"}, "Did you mean 'delimiter'"),
        ("a.xls", "", {}, "Save it as"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', {}, "Line 3 "),
        ("a.jsonl", '{"tokens": ["a"], "tags": [0]}\n{"tokens": ["a"], "tags": []}', {}, "Line 2 .*1 word but 0 tags"),
        ("a.conll", "a\tO\nb\n", {}, "Line 2 "),
        ("a.xlsx", workbook(A=[["text"], ["a"]], B=[["text"], ["b"]]), {}, r"\['A', 'B'\].*sheet="),
    ],
)
def test_a_refusal_names_the_line_and_the_argument(name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, name, **options)


def test_a_sheet_is_chosen_by_name_and_its_numbers_are_labels():
    book = workbook(A=[["text"], ["a"]], B=[["text", "label"], ["b", 1.0], [42, 0]])
    assert cells(read(book, "a.xlsx", sheet="b")) == [("b", 1), ("42", 0)]


def test_columns_of_zeros_and_ones_become_each_rows_classes():
    rows = read("text,rude,spam\na,1,1\nb,0,0\nc,0,1\n", label=["spam", "rude"])
    assert rows[:]["label"] == [[0, 1], [], [0]]
    assert load_data(rows)["train"].features["label"] == datasets.List(datasets.ClassLabel(names=["spam", "rude"]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", '# id = 1\n#\tO\n"\tO\n\t\nOslo\tB-LOC'),
        ("a.txt", '-DOCSTART- -X- O\n\n# SYM O\n" SYM O\n\n\nOslo NNP B-LOC\n'),
    ],
)
def test_conll_gives_lists_of_words_and_tags(name, content):
    assert cells(read(content, name)) == [(["#", '"'], ["O", "O"]), (["Oslo"], ["B-LOC"])]


def test_plain_text_has_one_example_a_line():
    rows = read('well, "yes\n\nNA\r\n', "a.txt")
    assert cells(rows) == [('well, "yes',), ("NA",)] and "1 row" in notes(rows)


def test_a_squad_file_keeps_its_contexts_offsets():
    entry = {"question": "Who?", "answers": [{"text": "Ada", "answer_start": "1"}]}
    rows = read(json.dumps({"data": [{"paragraphs": [{"context": " Ada", "qas": [entry]}]}]}), "a.json")
    assert cells(rows) == [("Who?", " Ada", {"text": ["Ada"], "answer_start": [1]})]


def test_parquet_keeps_the_names_of_classes():
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PER"]))
    rows = datasets.Dataset.from_dict({"tokens": [["Ada"]], "ner_tags": [[1]]}).cast_column("ner_tags", tags)
    assert read(rows.to_parquet, "a.parquet").features["label"] == tags


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\n" * 20_000, "is more than the limit"),
        ("a.txt.gz", gzip.compress(b"a\n" * 20_000), "unpacks to more"),
        ("a.xlsx", workbook(A=[["text"]] * 1000), "unpacks to more"),
        ("a.parquet", pd.DataFrame({"text": ["a" * 90] * 1000}).to_parquet, "unpacks to more"),
        ("a.csv", "text,label\n" + "a" * 101 + ",1\n", "Line 2 .*100 characters"),
        ("a.json", json.dumps(["a", "a" * 101]), "Record 2 .*100 characters"),
    ],
    ids=range(6),
)
def test_limits_are_enforced(monkeypatch, name, content, message):
    monkeypatch.setattr(limits, "MAX_BYTES", 30_000)
    monkeypatch.setattr(limits, "MAX_CELL", 100)
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("banking77/test.csv", 3080),
        ("wnut17/train.conll", 3394),
        ("glue/MRPC/dev.tsv", 408),
        ("glue/STS-B/dev.tsv", 1500),
        ("squad/train-subset.json", 4370),
    ],
)
def test_public_files_have_their_exact_row_counts(real_data, name, count):
    if not (real_data / name).exists():
        pytest.skip(f"needs {name} in RECIPES_DATA")
    rows = load_data(real_data / name)["train"]
    assert len(rows) == count and "label" in rows.features
