import copy
import errno

import datasets
import numpy as np
import pytest
import torch
from tiny import make_model

import recipes
from recipes import InputError, files, machine
from recipes.data.builtin import GLUE
from recipes.prune import prune_model
from recipes.training import resuming, training_arguments


@pytest.fixture(scope="module")
def base(tmp_path_factory, tokenizer):
    """A checkpoint with no classifier."""
    folder = tmp_path_factory.mktemp("base")
    make_model("bert", "MaskedLM", initializer_range=0.05).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_base_model_gets_a_named_head_and_learns(base, sample, tmp_path):
    tuned = recipes.fine_tune(base, "sample", out=tmp_path / "tuned", epochs=8, learning_rate=3e-3)
    assert tuned.model.config.id2label == {0: "negative", 1: "positive"} and not tuned.model.training
    assert recipes.evaluate(tmp_path / "tuned", sample["train"]).rows[0].metrics["accuracy"] > 0.9
    assert recipes.export_onnx(tuned, tmp_path / "tuned.onnx").error < 1e-4


def test_a_loaded_model_is_not_changed_and_keeps_its_own_order_of_classes(tokenizer, sample):
    model = make_model("bert", initializer_range=0.05, id2label={0: "positive", 1: "negative"})
    before = copy.deepcopy(model.state_dict())
    tuned = recipes.fine_tune(model, "sample", tokenizer=tokenizer, epochs=8, learning_rate=3e-3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert recipes.evaluate(tuned, sample["train"]).rows[0].metrics["accuracy"] > 0.9


def test_the_seed_decides_the_result(base):
    first, again, other = (
        recipes.fine_tune(base, "sample", epochs=1, train_rows=64, seed=seed).model.classifier.weight
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.slow
@pytest.mark.parametrize("name", GLUE)
def test_every_glue_task_trains_and_compresses(real_data, base, tmp_path, name):
    data = datasets.DatasetDict({split: rows.take(64) for split, rows in recipes.load_data(name).items()})
    recipes.fine_tune(base, data, out=tmp_path / "tuned", epochs=1)
    report = recipes.compress(tmp_path / "tuned", data, out=tmp_path / "out", max_drop=0.5)
    assert (report.data, tuple(report["int8"].metrics)) == (name, GLUE[name].metrics) and report["int8"].change >= -0.5


@pytest.mark.skipif(torch.accelerator.is_available(), reason="describes a machine with no GPU")
@pytest.mark.parametrize(("features", "bf16"), [(["avx2"], False), (["avx2", "avx512_bf16"], True)])
def test_bfloat16_is_used_only_where_the_cpu_has_it(tmp_path, monkeypatch, features, bf16):
    monkeypatch.setattr(machine, "cpu_features", lambda: features)
    arguments = training_arguments(str(tmp_path))
    assert (arguments.bf16, arguments.use_cpu) == (bf16, True)


def test_a_model_trained_in_bfloat16_comes_back_computing_in_float32(base, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_features", lambda: ["avx512_bf16"])
    tuned = recipes.fine_tune(base, "sample", out=tmp_path / "tuned", epochs=1, train_rows=32)
    inputs, reloaded = tokenizer("a fine film", return_tensors="pt"), recipes.models.load_checkpoint(tmp_path / "tuned")
    torch.testing.assert_close(tuned.model(**inputs).logits, reloaded.model(**inputs).logits, rtol=0, atol=1e-6)


def test_bad_input_is_refused_before_training(base):
    with pytest.raises(InputError, match="with labels"):
        recipes.fine_tune(base, ["no labels"])
    with pytest.raises(InputError, match="not empty"):
        recipes.fine_tune(base, "sample", out=base)
    with pytest.raises(InputError, match="epochs=0"):
        recipes.fine_tune(base, "sample", epochs=0)
    with pytest.raises(InputError, match=r"labels are \[1, 5\].*class_encode_column"):
        recipes.fine_tune(base, datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 5]}))


@pytest.mark.parametrize("way", ["fine_tune", "prune_model"])
def test_a_checkpoint_is_kept_until_out_is_complete(trained, tmp_path, cache, monkeypatch, way):
    def train():
        settings = {"batch_size": np.int64(8), "learning_rate": np.float32(1e-3), "seed": np.int64(1), "out": out}
        if way == "fine_tune":
            return recipes.fine_tune(trained, "sample", epochs=np.float32(1), train_rows=np.int64(24), **settings)
        return prune_model(trained, "sample", np.float32(0.5), steps=np.int64(3), calibration_tokens=500, **settings)

    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    out = tmp_path / "out"
    monkeypatch.setattr(resuming, "SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(files, "staging", full)
        train()
    assert list(cache.glob("training/*/checkpoint-2/whole")) and not out.exists()
    train()
    assert (out / "model.safetensors").exists() and not list(cache.glob("training/*"))
