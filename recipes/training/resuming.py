"""Trainer's checkpoints, kept in the resume cache so that the same call goes on from where a killed one stopped."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
import transformers

from recipes import cache, machine, processes, progress
from recipes.errors import InputError
from recipes.models.sources import TRANSFORMERS_5

SECONDS = 300.0  # between checkpoints
_WHOLE = "whole"  # an empty file, written once every process has saved its part
_SETTINGS = ("learning_rate", "max_steps", "num_train_epochs", "train_batch_size", "world_size", "bf16", "seed")


@contextmanager
def checkpointing(trainer: transformers.Trainer, settings: Any) -> Iterator[Path | None]:
    """Make the trainer keep checkpoints, and give the last one of this run. They go if the block ends without an error.

    ``settings`` are whatever decides the result, besides the models, the rows and the trainer's arguments.
    """
    if not TRANSFORMERS_5:  # its Trainer can't read its own random state back under today's torch
        yield None
        return
    trainer.add_callback(_SameOrder())
    with ExitStack() as lock:
        key = _claim(lock, _key(trainer, settings)) if processes.is_main_process() else None
        if (key := processes.from_each(key)[0]) is None:
            yield None
            return
        folder = _root() / key
        trainer.args.output_dir = str(folder)
        trainer.add_callback(_Checkpoints(folder))
        yield _last_checkpoint(folder)
        processes.wait_for_all()
        cache.Entry(folder).remove()


def _root() -> Path:
    return machine.cache_folder() / "training"


def _key(trainer: transformers.Trainer, settings: Any) -> str:
    models = [trainer.model, *([trainer.teacher] if hasattr(trainer, "teacher") else [])]
    described = [getattr(model, "config", type(model)) for model in models]
    arguments = [getattr(trainer.args, name) for name in _SETTINGS]
    frozen = [name for name, parameter in trainer.model.named_parameters() if not parameter.requires_grad]
    tensors = (tensor for model in models for tensor in model.state_dict().values())
    return cache.digest([settings, described, arguments, frozen, torch.__version__], tensors, [trainer.train_dataset])


def _claim(stack: ExitStack, key: str) -> str | None:
    """The key, locked until ``stack`` closes; or None, since training without checkpoints is better than none."""
    try:
        stack.enter_context(cache.claim("training", key))
        return key
    except filelock.Timeout:
        progress.notice("The same training is running elsewhere, so this run keeps no checkpoints.")
    except OSError as error:
        progress.notice(f"Can't keep checkpoints in {_root()} ({error.strerror}). Set RECIPES_CACHE to keep them.")
    return None


def _last_checkpoint(folder: Path) -> Path | None:
    steps = [int(path.parent.name.rpartition("-")[2]) for path in folder.glob(f"checkpoint-*/{_WHOLE}")]
    found = processes.from_each(max(steps, default=0))
    if len(set(found)) > 1:
        raise InputError(
            f"Not every machine sees the checkpoint in the main one's cache folder, under training/{folder.name}. "
            "Copy that folder to each, or set RECIPES_CACHE to one that they share. Delete it to start again."
        )
    if not found[0]:
        return None
    if processes.is_main_process():
        progress.notice(f"Resuming from step {found[0]:,}. To start again, delete {folder}.")
    return folder / f"checkpoint-{found[0]}"


class _SameOrder(transformers.TrainerCallback):
    """An epoch's rows are ordered by torch's random state at its start: give all processes, and a resumed run, one."""

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        start = torch.get_rng_state()
        if state.epoch % 1:  # resumed. Trainer restores the checkpoint's own state once it has found its place
            start = safetensors.torch.load_file(self._path(args, state))["state"]
        self.start = processes.from_each(start)[0]
        torch.set_rng_state(self.start)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if processes.is_main_process():
            safetensors.torch.save_file({"state": self.start}, self._path(args, state))

    def _path(self, args: Any, state: Any) -> Path:
        return Path(args.output_dir, f"checkpoint-{state.global_step}", "epoch_start.safetensors")


class _Checkpoints(transformers.TrainerCallback):
    """Asks for one by the clock, and removes the one before only when the new one is whole."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.saved = folder, time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        waited = processes.mean(torch.tensor(time.monotonic() - self.saved, device=args.device))  # so that all agree
        # Not at an epoch's end: on resuming there, Trainer would undo what _SameOrder does.
        due = state.global_step < state.max_steps and state.epoch % 1 > 0 and float(waited) >= SECONDS
        control.should_save = due and self._has_room(kwargs["model"])

    def _has_room(self, model: Any) -> bool:
        needed = 4 * sum(parameter.nbytes for parameter in model.parameters())  # Adam's two moments, and some to spare
        if processes.from_each(not processes.is_main_process() or shutil.disk_usage(_root()).free >= needed)[0]:
            return True
        if processes.is_main_process():
            progress.notice(f"No room for a checkpoint in {_root()}. Free {needed / 1e9:.1f} GB, or set RECIPES_CACHE.")
        self.saved = time.monotonic()
        return False

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        processes.wait_for_all()
        if processes.is_main_process():
            new = self.folder / f"checkpoint-{state.global_step}"
            # Trainer saves an old model's weights under their old names, such as gamma, and skips those on resuming.
            # The copies are for weights that are tied, or views of a larger tensor, which safetensors refuses.
            weights = {k: v.to("cpu", copy=True).contiguous() for k, v in kwargs["model"].state_dict().items()}
            safetensors.torch.save_file(weights, new / "model.safetensors", {"format": "pt"})
            for path in new.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            (new / _WHOLE).touch()
            for old in set(self.folder.glob("checkpoint-*")) - {new}:
                (old / _WHOLE).unlink(missing_ok=True)
                shutil.rmtree(old, ignore_errors=True)
        self.saved = time.monotonic()
