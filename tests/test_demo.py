"""The page of `recipes demo` gives, in a real browser, the answers that our own code gives."""

import json
import re
import signal
import subprocess
import sys
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlsplit
from urllib.request import urlopen

import numpy as np
import pytest
from browsing import Reader, static_host
from playwright.sync_api import expect
from scipy.special import softmax
from serving import ODD, SAMPLE, compress_for, save_model, served
from tiny import snapshot

import recipes
from recipes import InputError, demo
from recipes.cli import main
from recipes.demo import libraries
from recipes.runtime.session import count_operators

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("one_download"),
    pytest.mark.filterwarnings("ignore::recipes.errors.AccuracyWarning"),
]

MARKUP = '<img src=x onerror="document.title=1"></script>&amp;'
TEXTS = [*ODD, MARKUP, SAMPLE[3]]  # the second is too long for one input
TOLERANCE = {"compatible": 0.01, "standard": 2e-4}  # in int8, a code may round the other way
PHONE = {"width": 360, "height": 740}


def target(task, tokenizer):
    """Tags are in float, since among so many scores a flipped code shows. Answers test that graph in int8."""
    return "compatible" if tokenizer == "wordpiece" and task != "tags" else "standard"


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    @cache
    def make(task, tokenizer="wordpiece"):
        """With float activations, WebAssembly and Python agree to the last digit shown."""
        names = {"id2label": {0: MARKUP, 1: "b", 2: "c"}} if task == "classification" else {}
        source, out = (
            save_model(task, tokenizer, tmp_path_factory.mktemp("source"), **names),
            tmp_path_factory.mktemp("out"),
        )
        compress_for(task, source, out, max_length=32, target=target(task, tokenizer))
        return out

    return make


def ask(page, *texts):
    """The rows of the table, with numbers as numbers."""
    expect(page.get_by_role("button")).to_be_enabled()
    page.evaluate(
        """texts => {
            texts.forEach((text, i) => (document.querySelectorAll("textarea")[i].value = text));
            document.querySelector("#status").textContent = "";
        }""",
        texts,
    )
    page.get_by_role("button").click()
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"It took \d+\.\d ms"))
    rows = page.locator("tbody tr").evaluate_all("rows => rows.map(row => [...row.cells].map(x => x.textContent))")
    return [(*row[:-1], float(row[-1])) for row in rows]


def our_rows(task, names, first, second):
    if task in ("classification", "pairs"):
        odds = softmax(names["predict"]([(first, second) if task == "pairs" else first])[0])
        return sorted(zip(names["labels"], odds, strict=True), key=lambda row: -row[1])
    if task == "multi-label":
        found = names["classify"]([first], 0)[0]
        return [(one["label"], "yes" if one["score"] >= 0.5 else "no", one["score"]) for one in found]
    if task == "regression":
        return [tuple(names["score"]([first]))]
    if task == "answers":
        return [((found := names["answer"](first, second))["answer"], found["score"])]
    if task == "tags":
        return [(one["word"], one["entity_group"], one["score"]) for one in names["entities"](first)]
    lines = second.split("\n")
    if task == "reranking":
        scores = [names["predict"]([(first, line)])[0] for line in lines]
    else:
        query, *documents = (vector / np.linalg.norm(vector) for vector in names["encode"]([first, *lines]))
        scores = np.array(documents) @ query
    return sorted(zip(lines, scores, strict=True), key=lambda row: -row[1])


@pytest.mark.parametrize(
    ("task", "tokenizer"),
    [
        *((task, "wordpiece") for task in ("classification", "pairs", "reranking", "embedding", "answers", "tags")),
        *((task, "byte-level") for task in ("multi-label", "answers", "tags")),
        *((task, "sentencepiece") for task in ("regression", "answers", "tags")),
    ],
)
def test_the_page_gives_our_answers(browser, compressed, task, tokenizer):
    out = compressed(task, tokenizer)
    names, before = served(out), snapshot(out)
    with demo.serve(out, 0) as address:
        reader = Reader(browser, address.rstrip("/"), PHONE)
        reader.page.add_init_script("Object.defineProperty(navigator, 'hardwareConcurrency', { value: 4 })")
        page = reader.open("")
        for first, second in zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True):
            texts = [first, second] if task in ("pairs", "reranking", "embedding", "answers") else [first]
            found, ours = ask(page, *texts), our_rows(task, names, first, second)
            assert page.locator("textarea:visible").count() == len(texts)
            assert [row[:-1] for row in found] == [row[:-1] for row in ours]
            tolerance = TOLERANCE[target(task, tokenizer)]
            assert [row[-1] for row in found] == pytest.approx([row[-1] for row in ours], abs=tolerance)
            assert not page.locator("main img, main script").count() and page.title() != "1"
        expect(page.get_by_role("status")).to_contain_text("on 2 threads")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        reader.context.close()
    assert not reader.faults and snapshot(out) == before


