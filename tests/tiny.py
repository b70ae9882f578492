"""Small real models and inputs, made offline."""

import re
from functools import cache

import numpy as np
import torch
import transformers

import recipes
from recipes.runtime import open_session

WIDTH, LAYERS = 32, 2


@cache
def vocabulary():
    texts = [text for rows in recipes.load_data("sample").values() for text in rows[:]["text"]]
    words = sorted({word for text in texts for word in re.findall(r"\w+|\S", text.lower())})
    return {token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}


def make_tokenizer(**options):
    return transformers.BertTokenizer(vocab=vocabulary(), **options)


def make_model(kind, head="SequenceClassification", **changes):
    """A random model whose weights are large enough, and whose biases and norms varied enough, to matter."""
    defaults = transformers.AutoConfig.for_model(kind)
    sizes = {
        "vocab_size": len(vocabulary()),
        "hidden_size": WIDTH,
        "embedding_size": WIDTH,
        "pooler_hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "intermediate_size": 64,
        "hidden_dim": 64,
        "max_position_embeddings": 514 if "roberta" in kind or kind in ("camembert", "mpnet") else 512,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], 2),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], 3),
    }
    settings = {name: value for name, value in sizes.items() if hasattr(defaults, name)} | changes
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def make_batch(batch, length, padded=True):
    """Random pairs of segments; with ``padded``, the rows have different lengths."""
    rng = np.random.default_rng(batch * length)
    ends = rng.integers(1, length + 1, (batch, 1)) if padded else np.full((batch, 1), length)
    mask = (np.arange(length) < ends).astype(np.int64)
    return {
        "input_ids": rng.integers(5, len(vocabulary()), (batch, length)) * mask,
        "token_type_ids": (np.arange(length) >= ends // 2) * mask,
        "attention_mask": mask,
    }


def run_onnx(path, batch):
    session = open_session(path)
    return session.run(None, {x.name: batch[x.name] for x in session.get_inputs()})[0]


def both(model, path, batch):
    """The first output from the file and from PyTorch, given the same inputs by name."""
    names = [x.name for x in open_session(path).get_inputs()]
    with torch.no_grad():
        return run_onnx(path, batch), model(**{name: torch.from_numpy(batch[name]) for name in names})[0].numpy()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def amplify(model, factor=1000.0, layer=0):
    """Make one feed-forward channel of a ReLU BERT ``factor`` times louder, and the next weights as much quieter."""
    block = model.bert.encoder.layer[layer]
    up, down = block.intermediate.dense, block.output.dense
    with torch.no_grad():
        channel = up.bias.argmax()
        up.weight[channel] *= factor
        up.bias[channel] *= factor
        down.weight[:, channel] /= factor
    return model


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
