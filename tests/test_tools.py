"""The lines in out/README.md run in the real tools, on the unchanged folder, and give what our own code gives."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from families import V3
from scipy.special import expit, softmax
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules
from serving import PAIRS, SAMPLE, compress_for, save_model, served
from test_embedding import save_embedder
from tiny import WIDTH, snapshot

from recipes import Report
from recipes.cascade.graph import write_cascade, write_ngrams
from recipes.cascade.ngrams import NGrams
from recipes.cascade.routing import Calibration, Rule
from recipes.goals import int8, pipeline
from recipes.goals.job import Outcome
from recipes.models.shapes import Shape, blank
from recipes.runtime import Exporter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::recipes.errors.AccuracyWarning")]

HERE = Path(__file__).with_name("tools")
PYTHON = HERE.parents[1] / ".venv-tools/bin/python"
TEXT, QUESTION, CONTEXT = "Omar keeps bees in Lisbon.", "Who keeps bees?", "Omar keeps bees."
LONG, LENGTH = " ".join(SAMPLE[:9]), 40
ST, OPTIMUM, FASTEMBED, JS, OPENVINO = "sentence-transformers", "optimum", "fastembed", "transformers.js", "OpenVINO"
PROMPTS = {"query": "the question : ", "document": "the story : "}


def plain(task, tokenizer="wordpiece", **changes):
    return lambda folder: save_model(task, tokenizer, folder, **changes)


def prompted_reranker(folder):
    model = CrossEncoder(
        str(save_model("reranking", "wordpiece", folder)), prompts=PROMPTS, default_prompt_name="query"
    )
    model.save_pretrained(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def embedder(*how, steps=lambda: [modules.Normalize()], **settings):
    return lambda folder: save_embedder(folder, *how, steps=steps(), **settings)


def dense():
    return [modules.Dense(WIDTH, 24), modules.Normalize()]


def cascaded(job):
    """A cascade whose n-grams keep a short text, and pass a long one on to the original."""
    outcome, folder = int8.run(job), job.workspace.folder
    weights = np.tile(np.float32([0.1, *[0] * (job.model.config.num_labels - 1)]), (7, 1))
    first = write_ngrams(NGrams(weights, np.ones(7, np.float32), 0 * weights[0]), folder / "ngrams.onnx")
    files = {"n-grams": first, "original": job.draft / "model.onnx"}
    write_cascade(files, Rule("classification"), [Calibration(), Calibration(1, 1)], [0.8], files["original"])
    return outcome


def narrowed(job):
    """In place of the search, which may keep the hidden size: a student with a dense layer that the original lacks."""
    if job.original.task.name == "classification":
        return cascaded(job)
    student = blank(job.model, Shape(16, (1, 0), (8, 8)))
    for parameter in student.parameters():
        parameter.detach().normal_(0, 0.3, generator=torch.Generator().manual_seed(parameter.numel()))
    plan = int8.calibrated_plan(job, student, job.tuning)
    Exporter(student, job.original.tokenizer).write(job.draft / "model.onnx", plan)
    student.config.to_json_file(job.draft / "config.json")
    return Outcome(student=student)


STANDARD, ALL = {"target": "standard"}, [ST, OPTIMUM, FASTEMBED, JS]
MODERN = {"family": "modernbert", "num_hidden_layers": 2, "local_attention": 8, "max_position_embeddings": 8192}
DEBERTA, TRIM = {"family": "deberta-v2", "type_vocab_size": 2, **V3}, {"data": SAMPLE[:8], "trim_vocabulary": True}
PACKED, MANY = {"goal": "size", "max_mb": 0.13}, {"intermediate_size": 4096}  # about two bits for each weight
CASES = {  # the task, how to save the model, the arguments of compress, and the tools that the card must have
    "distilbert": ("classification", plain("classification", family="distilbert"), {}, [OPTIMUM, JS]),
    "pairs": ("pairs", plain("pairs"), {}, [ST, OPTIMUM, JS]),
    "multi-label": ("multi-label", plain("multi-label", "byte-level"), {}, [OPTIMUM, JS]),
    "regression": ("regression", plain("regression", "sentencepiece"), {"data": PAIRS}, [ST, OPTIMUM, JS]),
    "reranker": ("reranking", plain("reranking"), {}, ALL),
    "prompted reranker": ("reranking", prompted_reranker, {}, ALL),
    "answers": ("answers", plain("answers"), {}, [OPTIMUM, JS]),
    "tags": ("tags", plain("tags"), {}, [OPTIMUM, JS]),
    "mean": ("embedding", embedder("bert", "mean", prompts=PROMPTS), {}, ALL),
    "first token": ("embedding", embedder("distilbert", "cls", similarity_fn_name="dot"), {}, ALL),
    "dense": ("embedding", embedder("bert", "cls", steps=dense, truncate_dim=20), {}, ALL),
    "traced": ("embedding", embedder("albert", ("max", "cls"), steps=list), {}, ALL),
    "mpnet": ("embedding", embedder("mpnet", "mean"), {}, ALL),
    "modernbert": ("classification", plain("classification", "byte-level", **MODERN), {}, [OPTIMUM, JS]),
    "trimmed": (
        "classification",
        plain("classification", "sentencepiece"),
        TRIM,
        [OPTIMUM, JS],
    ),
    "student": ("embedding", embedder("bert", "mean"), {"goal": "speed"}, ALL),
    "cascade": ("pairs", plain("pairs"), {"goal": "speed"}, [ST, OPTIMUM, JS]),
    "packed": ("embedding", plain("embedding", **MANY), PACKED, ALL),
    "standard packed": ("pairs", plain("pairs", **MANY), PACKED | STANDARD, [ST, OPTIMUM, OPENVINO, JS]),
    "vector only": ("embedding", embedder("bert", "cls"), {"target": "onnxruntime"}, [FASTEMBED, JS]),
    "standard": ("pairs", plain("pairs", num_hidden_layers=2), STANDARD, [ST, OPTIMUM, OPENVINO, JS]),
    "standard answers": ("answers", plain("answers"), STANDARD, [OPTIMUM, OPENVINO, JS]),
    "standard mean": ("embedding", embedder("bert", "mean"), STANDARD, [ST, OPTIMUM, FASTEMBED, OPENVINO, JS]),
    "standard modernbert": ("tags", plain("tags", **MODERN), STANDARD, [OPTIMUM, OPENVINO, JS]),
    "standard deberta": ("pairs", plain("pairs", **DEBERTA), STANDARD, [ST, OPTIMUM, OPENVINO, JS]),
    "standard traced": ("classification", plain("classification", family="albert"), STANDARD, [OPTIMUM, OPENVINO, JS]),
}
USES = [(name, tool) for name, (*_, tools) in CASES.items() for tool in tools]
SPANS = [(name, tool) for name, tool in USES if CASES[name][0] in ("answers", "tags") and tool != OPENVINO]


def sections(out):
    card = (out / "README.md").read_text(encoding="utf-8")
    return dict(re.findall(r"^## With (\S+)\n.*?```\w+\n(.*?)```", card, re.DOTALL | re.MULTILINE))


def lengthened(code):
    return code.replace(f'"{TEXT}"', json.dumps(LONG)).replace(f'"{CONTEXT}"', json.dumps(LONG))


def run(command, cases, folder):
    (folder / "cases.json").write_text(json.dumps([(str(out), code) for out, code in cases.values()]))
    quiet = {"CI": "true", "HF_HUB_OFFLINE": "1", "FASTEMBED_CACHE_PATH": str(folder)}  # CI stops OpenVINO's telemetry
    files = [folder / "cases.json", folder / "results.json"]
    done = subprocess.run([*command, *files], env=os.environ | quiet, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return dict(zip(cases, json.loads(files[1].read_bytes()), strict=True))


@pytest.fixture(scope="module")
def outs(tmp_path_factory):
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("recipes.measure.comparison.TIMED_ROWS", 4)
        patch.setitem(pipeline.GOAL_TABLE, "speed", replace(pipeline.GOAL_TABLE["speed"], run=narrowed))
        for name, (task, save, options, _) in CASES.items():
            found[name] = tmp_path_factory.mktemp("out")
            compress_for(task, save(tmp_path_factory.mktemp("source")), found[name], max_length=LENGTH, **options)
    return found


@pytest.fixture(scope="module")
def results(outs, tmp_path_factory):
    """For a tool, what each card's code printed, with its own example and with a text that must be cut."""
    found, before = {}, {name: snapshot(out) for name, out in outs.items()}

    def of(tool):
        if (js := tool == JS) and not (shutil.which("node") and (HERE / "node_modules").is_dir()):
            pytest.skip("needs Node.js, and transformers.js from `make test`")
        if not js and not PYTHON.exists():
            pytest.skip("needs the tools' environment: run `make setup-tools`")
        if js not in found:
            cases = {
                (*use, False): (outs[use[0]], sections(outs[use[0]])[use[1]]) for use in USES if (use[1] == JS) == js
            }
            cases |= {(*key[:2], True): (out, lengthened(code)) for key, (out, code) in cases.items()}
            command = ["node", HERE / "run.mjs"] if js else [PYTHON, HERE / "run.py"]
            found[js] = run(command, cases, tmp_path_factory.mktemp("run"))
            assert before == {name: snapshot(out) for name, out in outs.items()}
        return found[js]

    return of


