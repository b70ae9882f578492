"""Token classification: from pieces to words to entities."""

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from serving import served
from tiny import make_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import recipes
from recipes.goals.int8 import close_enough
from recipes.measure import Predictor, score
from recipes.models import load_checkpoint
from recipes.tasks import find_task
from recipes.tasks.token_classification import find_entities, standard_tags

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "B-MISC"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CONFIG = transformers.BertConfig(id2label=dict(enumerate(TAGS)), architectures=["BertForTokenClassification"])


def word_piece():
    pieces = ["Ma", "##ri", "##am", "Had", "##dad", "Oslo", "in", "sings", ","]
    vocabulary = {piece: i for i, piece in enumerate(SPECIAL + pieces)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False)


def sentence_piece():
    pieces = ["▁Ma", "ri", "am", "▁Had", "dad", "▁Oslo", "▁in", "▁sings", ",", "▁"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in SPECIAL + pieces], unk_id=1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")


class ByPiece:
    """Copies a word's tag to each of its pieces, as a model trained with label_all_tokens does."""

    inputs, threads, batch_sensitive = ("input_ids", "attention_mask"), 1, False

    def __call__(self, feed):
        columns = np.array([0] * 5 + [1, 1, 1, 2, 2, 3, 0, 0, 0, 0])
        return {"logits": np.eye(len(TAGS))[columns[feed["input_ids"]]]}

    def size(self):
        return 1


def tagger(rows, tokenizer=None, max_length=64, config=CONFIG, **options):
    rows = rows if isinstance(rows, datasets.Dataset) else recipes.load_data(rows)["train"]
    return Predictor(ByPiece(), tokenizer or word_piece(), find_task(config, rows, **options), max_length), rows


@pytest.mark.parametrize("make", [word_piece, sentence_piece])
@pytest.mark.parametrize("text", ["Mariam Haddad, in Oslo", ["Mariam", "Haddad", ",", "in", "Oslo"]])
def test_a_name_of_two_words_in_five_pieces_is_one_entity(make, text):
    predictor, rows = tagger([{"text": text}], make())
    assert len(predictor.tokenizer.tokenize("Mariam Haddad")) == 5
    assert predictor.task.entities(text, predictor.predict(rows)[0]) == [("PER", "Mariam Haddad"), ("LOC", "Oslo")]


@given(st.lists(st.sampled_from(["Mariam Haddad", "Oslo", "sings", "in"]), max_size=30), st.integers(5, 24))
def test_windows_lose_no_word(phrases, max_length):
    text = " ".join(phrases)
    predictor, rows = tagger([text, "in"], max_length=max_length)
    found = [words for _, words in predictor.task.entities(text, predictor.predict(rows)[0])]
    assert found == [phrase for phrase in phrases if phrase[0].isupper()]


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-X I-X B-X O I-X I-Y", [("X", 0, 2), ("X", 2, 3), ("X", 4, 5), ("Y", 5, 6)]),
        ("B-X L-X I-X U-X", [("X", 0, 2), ("X", 2, 3), ("X", 3, 4)]),
        ("X X O Y", [("X", 0, 2), ("Y", 3, 4)]),
        ("NOUN NOUN", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_tagging_schemes(tags, entities):
    standard = standard_tags(tags.split())
    assert find_entities([standard[tag] for tag in tags.split()]) == entities


def test_f1_counts_whole_entities_of_the_types_that_both_have():
    rows = [
        {"tokens": ["Mariam", "Haddad", "in", "Oslo"], "tags": ["B-person", "I-person", "B-product", "B-location"]},
        {"tokens": ["Mariam", "Haddad", "\u200b", "sings"], "tags": ["B-person", "O", "O", "B-location"]},
    ]
    predictor, rows = tagger(rows)
    assert score({"model": predictor}, rows)[0].metrics == pytest.approx(
        {"f1": 4 / 7, "precision": 2 / 3, "recall": 0.5}
    )
    assert "location as LOC, person as PER. Left out: product, MISC." in predictor.task.notes[0]
    assert predictor.task.by_class(predictor.predict(rows), predictor.task.labels(rows))["PER"] == (0.5, 2)


def test_a_changed_row_shows_only_the_entities_that_differ():
    predictor, rows = tagger(["Mariam in Oslo"])
    after, before = np.array(["B-PER\tO\tO"]), np.array(["B-PER\tO\tB-LOC"])
    assert predictor.task.changes(rows, after, before) == [(0, "Oslo (LOC)", "none")]


def test_numbered_tags_take_the_names_that_the_data_lists():
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=TAGS)),
    }
    rows = datasets.Dataset.from_dict({"tokens": [["in", "Oslo"]], "ner_tags": [[0, 3]]}, datasets.Features(features))
    unnamed = transformers.BertConfig(num_labels=6, architectures=CONFIG.architectures)
    predictor, rows = tagger(recipes.load_data(rows)["train"], config=unnamed)
    assert score({"model": predictor}, rows)[0].metrics["f1"] == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [([{"tokens": ["a"], "tags": ["B-gene"]}], "entity types.*label_names"), ("sample", "not one tag for each word")],
)
def test_labels_that_dont_fit_are_refused(rows, message):
    with pytest.raises(recipes.InputError, match=message):
        tagger(rows)


@pytest.mark.parametrize(("label", "passes"), [("B-LOC", False), ("O", True)])
def test_changed_entities_are_tolerated_only_if_labels_show_no_loss(label, passes):
    rows = [{"tokens": ["Oslo"], "tags": [tag]} for tag in [label] + ["B-LOC"] * 19]
    predictor, rows = tagger(rows)
    original, changed = np.array(["B-LOC"] * 20), np.array(["O"] + ["B-LOC"] * 19)
    assert close_enough(predictor.task, rows, changed, original, 0.01, leeway=5) == passes
    assert not close_enough(predictor.task, rows, changed, original, 0.01, leeway=2)


def test_compress_writes_a_readme_whose_entities_are_the_measured_ones(tokenizer, sample, tmp_path):
    model, texts = (
        make_model("bert", "TokenClassification", id2label=dict(enumerate(TAGS))),
        sample["train"][:60]["text"],
    )
    report = recipes.compress(
        model, texts, tokenizer=tokenizer, out=tmp_path, max_length=24, max_drop=0.3, batch_invariant=True
    )
    assert (report.task, report.writer, report.verdict) == ("token-classification", "direct", "met")
    long, rows = " ".join(texts[:8]), recipes.load_data(texts)["train"]
    predictor = Predictor.of(load_checkpoint(model, tokenizer), rows, max_length=24).using(tmp_path / "model.onnx")
    found = served(tmp_path)["entities"](long)
    expected = predictor.task.entities(long, predictor({"text": [long]})[0])
    assert len(found) > 10 and [(one["entity_group"], one["word"]) for one in found] == expected
    assert all(0 < one["score"] <= 1 for one in found)
    assert recipes.evaluate(tmp_path, texts, baseline=model, tokenizer=tokenizer, max_drop=0.3).verdict == "met"
