"""Embedders: the graph gives what sentence-transformers' encode does, and is judged against the original's index."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from serving import served
from sklearn.metrics import ndcg_score
from tiny import WIDTH, make_model, make_tokenizer

import recipes
from recipes.measure import Predictor, compare, score
from recipes.models import load_checkpoint

TEXTS = ["A Dull film .", "the acting was wonderful , and the story was not " * 3, "good", "i loved every minute"]


def save_embedder(folder, kind="bert", pooling="mean", steps=(), cased=False, **settings):
    make_model(kind, head="").save_pretrained(folder / "bare")
    make_tokenizer(do_lower_case=not cased).save_pretrained(folder / "bare")
    encoder = modules.Transformer(str(folder / "bare"), max_seq_length=16)
    model = SentenceTransformer(modules=[encoder, modules.Pooling(WIDTH, pooling), *steps], device="cpu", **settings)
    model.save_pretrained(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    prompts = {"query": "the question : ", "document": "the story : "}
    return save_embedder(tmp_path_factory.mktemp("st"), steps=[modules.Normalize()], prompts=prompts)


@pytest.fixture(scope="module")
def texts(sample):
    return sample["train"][:80]["text"]


def vectors(predictor, texts):
    return predictor({"text": texts})


@pytest.mark.parametrize(
    ("kind", "pooling", "writer"),
    [
        ("bert", "mean", "direct"),
        ("distilbert", "cls", "direct"),
        ("roberta", ("max", "cls", "mean_sqrt_len_tokens"), "direct"),
        ("bert", ("weightedmean", "lasttoken"), "torch.onnx.export"),
    ],
)
def test_the_graph_has_the_pooling_dense_and_normalising_steps(tmp_path, kind, pooling, writer):
    width = WIDTH * (1 if isinstance(pooling, str) else len(pooling))
    folder = save_embedder(tmp_path, kind, pooling, [modules.Dense(width, 24), modules.Normalize()], truncate_dim=20)
    theirs = SentenceTransformer(str(folder), device="cpu")
    file = recipes.export_onnx(theirs, tmp_path / "model.onnx")
    ours = Predictor.of(load_checkpoint(folder), recipes.load_data(TEXTS)["train"])
    assert (file.writer, ours.max_length) == (writer, 16)
    for predictor in (ours, ours.using(file)):
        np.testing.assert_allclose(vectors(predictor, TEXTS), theirs.encode(TEXTS), atol=2e-5)
    assert vectors(ours.using(file), TEXTS).shape == (4, 20)


def test_a_folder_in_the_older_layout_with_lower_case_is_served_alike(tmp_path, texts):
    folder = save_embedder(tmp_path, cased=True)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 12, "do_lower_case": True}))
    older = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(older))
    report = recipes.compress(folder, texts, out=tmp_path / "out", max_drop=0.1)
    found, expected = served(tmp_path / "out")["encode"](TEXTS), SentenceTransformer(str(folder)).encode(TEXTS)
    assert report.max_length == 12 and np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    again = recipes.evaluate(tmp_path / "out", [text.upper() for text in texts], baseline=folder, max_drop=0.1)
    assert again["model"].agreement > 0.9


def test_compress_honours_prompts_and_writes_a_file_that_ignores_batch_mates(embedder, texts, tmp_path):
    report = recipes.compress(embedder, texts, out=tmp_path / "out", max_drop=0.1, show_changed=3)
    assert abs(report["int8"].change) < 0.01 and report.retrieval["new_index"] > 0.99
    assert (report.task, report.metric, report.verdict, report.reindex) == ("embedding", "ndcg@10", "met", False)
    assert 0.8 < report.retrieval["top10_overlap"] == report["int8"].agreement < 1
    assert "No need to re-index" in str(report) and recipes.Report.load(tmp_path / "out") == report
    names, theirs = served(tmp_path / "out"), SentenceTransformer(str(embedder))
    assert (names["queries"][0] * theirs.encode_query("Who keeps bees?")).sum() > 0.999
    assert (names["documents"][0] * theirs.encode_document("Ada grows figs.")).sum() > 0.999
    assert (names["encode"](TEXTS) * theirs.encode(TEXTS)).sum(axis=1).min() > 0.999
    np.testing.assert_allclose(names["encode"](TEXTS, batch_size=4), names["encode"](TEXTS), atol=2e-3)


@pytest.mark.parametrize("labelled", [False, True])
def test_ndcg_is_that_of_new_queries_against_the_originals_documents(embedder, texts, labelled):
    pairs = [{"text": query, "text_pair": texts[40 + i // 2]} for i, query in enumerate(texts[:40])]
    rows = recipes.load_data([pair | ({"label": 1} if labelled else {}) for pair in pairs])["train"]
    checkpoint, noisy = load_checkpoint(embedder), load_checkpoint(embedder).model
    torch.manual_seed(0)
    for parameter in noisy.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    original = Predictor.of(checkpoint, rows)
    found = score({"original": original, "noisy": original.using(noisy)}, rows)[1]

    theirs = SentenceTransformer(str(embedder))
    index = theirs.encode_document(texts[40:60])
    before, after = theirs.encode_query(texts[:40]) @ index.T, vectors(original.using(noisy), texts[:40]) @ index.T
    gains = np.eye(20).repeat(2, axis=0) if labelled else before - before.min(axis=1, keepdims=True)
    assert found.metrics["ndcg@10"] == pytest.approx(ndcg_score(gains, after, k=10), abs=1e-4)
    overlap = [len({*np.argsort(-a)[:10]} & {*np.argsort(-b)[:10]}) / 10 for a, b in zip(after, before, strict=True)]
    assert found.agreement == pytest.approx(np.mean(overlap)) and found.agreement < 0.95


@pytest.mark.parametrize("prompts", [{"query": "the question "}, {"query": "the question ", "passage": "the story "}])
def test_queries_and_documents_get_the_librarys_prompts(tmp_path, prompts):
    folder, rows = (
        save_embedder(tmp_path, prompts=prompts, default_prompt_name="query"),
        recipes.load_data(TEXTS)["train"],
    )
    outputs, theirs = Predictor.of(load_checkpoint(folder), rows).predict(rows), SentenceTransformer(str(folder))
    np.testing.assert_allclose(outputs["query"], theirs.encode_query(TEXTS), atol=2e-5)
    np.testing.assert_allclose(outputs["document"], theirs.encode_document(TEXTS), atol=2e-5)


def test_an_error_counts_as_much_among_vectors_in_a_narrow_cone(embedder, texts):
    rows, rng = recipes.load_data(texts)["train"], np.random.default_rng(0)
    task = Predictor.of(load_checkpoint(embedder), rows).task
    spread, noise = rng.normal(size=(2, 160, 64))

    def distance(centre):
        after, before = (task.gather(rows, [centre + spread + error], np.arange(160)) for error in (0.2 * noise, 0))
        return task.distance(after, before)

    assert distance(centre=0) == pytest.approx(0.02, rel=0.2) == distance(centre=10)


def test_a_model_that_only_turns_the_vectors_is_told_to_reindex(embedder, texts):
    rows = recipes.load_data(texts)["train"]
    original = Predictor.of(load_checkpoint(embedder), rows)

    class Turned:
        inputs, threads, batch_sensitive, size = original.backend.inputs, 1, False, original.backend.size

        def __call__(self, feed):
            return {name: np.roll(value, 1, axis=1) for name, value in original.backend(feed).items()}

    report = compare({"original": original, "turned": original.using(Turned())}, rows, max_drop=0.01)
    assert report.verdict == "missed" and report.reindex and "Re-index: " in str(report)
    assert report.retrieval["new_index"] == pytest.approx(1)


def test_graded_pairs_also_get_spearman_and_it_can_be_the_guard(embedder, texts):
    theirs = SentenceTransformer(str(embedder))
    cosines = (theirs.encode_query(texts[:30]) * theirs.encode_document(texts[30:60])).sum(axis=1)
    rows = [{"text": a, "text_pair": b, "label": 2.0 + c} for a, b, c in zip(texts, texts[30:], cosines, strict=False)]
    report = recipes.evaluate(embedder, rows, baseline=embedder, metric="Spearman")
    assert list(report["model"].metrics) == ["spearmanr", "ndcg@10"]
    assert report["model"].metrics["spearmanr"] == pytest.approx(1)


def test_another_exporters_file_without_pooling_borrows_it_from_the_baseline(embedder, texts, tmp_path):
    file = recipes.export_onnx(load_checkpoint(embedder).model.base_model, tmp_path / "encoder.onnx")
    make_tokenizer().save_pretrained(tmp_path)
    report = recipes.evaluate(file.path, texts[:30], baseline=embedder)
    assert report.max_length == 16 and "30 queries are too few" in " ".join(report.notes)
    assert report["model"].agreement > 0.99 and "were pooled by mean" in " ".join(report.notes)


def test_a_bare_encoder_embeds_only_when_asked(embedder):
    with pytest.raises(recipes.InputError, match="pass task='embedding'"):
        load_checkpoint(embedder.parent / "bare")
    assert "mean of its tokens" in load_checkpoint(embedder.parent / "bare", task="feature-extraction").notes[0]


def test_a_module_that_is_not_known_is_refused_and_never_imported(tmp_path):
    folder = save_embedder(tmp_path)
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*listed, {"path": "", "type": "mine.Normalize"}]))
    with pytest.raises(recipes.InputError, match=r"mine\.Normalize, which can't be put in the graph"):
        load_checkpoint(folder)