def our_outputs(names, tool, *texts):
    """The graph's outputs for a text or a pair. transformers.js cuts the ids short, and the closing token with them."""
    tokenizer = names["tokenizer"]
    tokenizer.no_truncation() if tool == JS else tokenizer.enable_truncation(LENGTH)
    found = tokenizer.encode(*texts)
    columns = {"input_ids": found.ids, "token_type_ids": found.type_ids, "attention_mask": found.attention_mask}
    return names["run"]({name: [ids[:LENGTH]] for name, ids in columns.items()})


def expected(name, tool, out, text, context):
    """What the tool should print, from the card's own code for onnxruntime."""
    task, names = CASES[name][0], served(out)
    first, *others = our_outputs(names, tool, *((QUESTION, context) if Report.load(out).pairs else [text]))
    if task == "embedding" and tool == ST:
        prompts = PROMPTS.values() if name == "mean" else ("", "")
        query, document = map(names["encode"], (QUESTION, context), prompts)
        return query @ document / (1 if name == "first token" else np.linalg.norm(query) * np.linalg.norm(document))
    if task == "embedding":
        return others[0] if tool == OPTIMUM else first
    if task == "reranking" and tool == ST:
        return names["predict"]([(QUESTION, context)])
    if task in ("classification", "pairs") and (tool == OPTIMUM or (tool, task) == (JS, "classification")):
        return softmax(first).max()
    return expit(first) if task == "multi-label" else first


