"""What differs between shells, consoles and containers."""

import contextlib
import io
import sys

import numpy as np
import pytest

import recipes
from recipes import cli, machine
from recipes.models import load_checkpoint


def test_a_tilde_in_an_output_is_the_home_folder(trained, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    with contextlib.chdir(tmp_path):
        recipes.compress(trained, "sample", out="~/small", eval_rows=40, batch_size=np.int64(2))
        recipes.save(load_checkpoint(trained).model, "~/model.h5")
        recipes.export_onnx(recipes.load("~/model.h5"), "~/model.onnx", tokenizer="~/small")
        assert recipes.Report.load("~/small").batch_size == 2
    assert (tmp_path / "home" / "model.onnx").exists() and not (tmp_path / "~").exists()


def test_the_command_prints_to_a_console_that_lacks_some_letters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    monkeypatch.setattr(cli, "_notebooks", lambda folder: folder.name)
    assert cli.main(["notebooks", "日"]) == 0 and console.buffer.getvalue().strip() == rb"\u65e5"


def test_text_from_the_environment_is_not_taken_for_true(trained, tokenizer, tmp_path):
    with pytest.raises(recipes.InputError, match="trust_code='false' is not True or False"):
        load_checkpoint(trained, trust_code="false")
    with pytest.raises(recipes.InputError, match="trust_code"):
        recipes.evaluate(tmp_path / "model.onnx", "sample", trust_code="false")
    with pytest.raises(recipes.InputError, match="is not True or False"):
        recipes.export_onnx(load_checkpoint(trained), tmp_path / "model.onnx", tokenizer)


def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_MEMORY_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert machine.free_memory() > 1000
    limit.write_text("1000\n")
    assert machine.free_memory() == 0
