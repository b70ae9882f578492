# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# /// script
# requires-python = ">=3.11"
# dependencies = ["huggingface-hub>=1.5", "numpy>=1.26", "onnxruntime>=1.23", "tokenizers>=0.22"]
# ///

# %% [markdown]
# # Serve an ONNX model without PyTorch
#
#     python serve_onnx.py FOLDER --data texts.csv
#
# `FOLDER` holds `model.onnx` and the tokenizer's files, as the ONNX recipes and `recipes compress` write them. With no
# arguments, an ONNX export of all-MiniLM-L6-v2 is downloaded. A batch is padded to its longest text, so sorting by
# length saves work. Give each server process its own cores: threads that share a core slow each other down. With
# dynamic int8, the texts in a batch share an activation scale, so their outputs depend slightly on one another.

# %%
import argparse
import csv
import json
import os
import random
import sys
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # this must come before the import

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession, SessionOptions
from tokenizers import Tokenizer

SENTENCES = ["It is a wonderful film.", "The plot is dull.", "I would see it again, if only for the music."]
SAMPLE = [" ".join(SENTENCES[(i + j) % 3] for j in range(1 + i * 7 % 11)) for i in range(128)]  # short and long


# %%
def load(model: Path, tokenizer_folder: Path, threads: int) -> tuple[InferenceSession, Tokenizer]:
    options = SessionOptions()
    options.intra_op_num_threads = threads  # the default counts the host's cores, and not a container's
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave their cores to others
    settings = json.loads((tokenizer_folder / "tokenizer_config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    tokenizer.enable_truncation(min(settings.get("model_max_length", 512), 512))
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(settings["pad_token"]), pad_token=settings["pad_token"])
    return InferenceSession(model, options, providers=["CPUExecutionProvider"]), tokenizer


def predict(
    session: InferenceSession, tokenizer: Tokenizer, texts: list[str], batch_size: int = 16, sort: bool = True
) -> list[np.ndarray]:
    """The model's first output for each text, in the order given. An output for each token comes without padding."""
    order = sorted(range(len(texts)), key=lambda i: len(texts[i]) if sort else i)  # characters stand in for tokens
    results = {}
    for start in range(0, len(texts), batch_size):
        rows = order[start : start + batch_size]
        batch = tokenizer.encode_batch([texts[i] for i in rows])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        feed = {
            x.name: np.array([getattr(row, fields[x.name]) for row in batch], np.int64) for x in session.get_inputs()
        }
        for i, row, output in zip(rows, batch, session.run(None, feed)[0], strict=True):
            results[i] = output[: sum(row.attention_mask)] if output.ndim == 2 else output
    return [results[i] for i in range(len(texts))]


# %%
def main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(description="Serve an ONNX model without PyTorch.")
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--data", help="a UTF-8 CSV file with a column named text")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args(argv)
    texts = SAMPLE
    if args.data:
        with open(args.data, encoding="utf-8-sig", newline="") as file:
            csv.field_size_limit(2**31 - 1)
            rows = list(csv.DictReader(file, restval=""))
        if not rows or any("text" not in row or None in row for row in rows):  # None is the key of surplus cells
            parser.error(f"{args.data} must have a column named text, and quotes around any text with a comma.")
        texts = [row["text"] for row in random.Random(0).sample(rows, min(len(rows), 512))]
    if args.folder is None:
        names = "onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"
        model, tokenizer_file, _ = (Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in names)
        args.folder = tokenizer_file.parent
    elif not (model := args.folder / "model.onnx").is_file():
        parser.error(f"There is no {model}. Make one with onnx_int8.py.")

    def run(what: str, threads: int, batch_size: int, sort: bool) -> np.ndarray:
        session, tokenizer = load(model, args.folder, threads)
        predict(session, tokenizer, texts[:batch_size])  # the first call is slow
        started = time.perf_counter()
        outputs = predict(session, tokenizer, texts, batch_size, sort)
        print(f"{what}, threads={threads}: {len(texts) / (time.perf_counter() - started):.0f} texts a second.")
        return np.concatenate(outputs, axis=None)

    run("One at a time", 1, 1, sort=False)
    alone = run("One at a time", args.threads, 1, sort=False)
    run("Before: batches as they come", args.threads, 16, sort=False)
    batched = run("After: batches sorted by length", args.threads, 16, sort=True)
    error = np.linalg.norm(batched - alone) / np.linalg.norm(alone)
    print(f"The outputs in batches differ from those of single texts by {error:.1%}.")
    if not error < 0.2:
        sys.exit("That is too much. Check that the model takes attention_mask, or serve it with batch_size=1.")


if __name__ == "__main__":
    main([] if "get_ipython" in globals() else None)  # in a notebook, put your arguments in this list