def numbers(printed):
    """An array; or from a pipeline's labels and scores, the scores in the order of the classes."""
    flat = np.array(printed, object).ravel()
    if isinstance(flat[0], dict):
        flat = [one["score"] for one in sorted(flat, key=lambda one: one["label"])]
    return np.array(flat, float)


def printed_by(results, *key):
    found = results(key[1])[key]
    assert "error" not in found, found["error"]
    assert not [line for line in found["logged"] if not line.startswith("Default prompt name is set")]
    return found["printed"][0]


@pytest.mark.parametrize("name", CASES)
def test_the_card_has_every_tool_that_has_the_task(outs, name):
    assert list(sections(outs[name])) == CASES[name][-1]


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize(("name", "tool"), [use for use in USES if use not in SPANS])
def test_a_tool_gives_our_outputs(outs, results, name, tool, long):
    ours = expected(name, tool, outs[name], *((LONG, LONG) if long else (TEXT, CONTEXT)))
    np.testing.assert_allclose(numbers(printed_by(results, name, tool, long)), np.ravel(ours), atol=1e-4)


@pytest.mark.parametrize(("name", "tool"), SPANS)
def test_a_pipeline_finds_our_answer_or_entities(outs, results, name, tool):
    found, names = printed_by(results, name, tool, False), served(outs[name])
    if CASES[name][0] == "answers":  # transformers.js decodes the tokens, where we quote the text
        ours = names["answer"](QUESTION, CONTEXT)
        span = (found["start"], found["end"]) if tool == OPTIMUM else None
        assert span in (None, (ours["start"], ours["end"]))
        tokens = names["tokenizer"].encode(ours["answer"], add_special_tokens=False).ids
        assert tool == OPTIMUM or found["answer"] == names["tokenizer"].decode(tokens)
    elif tool == OPTIMUM:
        spans = [
            [(one["entity_group"], one["start"], one["end"]) for one in each]
            for each in (found, names["entities"](TEXT))
        ]
        assert spans[0] == spans[1] != []
    else:  # its pipeline tags each token that it knows
        encoding, odds = names["tokenizer"].encode(TEXT), softmax(our_outputs(names, tool, TEXT)[0][0], axis=1)
        ours = {i: row.max() for i, row in enumerate(odds) if row.argmax() and not encoding.tokens[i].startswith("[")}
        assert ours and {one["index"]: one["score"] for one in found} == pytest.approx(ours, abs=1e-4)
