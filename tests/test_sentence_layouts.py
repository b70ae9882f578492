"""Whatever a sentence-transformers folder says about itself is honoured, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from serving import served
from test_embedding import TEXTS, save_embedder
from tiny import WIDTH, make_model, make_tokenizer, relative_error, vocabulary

import recipes
from recipes.measure import Predictor
from recipes.models import load_checkpoint

PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
OWN, SHARED = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("st"), steps=[modules.Dense(WIDTH, 8), modules.Normalize()])


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def encoded(model, tokenizer=None, **options):
    return Predictor.of(load_checkpoint(model, tokenizer, **options), recipes.load_data(TEXTS)["train"])(
        {"text": TEXTS}
    )


def pair_predictor(model, **options):
    rows = recipes.load_data([{"text": a, "text_pair": b} for a, b in PAIRS])["train"]
    return Predictor.of(load_checkpoint(model, **options), rows), rows


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        (OWN, "query_length", 4),
        (OWN, "document_length", 4),
        (OWN, "processing_kwargs", {"text": {"add_special_tokens": False}}),
        (OWN, "tokenizer_args", {"truncation_side": "left"}),
        (OWN, "config_args", {"num_hidden_layers": 1}),
        (OWN, "modality_config", {"text": {"method": "forward", "method_output_name": ["hidden_states", 1]}}),
        (OWN, "module_output_name", "sentence_embedding"),
        ("1_Pooling/config.json", "output_dimension", 4),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("2_Dense/config.json", "use_residual", True),
        ("3_Normalize/config.json", "module_output_name", "unit"),
        (SHARED, "model_type", "SparseEncoder"),
        (SHARED, "query_prefix", "[Q] "),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(saved, tmp_path, file, name, value):
    change(shutil.copytree(saved, tmp_path / "model") / file, **{name: value})
    with pytest.raises(recipes.InputError, match=f"has {name}=.* in {file}"):
        load_checkpoint(tmp_path / "model")


def test_an_older_file_name_is_read_and_settings_at_their_default_pass(saved, tmp_path):
    (shutil.copytree(saved, folder := tmp_path / "model") / OWN).unlink()
    older = {"max_seq_length": 5, "query_length": None, "model_args": {"trust_remote_code": True}}
    (folder / "sentence_roberta_config.json").write_text(json.dumps(older))
    np.testing.assert_allclose(encoded(folder), SentenceTransformer(str(folder)).encode(TEXTS), atol=2e-5)


def test_code_that_a_loaded_model_does_not_save_is_refused(saved):
    class Doubled(SentenceTransformer):
        def encode(self, *args, **options):
            return 2 * super().encode(*args, **options)

    with pytest.raises(recipes.InputError, match="has its own encode method"):
        load_checkpoint(Doubled(str(saved), device="cpu"))
    (hooked := SentenceTransformer(str(saved), device="cpu"))[1].register_forward_hook(lambda *_: None)
    with pytest.raises(recipes.InputError, match="has its own hook on 1"):
        load_checkpoint(hooked)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_cross_encoder_of_pooling_and_dense_modules_scores_pairs(saved, tmp_path, outputs):
    encoder = modules.Transformer(str(saved.parent / "bare"), max_seq_length=24)
    dense = modules.Dense(WIDTH, outputs, activation_function=None, module_output_name="scores")
    theirs = CrossEncoder(modules=[encoder, modules.Pooling(WIDTH, "cls"), dense], device="cpu")
    ours, rows = pair_predictor(theirs)
    assert (ours.task.name, ours.max_length) == ("regression" if outputs == 1 else "classification", 24)
    for predictor in (ours, ours.using(recipes.export_onnx(theirs, tmp_path / "model.onnx"))):
        logits = predictor.predict(rows)
        np.testing.assert_allclose(
            ours.task.decode(logits) if outputs == 1 else logits, theirs.predict(PAIRS), atol=2e-5
        )
    with pytest.raises(recipes.InputError, match="task='embedding' doesn't fit"):
        load_checkpoint(theirs, task="embedding")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, None),
        ({"prompts": {"ask": "the question "}, "default_prompt_name": "ask"}, "the default prompt 'the question '"),
        ({"activation_fn": torch.nn.Tanh()}, "the activation Tanh"),
    ],
)
def test_a_cross_encoder_with_classes_is_plain_or_refused(tmp_path, settings, message):
    make_model("bert", num_labels=3).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    theirs = CrossEncoder(str(tmp_path), device="cpu", **settings)
    if message:
        with pytest.raises(recipes.InputError, match=message):
            pair_predictor(theirs)
        return
    ours, rows = pair_predictor(theirs)
    np.testing.assert_allclose(ours.predict(rows), theirs.predict(PAIRS), atol=2e-5)
    theirs[0].processing_kwargs = {"text": {"max_length": 6}}
    with pytest.raises(recipes.InputError, match="processing_kwargs"):
        pair_predictor(theirs)


def save_t5(folder, kind):
    torch.manual_seed(0)
    config = kind.config_class(vocab_size=len(vocabulary()), d_model=WIDTH, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    kind(config).save_pretrained(folder)
    change(folder / "config.json", is_encoder_decoder=True)  # as in the published checkpoints
    make_tokenizer(model_input_names=["input_ids", "attention_mask"], model_max_length=32).save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu")


def test_a_sentence_model_on_t5s_encoder_is_compressed(tmp_path, sample):
    theirs, texts = save_t5(tmp_path / "bare", transformers.T5EncoderModel), sample["train"][:40]["text"]
    theirs.save_pretrained(str(folder := tmp_path / "model"), create_model_card=False)
    change(folder / "config.json", is_encoder_decoder=True)
    recipes.compress(folder, texts, out=tmp_path / "out", max_drop=0.3)
    assert relative_error(served(tmp_path / "out")["encode"](TEXTS), theirs.encode(TEXTS)) < 0.05
    assert recipes.evaluate(tmp_path / "out", texts, baseline=folder, max_drop=0.3)["model"].agreement > 0.9


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "MT5Model", "UMT5EncoderModel"])
def test_an_encoder_is_taken_from_its_encoder_decoder(tmp_path, name):
    kind = getattr(transformers, name)
    expected = save_t5(tmp_path, kind).encode(TEXTS)
    np.testing.assert_allclose(encoded(tmp_path, task="embedding"), expected, atol=2e-5)
    encoder = kind.from_pretrained(tmp_path).get_encoder()
    np.testing.assert_allclose(encoded(encoder, tmp_path, task="embedding"), expected, atol=2e-5)
    if "Encoder" not in name:
        assert "its encoder alone" in " ".join(load_checkpoint(tmp_path, task="embedding").notes)
        with pytest.raises(recipes.InputError, match="has a decoder"):
            load_checkpoint(tmp_path)
