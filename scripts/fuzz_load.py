"""Fuzz recipes.load with atheris, which is not in the lock file (`pip install atheris`). Linux only.

    python scripts/fuzz_load.py -max_total_time=180 -timeout=20 -artifact_prefix=out/

An input seeds the choice of a good file and of changes to its bytes, its datasets or its metadata. Our own files then
get a right checksum again, or nothing behind it would be tried. Anything but a model or an InputError is a finding:
pass the file that atheris writes as the only argument to repeat it.
"""

import contextlib
import hashlib
import json
import random
import resource
import struct
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import Any

import atheris
import h5py
import numpy as np
import torch
import transformers

with atheris.instrument_imports(include=["recipes"], enable_loader_override=False):
    import recipes.storage

sys.path.append(str(Path(__file__).parents[1] / "notebooks" / "benchmarks"))
import tutorial_layout

MEMORY = 2 * 2**30  # bytes of address space, beyond what the imports took
NUMBERS = [0, 1, -1, 2, 255, 256, 9999, 2**16, 2**24, 2**31 - 1, 2**40, 2**63 - 1]
ODD = [*NUMBERS, 10**30, 0.5, float("nan"), None, True, "", "int8", "bool", "csr", "entropy", "BertModel", [], [0], {}]


def good_files(folder: Path) -> tuple[Any, list[bytes]]:
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 16, "num_attention_heads": 1, "max_position_embeddings": 16}
    model = transformers.DistilBertModel(transformers.DistilBertConfig(n_layers=1, hidden_dim=1024, **sizes)).eval()
    for weight in model.transformer.parameters():
        weight.data *= torch.rand_like(weight) < 0.02
    recipes.save(model, folder / "0.h5", int8=True, embeddings="int8")
    recipes.save(model, folder / "1.h5", codec="csr", embeddings="float16")
    recipes.save(model, folder / "2.h5")
    tutorial_layout.write(tutorial_layout.quantize(model), folder / "3.h5")
    return model, [path.read_bytes() for path in sorted(folder.iterdir())]


def change_bytes(path: Path, rng: random.Random) -> None:
    raw = bytearray(path.read_bytes())
    used = np.flatnonzero(np.frombuffer(raw, np.uint8))  # most of a small file is padding
    for _ in range(rng.choice([1, 2, 8])):
        raw[min(rng.choice(used) + rng.randrange(4), len(raw) - 1)] = rng.choice([0, 1, 255, rng.randrange(256)])
    path.write_bytes(raw)


def change_dataset(path: Path, rng: random.Random) -> None:
    with h5py.File(path, "a") as file, np.errstate(all="ignore"):
        name = rng.choice(sorted(file, key=lambda name: name.endswith(":values"))[: rng.choice([20, 999])])
        array = file.pop(name)[...]
        spiked = array.copy()
        spiked.flat[[rng.randrange(array.size)] if array.size else []] = np.array(rng.choice(NUMBERS)).astype(
            array.dtype
        )
        retyped = array.astype(rng.choice(["i1", "u1", "i4", "u8", "f2", "f8", ">f4"]))
        changed = rng.choice(
            [spiked, spiked, spiked, retyped, array[:-1], array[None], array[::-1], 0 * array, 1, None]
        )
        if changed is not None:
            file[name] = changed


def change_metadata(path: Path, rng: random.Random) -> None:
    with h5py.File(path, "a") as file:
        if "manifest" not in file:
            file.attrs[rng.choice(list(file.attrs))] = rng.choice([*NUMBERS, "text", (1, 2, 3), (2**31, 16), 1e300])
            return
        manifest = inner = json.loads(file.pop("manifest")[...].tobytes())
        while True:
            key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            if not (inner[key] and isinstance(inner[key], dict | list) and rng.random() < 0.9):
                break
            inner = inner[key]
        inner[key] = rng.choice(ODD)
        if rng.random() < 0.1:
            del inner[key]
        file["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)


def reseal(path: Path) -> None:
    raw = path.read_bytes()
    header = struct.pack("<8sIQ32s", b"\x89RECIPES", 1, len(raw), hashlib.sha256(raw[512:]).digest())
    path.write_bytes(header.ljust(512, b"\0") + raw[512:])


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        model, files = good_files(Path(folder))
        path = Path(folder, "fuzzed.h5")

        def one_input(data: bytes) -> None:
            rng = random.Random(zlib.crc32(data))
            original = rng.choice([*files, files[-1], files[-1]])  # the tutorial's layout has no checksum to shield it
            path.write_bytes(original)
            rng.choice([change_bytes, change_bytes, change_dataset, change_metadata])(path, rng)
            ours = original is not files[-1]
            if ours:
                reseal(path)
            with contextlib.suppress(recipes.InputError):
                recipes.load(path, into=None if ours and rng.random() < 0.7 else model)

        taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (taken + MEMORY, taken + MEMORY))
        atheris.Setup(sys.argv, one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
