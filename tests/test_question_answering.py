import copy
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from serving import served
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import f1_score
from tiny import make_model, make_tokenizer, vocabulary
from tokenizers import pre_tokenizers

import recipes
from recipes import InputError, load_data
from recipes.data import builtin, data_name, sample_rows
from recipes.measure import Predictor, score
from recipes.measure.quality import paired_interval
from recipes.models import load_checkpoint
from recipes.quantize import dynamic_int8
from recipes.tasks import QuestionAnswering, find_task
from recipes.tasks.question_answering import best_span
from recipes.tasks.windows import overlapping

TASK = QuestionAnswering(("f1", "exact_match"), ())
OPENS, CLOSES, FILLER = "good", "bad", "the"  # one token each


class Marker:
    """A back end that starts answers at one token and ends them at another, wherever they are."""

    inputs, threads, batch_sensitive = ("input_ids", "attention_mask"), 1, False

    def __init__(self, opens=None, closes=None):
        self.opens, self.closes, self.masks = opens or vocabulary()[OPENS], closes or vocabulary()[CLOSES], []

    def __call__(self, feed):
        ids, padding = feed["input_ids"], 1 - feed["attention_mask"]
        self.masks.append(feed["attention_mask"])
        return {"end_logits": (ids == self.closes) + 9.0 * padding, "start_logits": (ids == self.opens) + 9.0 * padding}


def questions(*contexts, question="is it?"):
    return load_data([{"question": question, "context": context} for context in contexts])["train"]


def marked(tokens, first, last):
    """A context of this many tokens, and the characters from its token ``first`` to its token ``last``."""
    words = [FILLER] * tokens
    words[first], words[last] = OPENS.upper(), CLOSES.title()
    context = " \n" + "  ".join(words)
    return context, context.index(OPENS.upper()), context.index(CLOSES.title()) + len(CLOSES)


def answers(*texts):
    return np.array(
        [(text, 0, 0, 0) for text in texts], [("text", "U400"), ("start", "i8"), ("end", "i8"), ("score", "f4")]
    )


