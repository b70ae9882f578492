"""The ``README.md`` in ``out``: the report, and the few lines that run the model."""

from __future__ import annotations

from collections.abc import Sequence

from recipes.measure import Report, render

_PAGE = '''\
# Compressed model

{table}

## Run it

After `pip install onnxruntime {library}`, in this folder:

```python
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime sends usage data unless this is set first

import numpy as np
import onnxruntime
{load}
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


def predict(texts, batch_size={batch_size}):
    """{returns} for each {item}. Each is cut at {max_length} tokens."""
    logits = []
    for start in range(0, len(texts), batch_size):
{encode}
        feed = {{x.name: np.array(columns[x.name], dtype=np.int64) for x in session.get_inputs()}}
        logits.append(session.run(["logits"], feed)[0])
    return np.concatenate(logits)


{use}
```

The report's scores were measured with `batch_size={batch_size}`.
'''
# The import and the encoding step, with a tokenizer.json and, for the few tokenizers that have none, without.
_TOKENIZERS = (
    'from tokenizers import Tokenizer\n\ntokenizer = Tokenizer.from_file("tokenizer.json")',
    """\
        batch = tokenizer.encode_batch(texts[start : start + batch_size])
        columns = {
            "input_ids": [row.ids for row in batch],
            "attention_mask": [row.attention_mask for row in batch],
            "token_type_ids": [row.type_ids for row in batch],
        }""",
)
_TRANSFORMERS = (
    'from transformers import AutoTokenizer\n\ntokenizer = AutoTokenizer.from_pretrained(".")',
    "        columns = tokenizer(texts[start : start + batch_size], padding=True, truncation=True)",
)


def readme(report: Report, *, pairs: bool, classes: Sequence[str]) -> str:
    """``classes`` names the logits' columns, and is empty for a regression."""
    light = "tokenizer.json" in report.files
    load, encode = _TOKENIZERS if light else _TRANSFORMERS
    example = '[("The first text.", "The second text.")]' if pairs else '["A text to try.", "And another."]'
    use = f"print(predict({example})[:, 0])"
    if classes:
        names = repr([str(name) for name in classes]).replace("`", r"\x60")  # a name can't close the code block
        use = f"labels = {names}\nprint([labels[i] for i in predict({example}).argmax(axis=1)])"
    return _PAGE.format(
        table=render.markdown(report),
        library="tokenizers" if light else "transformers",
        load=load,
        encode=encode,
        batch_size=report.batch_size,
        max_length=report.max_length,
        returns="A row of logits" if classes else "A row with one score",
        item="(text, text) pair" if pairs else "text",
        use=use,
    )
