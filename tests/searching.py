"""Models for the tests of the goals ``speed`` and ``size``, on which a sound method and a broken one differ."""

from pathlib import Path

import torch
from sentence_transformers.sentence_transformer import modules
from test_embedding import save_embedder
from tiny import WIDTH, make_model, relative_error, run_onnx

from recipes.models import find_encoder, input_names, load_checkpoint

MINUTES = 0.4  # enough for a trial or two of speed, and for every stage of size
NEURONS = 4096
TASKS = ["embedding", "dense embedding", "reranking", "question answering", "regression", "multi-label", "tags"]


def redundant(model):
    """Hide each layer's feed-forward neurons among loud ones that nothing reads. The outputs stay as they are.

    Pruning that ranks by what the outputs depend on loses nothing. Pruning at random or by magnitude loses nearly all.
    """
    generator = torch.Generator().manual_seed(0)
    for block in find_encoder(model).blocks:
        up, down = block.up, block.down
        places = torch.randperm(NEURONS, generator=generator)[: up.out_features]
        weights = torch.randn(NEURONS, WIDTH, generator=generator) * up.weight.std().item()
        up.weight.data = weights.index_copy(0, places, up.weight.data)
        up.bias.data = torch.zeros(NEURONS).index_copy(0, places, up.bias.data)
        down.weight.data = torch.zeros(WIDTH, NEURONS).index_copy(1, places, down.weight.data)
        up.out_features = down.in_features = NEURONS
    for config in (model.config, model.base_model.config):
        setattr(config, "hidden_dim" if hasattr(config, "hidden_dim") else "intermediate_size", NEURONS)
    return model


def task_case(name, sample, folder):
    """A model for this task, and its rows."""
    texts = sample["train"][:]["text"]
    rows = texts
    if name == "embedding":
        model = load_checkpoint(save_embedder(folder, "distilbert", steps=[modules.Normalize()])).model
    elif name == "dense embedding":
        model = load_checkpoint(save_embedder(folder, "roberta", ("cls", "max"), [modules.Dense(2 * WIDTH, 24)])).model
    elif name == "reranking":
        rows = [{"query": texts[i // 3], "passage": texts[i], "relevance": i % 3} for i in range(300)]
        model, rows = make_model("bert", num_labels=1), [*rows, *(row | {"query": f"a {row['query']}"} for row in rows)]
    elif name == "question answering":
        rows = [{"question": a, "context": b} for a, b in zip(texts[:200], texts[100:], strict=True)]
        model = make_model("distilbert", "QuestionAnswering")
    elif name == "regression":
        model = make_model("roberta", num_labels=1)
    elif name == "multi-label":
        model = make_model("distilbert", num_labels=3, problem_type="multi_label_classification")
    else:
        model = make_model("roberta", "TokenClassification", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    return redundant(model), rows


def output_error(original, result, tokenizer, sample):
    """How far a model's or an ONNX file's first output is from the original's on new text, over its spread there."""
    feed = dict(tokenizer(sample["validation"][:]["text"], padding=True, return_tensors="np"))
    feed = {name: feed[name] for name in input_names(original, tokenizer)}

    def first_output(model):
        if isinstance(model, Path):
            return run_onnx(model, feed)
        with torch.no_grad():
            outputs = model(**{name: torch.from_numpy(ids) for name, ids in feed.items()}, return_dict=True)
        return next(
            outputs[name] for name in ("sentence_embedding", "logits", "start_logits") if name in outputs
        ).numpy()

    wanted, found = first_output(original), first_output(result)
    if wanted.shape[1] == feed["input_ids"].shape[1]:  # a value for each token, of which padding's mean nothing
        wanted, found = (each[feed["attention_mask"] > 0] for each in (wanted, found))
    return relative_error(found - wanted.mean(0), wanted - wanted.mean(0))


def chosen(report):
    (one,) = (one for one in report.candidates if one["chosen"])
    return one


def says(report, words):
    return words in " ".join(report.notes)


def unlike_the_sample():
    """Training rows that show next to nothing of what a model of the sample's sentiment does."""
    words = ["the", "of", "a", ","]
    return [" ".join(words[number >> shift & 3] for shift in range(0, 12, 2)) for number in range(0, 4096, 7)]
