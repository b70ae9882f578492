"""Models as people really save them: adapters, 16-bit weights, no tokenizer, code of their own."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from tiny import make_batch, make_model

import recipes
from recipes import InputError
from recipes.models import load_checkpoint

FEED = {name: torch.from_numpy(ids) for name, ids in make_batch(3, 9).items() if name != "token_type_ids"}


def adapt(folder, tokenizer, kind="bert", head="SequenceClassification", task="SEQ_CLS", **options):
    """A base with no head, and an adapter that has moved it and has three classes."""
    make_model(kind, head="").save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    start = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder / "base", num_labels=3)
    targets = ["q_lin"] if kind == "distilbert" else ["query", "value"]
    model = peft.get_peft_model(start, peft.LoraConfig(task_type=task, target_modules=targets, r=2, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "distilbert"}, {"kind": "roberta"}, {"head": "TokenClassification", "task": "TOKEN_CLS"}],
    ids=str,
)
def test_an_adapter_is_merged_with_its_saved_head(tmp_path, tokenizer, options):
    model = adapt(tmp_path, tokenizer, **options)
    before, expected = copy.deepcopy(model.state_dict()), model(**FEED).logits
    for checkpoint in (load_checkpoint(tmp_path / "adapter"), load_checkpoint(model, tokenizer)):
        torch.testing.assert_close(checkpoint.model(**FEED).logits, expected, atol=1e-4, rtol=0)
        assert recipes.models.find_encoder(checkpoint.model) and "merged" in " ".join(checkpoint.notes)
    assert recipes.export_onnx(model, tmp_path / "model.onnx").writer == "direct"
    torch.testing.assert_close(model.state_dict(), before)


def test_base_model_replaces_a_stale_path(tmp_path, tokenizer):
    adapt(tmp_path, tokenizer)
    moved, texts = (tmp_path / "base").rename(tmp_path / "moved"), recipes.load_data("sample")["train"][:20]["text"]
    with pytest.raises(InputError, match=r"is an adapter for .*base.*Pass base_model="):
        load_checkpoint(tmp_path / "adapter")
    names, options = ["bad", "fair", "good"], {"base_model": moved, "max_drop": 0.3}
    report = recipes.compress(tmp_path / "adapter", texts, label_names=names, out=tmp_path / "out", **options)
    assert report.verdict == "met" and "that of moved was used" in " ".join(report.notes)
    rows = [{"text": text, "label": names[i % 3]} for i, text in enumerate(texts)]
    assert recipes.evaluate(tmp_path / "out", rows, baseline=tmp_path / "adapter", **options)["model"].agreement >= 0.8


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}], ids=str)
def test_an_adapter_on_another_base_is_refused(tmp_path, tokenizer, other):
    adapt(tmp_path, tokenizer)
    make_model("bert", head="", **other).save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match=r"doesn't fit .*Pass base_model="):
        load_checkpoint(tmp_path / "adapter", tokenizer, base_model=tmp_path / "other")


def test_an_adapter_whose_head_was_not_saved_is_refused(tmp_path, tokenizer):
    adapt(tmp_path, tokenizer, task=None)
    with pytest.raises(InputError, match=r"no trained weights for classifier\.bias"):
        load_checkpoint(tmp_path / "adapter")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_weights_are_run_in_float32(model, tokenizer, tmp_path, dtype):
    model.to(dtype).save_pretrained(tmp_path / "half")
    report = recipes.compress(
        tmp_path / "half", "sample", tokenizer=tokenizer, eval_rows=40, out=tmp_path / "out", max_drop=0.1
    )
    assert report["int8"].metrics["accuracy"] > 0.9 and "was run in float32" in " ".join(report.notes)


def test_a_trainer_checkpoint_takes_the_tokenizer_of_its_run_or_of_its_start(model, trained, tokenizer, tmp_path):
    model.save_pretrained(folder := tmp_path / "run" / "checkpoint-5")
    with pytest.raises(InputError, match="no tokenizer files"):
        load_checkpoint(folder)
    tokenizer.save_pretrained(tmp_path / "run")
    assert "that of run was used" in load_checkpoint(folder).notes[0]
    older = shutil.copytree(folder, tmp_path / "older")
    config = json.loads((older / "config.json").read_text()) | {"_name_or_path": str(trained)}
    (older / "config.json").write_text(json.dumps(config))
    assert load_checkpoint(older).tokenizer.get_vocab() == tokenizer.get_vocab()


def test_a_checkpoints_code_runs_only_when_trusted(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = shutil.copytree(trained, tmp_path / "own"), tmp_path / "ran"
    (folder / "mine.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(mark)!r}).touch()\n"
        "class MineConfig(transformers.BertConfig):\n    model_type = 'mine'\n"
        "class MineForSequenceClassification(transformers.BertForSequenceClassification):\n"
        "    config_class = MineConfig\n"
    )
    classes = {
        "AutoConfig": "mine.MineConfig",
        "AutoModelForSequenceClassification": "mine.MineForSequenceClassification",
    }
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mine", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="pass trust_code=True"):
        recipes.evaluate(folder, "sample")
    assert not mark.exists()
    assert recipes.evaluate(folder, "sample", trust_code=True, eval_rows=40).rows[0].metrics["accuracy"] > 0.9
    assert mark.exists()


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bart", "llama"])
def test_a_decoder_is_refused_from_its_config_alone(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="has a decoder"):
        recipes.compress(tmp_path / "model", "sample", task="embedding", out=tmp_path / "out")
