"""The ``README.md`` in ``out``: a model card with the report, and the few lines that run the model."""

from __future__ import annotations

from collections.abc import Sequence

from huggingface_hub import ModelCardData

from recipes.errors import printable
from recipes.goals.snippets import snippet
from recipes.goals.tool_snippets import usages
from recipes.goals.tools import JS_GRAPH
from recipes.measure import Report, render
from recipes.tasks import Classification, QuestionAnswering, Regression, Task, TokenClassification

_PAGE = """\
---
{metadata}
---
# Compressed model

{table}

{first}## Run it

After `pip install "onnxruntime>=1.21" {library}`, in this folder:

```python
import os
{imports}
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime sends usage data unless this is set first

import numpy as np
import onnxruntime
{load}
if [int(number) for number in onnxruntime.__version__.split(".")[:2]] < [1, 21]:
    raise RuntimeError("onnxruntime before 1.21 gets padded batches wrong. Run: pip install -U onnxruntime")
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


def run(columns):
    return session.run(None, {{x.name: np.array(columns[x.name], dtype=np.int64) for x in session.get_inputs()}})


{use}```

The report's scores were measured with `batch_size={batch_size}`.
{tools}{demo}{provenance}"""
_DEMO = """
## Try it in a browser

With `compression-recipes` installed, `recipes demo .` serves a page that runs the model in the browser.
"""
_TOOL = """
## With {tool}

After `{install}`, in this folder:

```{language}
{code}
```
"""
_PIPELINE_TAGS = {  # the hub's names; any other task is text-classification
    "question-answering": "question-answering",
    "token-classification": "token-classification",
    "embedding": "sentence-similarity",
    "reranking": "text-ranking",
}
_UNPACK = """\
## Load it in PyTorch

`model.h5` is the smaller file, and all that `recipes.load` needs. With `compression-recipes` installed,
in this folder:

```python
import recipes

model = recipes.load("model.h5")  # a torch module, called like the original
```

"""
# The import and the encoding step, with a tokenizer.json and, for the few tokenizers that have none, without.
_TOKENIZERS = (
    'from tokenizers import Tokenizer\n\ntokenizer = Tokenizer.from_file("tokenizer.json")',
    """\
def tokenize(texts):
    batch = tokenizer.encode_batch(texts)
    return {
        "input_ids": [row.ids for row in batch],
        "attention_mask": [row.attention_mask for row in batch],
        "token_type_ids": [row.type_ids for row in batch],
    }
""",
)
_TRANSFORMERS = (
    'from transformers import AutoTokenizer\n\ntokenizer = AutoTokenizer.from_pretrained(".")',
    "def tokenize(texts):\n    return tokenizer(texts, padding=True, truncation=True, return_attention_mask=True)\n",
)
_OFFSET_IMPORTS = "import re\nimport unicodedata\nfrom types import SimpleNamespace\nfrom typing import Any\n"


def readme(report: Report, *, pairs: bool, classes: Sequence[str], task: Task | None = None) -> str:
    """``classes`` names a classifier's logits. With no ``task`` it is a plain one, or without classes a regressor."""
    light = "tokenizer.json" in report.files
    load, tokenize = _TOKENIZERS if light else _TRANSFORMERS
    task = task or (
        Classification((), (), tuple(classes), tuple(range(len(classes)))) if classes else Regression((), ())
    )
    use = snippet(task, classes, pairs=pairs, batch_size=report.batch_size, max_length=report.max_length, light=light)
    imports = "import re\n" if isinstance(task, TokenClassification) else ""
    windowed = isinstance(task, QuestionAnswering | TokenClassification)
    if windowed and not light:
        imports = _OFFSET_IMPORTS
    sentencepiece = any(name.endswith((".model", ".spm")) for name in report.files)
    small = report.goal == "size"
    page = _PAGE.format(
        metadata=_metadata(report, task),
        tools="".join(_TOOL.format(**usage._asdict()) for usage in usages(report, task, pairs)),
        demo=_DEMO * (light and "model.onnx.data" not in report.files),
        provenance=render.provenance(report),
        first=_UNPACK * small,
        batch_size=report.batch_size,
        table=printable(render.markdown(report)).replace("\t", r"\t"),
        library="tokenizers" if light else "transformers" + " sentencepiece protobuf" * sentencepiece,
        imports=imports,
        load=load,
        use=use if windowed else f"{tokenize}\n\n{use}",
    )
    return page.rpartition("\n## Run it\n")[0] if small and not report.graph else page


def _metadata(report: Report, task: Task) -> str:
    """What the Hugging Face hub reads from the top of a model card."""
    tags = {"onnx": "model.onnx", "sentence-transformers": "modules.json", "transformers.js": JS_GRAPH}
    repository = (report.provenance or {}).get("original", {}).get("repository")
    return ModelCardData(
        pipeline_tag=_PIPELINE_TAGS.get(task.name, "text-classification"),
        library_name="sentence-transformers" if "modules.json" in report.files else None,
        tags=["compression-recipes", *(tag for tag, name in tags.items() if name in report.files)],
        base_model=repository,
        base_model_relation=repository and ("finetune" if "pruned.h5" in report.files else "quantized"),
    ).to_yaml()