def test_the_exported_page_works_on_a_static_host_and_answers_as_one_types(browser, compressed, tmp_path):
    site = tmp_path / "my site"
    assert main(["demo", str(compressed("classification")), "--export", str(site)]) == 0
    assert not [path for path in site.rglob("*") if path.is_symlink() or path.name == "report.json"]
    with static_host(site) as address:
        reader = Reader(browser, address.replace(" ", "%20"), PHONE)
        expect((page := reader.open("")).get_by_role("button")).to_be_enabled()
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_have_text("Type some text.")
        page.get_by_label("Text", exact=True).fill(ODD[1])
        expect(page.get_by_role("status")).to_contain_text("on 1 thread. The text was cut at 32 tokens.")
        assert MARKUP in page.locator("td").all_text_contents() and not reader.faults
        (site / "model.onnx").unlink()
        page.reload()
        expect(page.get_by_role("status")).to_contain_text("answered 404 for model.onnx")
    with pytest.raises(InputError, match="not empty"):
        demo.export_page(compressed("classification"), site)


def test_a_packed_graph_is_unpacked_in_the_browser(browser, tmp_path):
    source, out = save_model("classification", "wordpiece", tmp_path, intermediate_size=4096), tmp_path / "out"
    compress_for("classification", source, out, goal="size", max_mb=0.13)
    assert count_operators(out / "model.onnx")["ScatterElements"]
    with demo.serve(out, 0) as address:
        found = ask(Reader(browser, address.rstrip("/"), PHONE).open(""), SAMPLE[3])
    ours = our_rows("classification", served(out), SAMPLE[3], None)
    assert dict(found) == pytest.approx(dict(ours), abs=TOLERANCE["compatible"])


def test_a_model_h5_with_a_report_of_the_first_release_is_served(browser, trained, tokenizer, model, tmp_path, request):
    recipes.save(model, tmp_path / "model.h5")
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    saved = json.loads((request.path.parent / "fixtures/report-format-1.json").read_bytes())
    (tmp_path / "report.json").write_text(json.dumps(saved | {"task": "classification"}))
    rows = recipes.load_data("sample")["train"]
    with demo.serve(tmp_path, 0) as address:
        page = Reader(browser, address.rstrip("/"), PHONE).open("")
        assert [ask(page, text)[0][0] for text in rows[:4]["text"]] == [
            model.config.id2label[i] for i in rows[:4]["label"]
        ]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_command_serves_only_the_page_and_only_to_this_machine(compressed):
    command = [sys.executable, "-m", "recipes", "demo", compressed("classification"), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            address = urlsplit(run.stdout.readline().split()[1])
            assert address.hostname == "127.0.0.1" and b"<form>" in urlopen(address.geturl()).read()
            for path, host, status in ("/report.json", "localhost", 404), ("/model.onnx", "other.example", 403):
                connection = HTTPConnection(address.hostname, address.port)
                connection.request("GET", path, headers={"Host": host})
                assert connection.getresponse().status == status
            with (
                pytest.raises(InputError, match="Can't use port"),
                demo.serve(compressed("classification"), address.port),
            ):
                pass
        finally:
            run.send_signal(signal.SIGTERM)
    assert run.returncode == 0


def test_a_folder_with_no_model_is_refused(tmp_path, capsys):
    assert main(["demo", str(tmp_path), "--port", "0"]) == 2
    assert "Pass a folder that compress wrote" in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [(b"other", "its hash differs"), (None, "Can't download")])
def test_a_library_that_is_wrong_or_missing_is_refused(tmp_path, monkeypatch, content, message):
    (archive := tmp_path / "npm/onnxruntime-web/-").mkdir(parents=True)
    if content:
        (archive / f"onnxruntime-web-{libraries.PACKAGES[0].version}.tgz").write_bytes(content)
    monkeypatch.setenv("RECIPES_CACHE", str(tmp_path / "cache"))
    with static_host(tmp_path / "npm") as address, pytest.raises(InputError, match=message):
        monkeypatch.setenv("NPM_CONFIG_REGISTRY", address)
        libraries.library_files()
    assert not list((tmp_path / "cache").rglob("*.js"))
