"""Launched by test_scale_out.py as ``launched.py MODEL FOLDER TOTAL_BATCH_SIZE``. Each process records its results."""

import os
import sys
from functools import partialmethod
from pathlib import Path
from unittest import mock

import torch

import recipes
from recipes import files, machine
from recipes.models import load_checkpoint
from recipes.prune import prune_model
from recipes.quantize import LSQ, DiffQuantizer, distil_quantized
from recipes.training import Examples, resuming


def rows():
    return recipes.load_data("sample")["train"].take(96)


def movement(model, batch_size, out=None):
    settings = {"steps": 16, "learning_rate": 1e-3, "calibration_tokens": 1000}
    # With its default epsilon, Adam turns the rounding of a gradient near zero into a visible step, and two processes
    # round differently from one.
    with mock.patch("torch.optim.Adam.__init__", partialmethod(torch.optim.Adam.__init__, eps=1e-6)):
        return prune_model(model, rows(), 0.3, method="movement", batch_size=batch_size, out=out, **settings).model


def fine_tuning(model, batch_size, out=None):
    return recipes.fine_tune(model, rows(), epochs=3, learning_rate=1e-3, batch_size=batch_size, out=out).model


def quantized(kind, model, batch_size, **settings):
    dense, quantizer = load_checkpoint(model), kind(load_checkpoint(model).model, min_size=0)
    distil_quantized(quantizer, dense.model, Examples.of(dense, rows()), 16, batch_size=batch_size, **settings)
    return quantizer.model


def lsq(model, batch_size, out=None):
    return quantized(LSQ, model, batch_size)


def diffq(model, batch_size, out=None):
    return quantized(DiffQuantizer, model, batch_size, penalty=1)


RUNS = {run.__name__: run for run in (movement, fine_tuning, lsq, diffq)}

if __name__ == "__main__":
    model, folder, batch_size = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) // int(os.environ["WORLD_SIZE"])
    machine.cpu_features = list  # so, float32
    resuming.SECONDS, staging, written = 0, files.staging, []
    files.staging = lambda out: written.append(out.name) or staging(out)
    if "STOP_AT" in os.environ:
        save = resuming._Checkpoints.on_save

        def die(self, args, state, *rest, **more):
            if state.global_step == int(os.environ["STOP_AT"]):
                os._exit(9)
            save(self, args, state, *rest, **more)

        resuming._Checkpoints.on_save = die
    found = {name: run(model, batch_size, folder / name).state_dict() for name, run in RUNS.items()}
    torch.save(found | {"written": written}, folder / f"{os.environ['RANK']}.pt")
