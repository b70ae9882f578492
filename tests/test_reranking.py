"""Rerankers: the scores are those of CrossEncoder.predict, and a query's rows stay together."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from serving import served
from sklearn.metrics import ndcg_score
from tiny import make_model

import recipes
from recipes.data import held_out_split
from recipes.measure import Predictor
from recipes.models import load_checkpoint


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("plain")
    make_model("bert", num_labels=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def rows(sample):
    """Sixteen queries with from 2 to 12 passages each, not in order."""
    texts, rng = sample["train"][:]["text"], np.random.default_rng(0)
    rows = [
        {"query": texts[i], "passage": texts[100 + 12 * i + j], "relevance": (2, 1, 0)[min(j, 2)]}
        for i in range(16)
        for j in range(2 + i % 11)
    ]
    return [rows[i] for i in rng.permutation(len(rows))]


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Sigmoid()], ids=["identity", "sigmoid"])
def test_the_readme_replaces_predict_with_its_activation_and_length(plain, rows, tmp_path, activation):
    theirs = CrossEncoder(str(plain), activation_fn=activation, max_length=20, device="cpu")
    report = recipes.compress(theirs, rows, out=tmp_path, max_drop=0.2, show_changed=2)
    assert (report.task, report.metric, report.eval_rows, report.max_length) == ("reranking", "ndcg@10", 8, 20)
    pairs, names = [(row["query"], row["passage"]) for row in rows], served(tmp_path)
    expected = theirs.predict(pairs)
    assert np.abs(names["predict"](pairs) - expected).mean() < 0.15 * expected.std()
    ranked = names["rank"]("good", ["a dull film", "i loved it", "no"])
    assert sorted(ranked, key=lambda one: -one["score"]) == ranked and len(ranked) == 3


def test_ndcg_is_scikit_learns_over_the_queries(plain, rows):
    theirs, expected = CrossEncoder(str(plain), device="cpu"), []
    for query in {row["query"] for row in rows}:
        own = [row for row in rows if row["query"] == query]
        scores = theirs.predict([(query, row["passage"]) for row in own])
        expected.append(ndcg_score([[row["relevance"] for row in own]], [scores], k=10))
    report = recipes.evaluate(plain, rows, task="reranking")
    assert report.eval_rows == 16 and report["model"].metrics["ndcg@10"] == pytest.approx(np.mean(expected))


def test_a_model_that_is_not_known_to_rank_stays_a_regressor_until_out_says_so(plain, rows, tmp_path):
    assert recipes.evaluate(plain, rows).task == "regression"
    unlabelled = [(row["query"], row["passage"]) for row in rows]
    report = recipes.compress(plain, unlabelled, task="reranking", out=tmp_path)
    assert report["original"].metrics["ndcg@10"] == pytest.approx(1) and report["int8"].metrics["ndcg@10"] > 0.98
    assert recipes.evaluate(tmp_path, rows, baseline=plain, max_drop=0.2).task == "reranking"


def test_queries_with_only_right_passages_get_hard_negatives(plain):
    pairs = [{"question": f"who keeps thing{i}", "context": f"thing{i} is kept by{i}", "label": 1} for i in range(30)]
    pairs.append({"question": "other", "context": "thing3 again", "label": 1})
    rows = recipes.load_data(pairs, text="question", text_pair="context")["train"]
    grouped = Predictor.of(load_checkpoint(plain), rows, task="reranking").task.sample(rows)
    assert {(len(gains), sum(gains)) for gains in grouped[:]["label"]} == {(10, 1)}
    assert "thing3 again" in grouped[3]["text_pair"]
    assert len({gains.index(1) for gains in grouped[:]["label"]}) > 3


def test_no_query_is_on_both_sides(rows):
    tuning, held_out, _ = held_out_split(recipes.load_data(rows), by_query=True)
    assert len(tuning) + len(held_out) == len(rows) and not {*tuning[:]["text"]} & {*held_out[:]["text"]}


def test_single_texts_and_labels_that_are_all_zero_are_refused(plain):
    with pytest.raises(recipes.InputError, match="No text is relevant"):
        recipes.evaluate(plain, [("query", "passage", 0)], task="reranking")
    with pytest.raises(recipes.InputError, match="needs pairs of a query and a passage"):
        recipes.evaluate(plain, "sample", task="reranking")