@pytest.fixture(scope="module")
def reader(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("reader")
    make_model("bert", "QuestionAnswering").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def rows(sample):
    """Contexts of 1 to 12 sentences, whose answer is their first five words."""
    texts = sample["validation"][:]["text"]
    contexts = [" ".join(texts[i : 2 * i + 1]) for i in (5, 0, 11, 3, 8, 1, 9, 2)]
    labels = [{"text": [" ".join(context.split()[:5])], "answer_start": [0]} for context in contexts]
    return datasets.Dataset.from_dict({"text": texts[-8:], "text_pair": contexts, "label": labels})


@pytest.fixture
def marker(tokenizer):
    return Predictor(Marker(), tokenizer, TASK, 384)


# The metric


@pytest.mark.parametrize(
    ("found", "right", "f1", "exact"),
    [
        ("The  Eiffel Tower!", ["eiffel tower"], 1, 1),
        ("tower of London", ["Eiffel Tower"], 2 * 1 / (3 + 2), 0),
        ("in 1889", ["Paris", "1889", "March in 1889"], 2 * 2 / (2 + 3), 0),
        ("no no no", ["no no yes"], 2 * 2 / (3 + 3), 0),
        ("well-known", ["well known"], 0, 0),
        ("theatre", ["atre"], 0, 0),
        ("", ["Paris"], 0, 0),
        ("the", ["."], 0, 1),  # v1.1 gives no F1 for two empty answers; SQuAD 2 gives 1
    ],
)
def test_the_metric_matches_hand_arithmetic(found, right, f1, exact):
    assert TASK.score(answers(found), np.array([right])) == {"f1": pytest.approx(f1), "exact_match": exact}


spellings = ["a", "An", "THE,", "the", "cat", "Cat's", "(cats)", "an-t", "ant", "é", "É!", "1,000", "1000", "--"]
phrases = st.lists(st.tuples(st.sampled_from(spellings), st.sampled_from([" ", "\t ", "\xa0"])).map("".join)).map(
    "".join
)


@given(phrases, st.lists(phrases, min_size=1, max_size=3))
def test_the_metric_matches_one_made_from_scikit_learn(found, right):
    words = CountVectorizer(token_pattern=r"\S+", stop_words=["a", "an", "the"]).build_analyzer()
    ours, *others = (words("".join(c for c in text if c.isalnum() or c.isspace())) for text in (found, *right))
    numbered = [{(word, each[:i].count(word)) for i, word in enumerate(each)} for each in (ours, *others)]
    columns = [*set().union(*numbered), None]
    predicted, *references = ([int(column in each) for column in columns] for each in numbered)
    f1 = max(f1_score(reference, predicted, zero_division=0) for reference in references)
    assert TASK.score(answers(found), np.array([right])) == {"f1": pytest.approx(f1), "exact_match": ours in others}


def test_rows_may_have_different_numbers_of_answers_in_either_layout():
    texts = [["x"], ["y", "z", "w"]]
    on_the_hub = [{"text": each, "answer_start": [0] * len(each)} for each in texts]
    in_the_files = [[{"text": text, "answer_start": 0} for text in each] for each in texts]
    for layout in (on_the_hub, in_the_files):
        rows = load_data([{"question": "q", "context": "c", "answers": label} for label in layout])["train"]
        assert TASK.score(answers("the", "w"), TASK.labels(rows)) == {"f1": 0.5, "exact_match": 0.5}


def test_agreement_and_distance_compare_answers_without_labels():
    original, changed = answers("red fox", "dog", "the"), answers("The red fox", "dog days out", "the")
    assert TASK.agreement(changed, original) == pytest.approx(2 / 3)
    assert TASK.distance(changed, original) == pytest.approx(0.5 / 3)
    assert TASK.distance(original, original) == 0


def test_the_interval_matches_the_normal_approximation():
    changed = answers(*["x y z"] * 400, *["x"] * 1600)  # a fifth of the rows lose half their F1
    margin = 1.96 * 0.5 * np.sqrt(0.2 * 0.8 / 2000)
    interval = paired_interval(TASK, changed, answers(*["x"] * 2000), np.full((2000, 1), "x"))
    assert interval == pytest.approx((-0.1 - margin, -0.1 + margin), abs=0.0015)


# Windows and spans


@given(st.integers(0, 300), st.integers(1, 80), st.integers(1, 50))
def test_every_span_as_short_as_the_overlap_lies_in_a_window(tokens, room, stride):
    windows, shared = list(overlapping(range(tokens), room, stride)), min(stride, room // 2)
    assert all(len(window) == room for window in windows[:-1]) and len(windows[-1]) <= room
    assert sum(tokens - 1 in window for window in windows) == min(1, tokens)
    for first in range(tokens):
        assert any(first in window and min(first + shared, tokens - 1) in window for window in windows)


@given(st.integers(1, 40), st.integers(1, 8), st.integers(0, 100))
def test_the_best_span_is_that_of_an_exhaustive_search(tokens, longest, seed):
    logits = np.random.default_rng(seed).normal(size=(tokens, 2))
    spans = [(i, j, logits[i, 0] + logits[j, 1]) for i in range(tokens) for j in range(i, tokens) if j - i < longest]
    assert best_span(logits, longest) == max(spans, key=lambda span: span[2])


def test_windows_are_those_of_the_tokenizer_itself(rows):
    tokenizer, columns = make_tokenizer(), rows[:]
    ours = replace(TASK, stride=16).encode(columns, tokenizer, 96, padding="longest")
    options = {"truncation": "only_second", "max_length": 96, "stride": 16, "return_overflowing_tokens": True}
    theirs = tokenizer(columns["text"], columns["text_pair"], padding="longest", **options)
    assert ours["row"] == theirs.pop("overflow_to_sample_mapping") and len(ours["row"]) > len(rows)
    assert {name: ours[name] for name in theirs} == dict(theirs)


# The question takes 3 tokens, so windows hold 378 tokens of context and start at 0, 250, 500, 750, 1000 and 1250.
@pytest.mark.parametrize(("first", "last"), [(0, 1), (245, 255), (370, 385), (377, 406), (1370, 1390), (1495, 1499)])
def test_an_answer_anywhere_in_1500_tokens_has_the_right_text_and_offsets(marker, first, last):
    context, start, end = marked(1500, first, last)
    outputs = marker.predict(questions(f"{OPENS} {CLOSES}", context))
    assert TASK.decode(outputs).tolist() == [f"{OPENS} {CLOSES}", context[start:end]]
    assert TASK.offsets(outputs).tolist() == [[0, 8], [start, end]]


@pytest.mark.parametrize(("first", "last"), [(20, 10), (10, 40)])
def test_a_span_that_runs_backwards_or_over_30_tokens_is_not_chosen(marker, first, last):
    assert marker.predict(questions(marked(50, first, last)[0]))["score"].tolist() == [1]


def test_the_answer_is_never_in_the_question_or_the_padding(marker):
    rows = questions(f"{FILLER} {OPENS}", f"{CLOSES} " + f"{FILLER} " * 9, question=f"{OPENS} {CLOSES}")
    assert TASK.decode(marker.predict(rows)).tolist() == [OPENS, CLOSES]


@pytest.mark.parametrize(("max_length", "kept"), [(384, 64), (43, 20)])
def test_a_long_question_is_cut_and_the_report_counts_it(marker, tokenizer, max_length, kept):
    context, start, end = marked(600, 590, 595)
    rows = questions(context, "short", question="it " * 700)
    assert TASK.offsets(replace(marker, max_length=max_length).predict(rows))[0].tolist() == [start, end]
    windows = TASK.encode(rows[:], tokenizer, max_length)["input_ids"]
    assert max(map(len, windows)) == max_length and {ids.count(vocabulary()["it"]) for ids in windows} == {kept}
    split, cut = TASK.length_notes(rows, tokenizer, max_length)
    assert split.startswith("1 of 2 contexts") and cut.startswith("2 of 2 questions")


def test_an_empty_question_or_context_is_no_error(marker):
    outputs = marker.predict(questions("", " \n", f"😀 é {OPENS} 中 {CLOSES}", question=""))
    assert TASK.decode(outputs).tolist() == ["", "", f"{OPENS} 中 {CLOSES}"]
    assert TASK.offsets(outputs).tolist() == [[0, 0], [0, 0], [4, 14]]


def test_spaces_that_are_tokens_stay_out_of_the_question_and_the_answer():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = transformers.RobertaTokenizer({token: i for i, token in enumerate(tokens)}, [], trim_offsets=False)
    backend = Marker(tokens.index("Ġ"), tokens.index("z"))
    outputs = Predictor(backend, tokenizer, TASK, 64).predict(questions("é" * 99 + " xyz.", question=" " * 40 + "q"))
    assert outputs[["text", "start", "end"]].tolist() == [("xyz", 100, 103)]
    assert TASK.encode(questions("c", question="  q ")[:], tokenizer, 64)["context_start"] == [4]  # <s> q </s> </s>


def test_windows_are_batched_by_length_in_bounded_batches(marker):
    marker.predict(questions(*[f"{FILLER} " * tokens for tokens in (400, 10) * 14], f"{FILLER} " * 10_000))
    masks = marker.backend.masks
    assert max(mask.size for mask in masks) <= 14 * 384
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.size for mask in masks)


def test_a_model_that_gives_nan_is_as_far_as_can_be(reader, rows):
    original = Predictor.of(load_checkpoint(reader), rows)
    broken = copy.deepcopy(original.backend.model)
    broken.qa_outputs.bias.data.fill_(torch.nan)
    assert TASK.distance(original.using(broken).predict(rows), original.predict(rows)) == 1


# Models


def test_answers_are_those_of_the_model_called_directly(reader, rows):
    checkpoint = load_checkpoint(reader)
    predictor = Predictor.of(checkpoint, rows)
    assert predictor.max_length == 384 and predictor.task == TASK
    for row, found in zip(rows, TASK.decode(predictor.predict(rows)), strict=True):
        encoded = checkpoint.tokenizer(row["text"], row["text_pair"], return_tensors="pt")
        with torch.no_grad():
            start, end = (logits[0].tolist() for logits in checkpoint.model(**encoded).to_tuple())
        inside = [i for i, part in enumerate(encoded.sequence_ids()) if part == 1]
        _, i, j = max((start[i] + end[j], i, j) for i in inside for j in inside if 0 <= j - i < 30)
        assert found == row["text_pair"][encoded.token_to_chars(i).start : encoded.token_to_chars(j).end]


@pytest.mark.parametrize("changes", [{}, {"pad_to_max": True}, {"tokenizer": make_tokenizer(padding_side="left")}])
def test_outputs_saved_in_pieces_join_into_those_of_one_run(reader, rows, tmp_path, changes):
    predictor = Predictor.of(load_checkpoint(reader), rows, max_length=64)
    for i in range(len(rows)):
        np.save(tmp_path / f"{i}.npy", predictor.predict(rows.select([i])), allow_pickle=False)
    joined = np.concatenate([np.load(tmp_path / f"{i}.npy") for i in range(len(rows))])
    whole = replace(predictor, **changes).predict(rows)
    assert joined[["text", "start", "end"]].tolist() == whole[["text", "start", "end"]].tolist()
    np.testing.assert_allclose(joined["score"], whole["score"], atol=1e-4)


def test_an_onnx_file_scores_like_its_model(reader, rows, tokenizer, tmp_path):
    model = make_model("bert", "QuestionAnswering")  # never saved, so its config doesn't name its head
    file = recipes.export_onnx(model, tmp_path / "model.onnx", tokenizer=tokenizer, task="question-answering")
    report = recipes.evaluate(file, rows, baseline=reader, tokenizer=tokenizer, max_length=96, batch_size=3)
    assert (report.metric, report.verdict, report["model"].agreement) == ("f1", "unclear", 1)  # too few rows
    assert report["model"].metrics == report["baseline"].metrics and report["model"].metrics["f1"] > 0
    assert "overlapping windows" in report.notes[0] and "reads windows of 96 tokens" in report.notes[-1]


def test_int8_is_scored_against_the_original_when_there_are_no_labels(reader, rows, tokenizer):
    rows = rows.remove_columns("label")
    original = Predictor.of(load_checkpoint(reader), rows)
    int8 = Predictor.of(load_checkpoint(dynamic_int8(original.backend.model), tokenizer), rows)
    first, second = score({"original": original, "int8": int8}, rows)
    assert first.metrics["exact_match"] == 1 and second.metrics["exact_match"] == second.agreement >= 0.5


def test_compress_writes_a_readme_whose_answers_are_the_measured_ones(reader, rows, tmp_path):
    report = recipes.compress(reader, rows, out=tmp_path, max_length=48, max_drop=0.5, batch_invariant=True)
    assert (report.task, report.writer) == ("question-answering", "direct")
    predictor = Predictor.of(load_checkpoint(reader), rows, max_length=48).using(tmp_path / "model.onnx")
    answer, long = served(tmp_path)["answer"], questions(" ".join(rows[:]["text_pair"]), "", question="is it so? " * 9)
    for some in (rows, long):
        found = [answer(row["text"], row["text_pair"]) for row in some]
        expected = predictor.predict(some)[["text", "start", "end"]].tolist()
        assert [(one["answer"], one["start"], one["end"]) for one in found] == expected


def test_the_usual_length_gives_way_to_the_model_and_to_the_caller(tokenizer):
    assert TASK.token_limit(transformers.BertConfig(max_position_embeddings=128), tokenizer) == 128
    assert TASK.token_limit(transformers.BertConfig(), tokenizer, 512) == 512


def test_a_model_and_data_of_different_tasks_are_refused(reader, rows, sample, tokenizer, tmp_path):
    classifier, pairs = make_model("bert"), rows.remove_columns("label")
    config = load_checkpoint(reader).model.config
    refusals = {
        "no contexts": lambda: recipes.evaluate(reader, sample),
        "labels are not answers": lambda: recipes.evaluate(reader, pairs.add_column("label", [1] * len(pairs))),
        "no question-answering head": lambda: recipes.evaluate(classifier, rows, tokenizer=tokenizer),
        "One model is a classifier": lambda: recipes.evaluate(reader, pairs, baseline=classifier, tokenizer=tokenizer),
        "no classes to name": lambda: recipes.evaluate(reader, rows, label_names=["a", "b"]),
        "Unknown metric 'accuracy'": lambda: find_task(config, rows, metrics=["accuracy"]),
        "doesn't fit a model": lambda: recipes.export_onnx(classifier, tmp_path / "out", task="question-answering"),
        "fine_tune trains only classifiers": lambda: recipes.fine_tune(reader, rows),
        "has no classifier": lambda: recipes.fine_tune(load_checkpoint(reader), sample),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()
    assert not (tmp_path / "out").exists()


def test_a_classifier_trained_from_a_reader_is_a_classifier(reader, sample):
    tuned = recipes.fine_tune(reader, sample, epochs=1, train_rows=8)
    assert Predictor.of(load_checkpoint(tuned), sample["validation"]).task.metrics[0] == "accuracy"


@pytest.mark.parametrize("nothing", [{"text": [], "answer_start": []}, {"text": [""], "answer_start": [-1]}])
def test_an_unanswerable_question_is_refused(reader, nothing):
    rows = [{"question": "q", "context": "c", "answers": label} for label in ({"text": ["c"]}, nothing)]
    with pytest.raises(InputError, match=r"Row 1 has no answer.*SQuAD 2"):
        recipes.evaluate(reader, rows)


@pytest.mark.slow
def test_distilbert_answers_squad_questions(real_data):
    if not (real_data / "squad").is_dir():
        pytest.skip("needs SQuAD: set RECIPES_DATA to a folder that has squad/")
    data = load_data("squad")
    assert len(data["validation"]) == 10_570
    rows = sample_rows(data["validation"], 36)
    predictor = Predictor.of(load_checkpoint("distilbert/distilbert-base-cased-distilled-squad"), rows)
    scores = predictor.task.score(predictor.predict(rows), predictor.task.labels(rows))
    assert scores["f1"] > 0.8 and scores["exact_match"] > 0.7  # 0.87 and 0.79 are published for all the rows


# Data


def squad_file(*rows):
    def paragraph(question, context, found):
        listed = [{"text": text, "answer_start": start} for text, start in found]
        return {"context": context, "qas": [{"id": "0", "question": question, "answers": listed}]}

    return {"version": "1.1", "data": [{"title": "t", "paragraphs": [paragraph(*row) for row in rows]}]}


def write_squad(root, dev, train="train-v1.1.json"):
    (folder := Path(root, "squad")).mkdir(exist_ok=True)
    (folder / train).write_text(json.dumps(squad_file((train, "c", [("c", 0)]))))
    (folder / "dev-v1.1.json").write_bytes(dev.encode())
    return folder


texts = st.text(st.characters(exclude_categories=["Cs"]))
entries = st.tuples(texts, texts, st.lists(st.tuples(texts, st.integers(0, 9999)), max_size=3))


@given(st.lists(entries, min_size=1, max_size=4), st.booleans(), st.booleans())
def test_any_text_is_read_back_unchanged(rows, escaped, bom):
    with tempfile.TemporaryDirectory() as root:
        folder = write_squad(root, "\ufeff" * bom + json.dumps(squad_file(*rows), ensure_ascii=escaped))
        read = builtin.read_squad(folder)["validation"]
    labels = [list(zip(label["text"], label["answer_start"], strict=True)) for label in read[:]["label"]]
    assert list(zip(read[:]["text"], read[:]["text_pair"], labels, strict=True)) == rows


def test_the_whole_training_file_is_preferred_to_the_subset(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPES_DATA", str(tmp_path))
    for train in ("train-subset.json", "train-v1.1.json"):
        write_squad(tmp_path, json.dumps(squad_file(("q", "c", []))), train)
        assert load_data("squad")["train"][0]["text"] == train


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"data": [{"paragr', "Put SQuAD's JSON file there"),
        ("[]", "no 'data'"),
        ('{"data": []}', "has no questions"),
        (json.dumps(squad_file((None, "c", []))), "no 'question'"),
        (json.dumps(squad_file(("q", "c", [("c", "0")]))), "no 'answer_start'"),
        (json.dumps(squad_file(("q", "c", [("c", 2**70)]))), "not laid out like SQuAD"),
        (json.dumps(squad_file(("q", "\ud800", []))), "not laid out like SQuAD"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(InputError, match=f"dev-v1.1.json.*{message}"):
        builtin.read_squad(write_squad(tmp_path, content))


def test_the_hub_is_asked_when_there_is_no_local_copy(tmp_path, monkeypatch):
    """Against a local folder that is laid out like the hub's repository."""
    label = {"text": ["c"], "answer_start": [0]}
    for split in ("train", "validation"):
        row = {"id": "0", "title": "t", "context": "c", "question": split, "answers": label}
        datasets.Dataset.from_list([row]).to_parquet(tmp_path / "hub" / f"{split}-00000-of-00001.parquet")
    monkeypatch.setenv("RECIPES_DATA", str(tmp_path))
    monkeypatch.setattr(builtin, "SQUAD_REPOSITORY", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = load_data("squad")["validation"]
    assert rows[0] == {"text": "validation", "text_pair": "c", "label": label} and data_name(rows) == "squad"


def test_with_no_source_the_error_says_how_to_get_the_data(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.delenv("RECIPES_DATA", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(InputError, match=r"rajpurkar/squad \(no route\).*DIR/squad and set RECIPES_DATA=DIR\.$"):
        load_data("squad")


def test_squads_column_names_give_way_to_those_asked_for():
    rows = [{"question": "q", "context": "c", "answers": {"text": ["c"]}, "title": "t"}]
    assert load_data(rows)["train"][0] == {"text": "q", "text_pair": "c", "label": {"text": ["c"]}}
    assert load_data(rows, text_pair="title")["train"][0]["text_pair"] == "t"
    assert load_data(rows, text="question")["train"][0] == {"text": "q"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"question": "q", "context": "c", "answers": {"text": ["c"]}}, "Row 0"),
        ({"question": 1}, "Row 1 of the list has 1 in 'question'"),
    ],
)
def test_dicts_that_differ_are_refused(second, message):
    with pytest.raises(InputError, match=message):
        load_data([{"question": "q", "context": "c"}, second])
