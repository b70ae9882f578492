"""Training in two processes on loopback, and after an interruption, gives what one unbroken process gives."""

import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import launched
import pytest
import safetensors.torch
import torch

from recipes import machine
from recipes.models import load_checkpoint
from recipes.training import resuming, run_trainer

BATCH_SIZE = 16


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setattr(machine, "cpu_features", list)


def launch(launcher, model, folder, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = {
        "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port}",
    }[launcher]
    return subprocess.run(
        [sys.executable, "-m", *command.split(), launched.__file__, model, folder, str(BATCH_SIZE)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.slow
def test_two_processes_that_were_killed_once_end_alike_and_as_one_process_does(trained, tmp_path, cache):
    killed = launch("accelerate", trained, tmp_path, STOP_AT="9")
    assert killed.returncode and len(list(cache.glob("training/*/checkpoint-8/rng_state_*.pth"))) == 2, killed.stderr
    done = launch("torchrun", trained, tmp_path, RECIPES_PROGRESS="1")
    assert done.returncode == 0 and done.stderr.count("Resuming from step 8.") == 1, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert (first.pop("written"), second.pop("written")) == (["movement", "fine_tuning"], [])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not list(cache.glob("training/*/"))

    written, start = (load_checkpoint(folder).model.state_dict() for folder in (tmp_path / "movement", trained))
    torch.testing.assert_close(written, first["movement"], rtol=0, atol=0)
    alone = launched.movement(trained, BATCH_SIZE).state_dict()
    assert all(torch.equal(alone[name] == 0, written[name] == 0) for name in alone)
    # A key's bias has no effect, so its gradient is rounding noise, which Adam follows as it would any other.
    alone, written = ({k: v for k, v in each.items() if "key.bias" not in k} for each in (alone, written))
    torch.testing.assert_close(written, alone, rtol=0, atol=2e-5)
    assert all(not torch.equal(state["classifier.weight"], start["classifier.weight"]) for state in first.values())


@pytest.fixture
def interrupt(monkeypatch):
    """``interrupt(n)`` leaves the next run with a whole checkpoint of step n, and half of one more. It lists steps."""
    monkeypatch.setattr(resuming, "SECONDS", 0)
    save, steps, stops = resuming._Checkpoints.on_save, [], []

    def on_save(self, args, state, *rest, **more):
        if stops == [state.global_step - 1]:
            stops.clear()
            steps.clear()
            raise KeyboardInterrupt
        steps.append(state.global_step)
        save(self, args, state, *rest, **more)

    monkeypatch.setattr(resuming._Checkpoints, "on_save", on_save)
    return lambda step: stops.append(step) or steps


@pytest.mark.parametrize(("name", "step"), [("movement", 4), ("movement", 14), ("fine_tuning", 8), ("diffq", 8)])
def test_an_interrupted_run_goes_on_to_the_same_weights(trained, interrupt, cache, name, step):
    unbroken = launched.RUNS[name](trained, BATCH_SIZE).state_dict()
    steps = interrupt(step)
    with pytest.raises(KeyboardInterrupt):
        launched.RUNS[name](trained, BATCH_SIZE)
    torch.testing.assert_close(launched.RUNS[name](trained, BATCH_SIZE).state_dict(), unbroken, rtol=0, atol=0)
    assert steps[0] == step + 1 and not list(cache.glob("training/*/"))


def test_weights_with_old_names_are_resumed_too(trained, tokenizer, interrupt, tmp_path):
    old, weights = tmp_path / "old", safetensors.torch.load_file(trained / "model.safetensors")
    load_checkpoint(trained).model.config.save_pretrained(old)
    tokenizer.save_pretrained(old)
    renamed = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in weights.items()}
    safetensors.torch.save_file(renamed, old / "model.safetensors", {"format": "pt"})
    unbroken = launched.fine_tuning(old, BATCH_SIZE).state_dict()
    interrupt(8)
    with pytest.raises(KeyboardInterrupt):
        launched.fine_tuning(old, BATCH_SIZE)
    torch.testing.assert_close(launched.fine_tuning(old, BATCH_SIZE).state_dict(), unbroken, rtol=0, atol=0)


def test_a_run_with_other_settings_starts_from_the_beginning(trained, interrupt):
    steps = interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        launched.fine_tuning(trained, 32)
    launched.fine_tuning(trained, 48)
    assert steps[0] == 1


def test_training_goes_ahead_without_a_cache_folder(trained, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RECIPES_CACHE", str(tmp_path / "file"))
    monkeypatch.setenv("RECIPES_PROGRESS", "1")
    launched.fine_tuning(trained, 48, tmp_path / "out")
    assert (tmp_path / "out" / "model.safetensors").exists() and "Set RECIPES_CACHE" in capsys.readouterr().err


def test_training_goes_ahead_on_a_full_disk(trained, interrupt, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setenv("RECIPES_PROGRESS", "1")
    saved = interrupt(1)
    launched.fine_tuning(trained, 48)
    assert not saved and "No room for a checkpoint" in capsys.readouterr().err


def test_a_weight_that_is_a_view_is_kept_in_a_checkpoint(trained, interrupt, monkeypatch):
    """transformers loads some fused projections so."""

    def with_a_view(trainer, *rest):
        weight = trainer.model.classifier.weight
        weight.data = weight.data.repeat(2, 1)[: len(weight)]
        return run_trainer(trainer, *rest)

    monkeypatch.setattr("recipes.training.trainer.run_trainer", with_a_view)
    saved = interrupt(100)
    launched.fine_tuning(trained, 48)
    assert saved == [1, 3, 5]
