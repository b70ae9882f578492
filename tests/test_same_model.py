"""The model that is measured is the user's: what it says about itself is honoured, or refused by name."""

import datasets
import numpy as np
import peft
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import WIDTH, make_batch, make_model, make_tokenizer, run_onnx

import recipes
from recipes import InputError
from recipes.models import find_encoder, load_checkpoint
from recipes.models.tokenization import token_limit
from recipes.tasks import find_task, names

BATCH = make_batch(3, 9)
FEED = {name: torch.from_numpy(ids) for name, ids in BATCH.items()}


class MeanScorer(transformers.BertPreTrainedModel):
    def __init__(self, config, wrap=lambda logits: logits):
        super().__init__(config)
        self.bert, self.head, self.wrap = transformers.BertModel(config), torch.nn.Linear(WIDTH, 2), wrap
        self.post_init()

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        states, mask = self.bert(input_ids, attention_mask, token_type_ids)[0], attention_mask[..., None]
        return self.wrap(self.head((states * mask).sum(1) / mask.sum(1)))


class Doubled(transformers.BertForSequenceClassification):
    def forward(self, **inputs):
        return {"logits": 2 * super().forward(**inputs).logits}


class LastToken(MeanScorer):
    def forward(self, input_ids, attention_mask):
        return self.head(self.bert(input_ids, attention_mask)[0][:, -1])


def save_with(model, folder, extra):
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(2) for name in extra}, path, {"format": "pt"})


@pytest.mark.parametrize("name", ["hidden.weight", "cls.weight", "classifier.dense.bias", "crf.transitions", "scale"])
def test_a_left_over_weight_is_refused(tmp_path, tokenizer, name):
    save_with(make_model("bert"), tmp_path, [name])
    with pytest.raises(InputError, match=f"left over.*{name}"):
        load_checkpoint(tmp_path, tokenizer)
    load_checkpoint(tmp_path, tokenizer, new_head=["a", "b"])


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("bert", ["cls.predictions.bias", "cls.predictions.transform.LayerNorm.gamma", "cls.seq_relationship.bias"]),
        ("bert", ["bert.embeddings.position_ids"]),
        ("roberta", ["roberta.pooler.dense.weight", "lm_head.dense.bias"]),
        ("distilbert", ["vocab_projector.bias"]),
        ("electra", ["discriminator_predictions.dense.bias"]),
    ],
)
def test_what_pre_training_leaves_over_is_harmless(tmp_path, tokenizer, kind, extra):
    save_with(make_model(kind), tmp_path, extra)
    load_checkpoint(tmp_path, tokenizer)
    load_checkpoint(tmp_path, tokenizer, task="embedding")


def test_the_folder_of_an_unknown_class_is_refused(tmp_path, tokenizer):
    Doubled(make_model("bert").config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="saved from Doubled"):
        load_checkpoint(tmp_path, tokenizer)


@pytest.mark.parametrize(
    ("head", "task", "name"),
    [("", None, "top.pt"), ("", "embedding", "linear.safetensors"), ("SequenceClassification", None, "head.bin")],
)
def test_a_head_in_a_file_of_its_own_is_refused_by_name(tmp_path, tokenizer, head, task, name):
    make_model("bert", head).save_pretrained(tmp_path)
    for each in ("training_args.bin", "optimizer.pt", "rng_state_0.pth"):
        (tmp_path / each).touch()
    load_checkpoint(tmp_path, tokenizer, task=None if head else "embedding")
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=f"has {name} beside"):
        load_checkpoint(tmp_path, tokenizer, task=task)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (None, x), lambda x: {"loss": None, "logits": x}])
def test_a_forward_of_ones_own_is_measured_whatever_it_returns(tokenizer, wrap):
    model = MeanScorer(make_model("bert").config).eval()
    expected, model.wrap = model(**FEED), wrap
    torch.testing.assert_close(load_checkpoint(model, tokenizer).model(**FEED, return_dict=True)["logits"], expected)
    assert not model._forward_hooks


def test_a_forward_that_names_no_inputs_gets_the_segments(tmp_path, tokenizer):
    model = Doubled(make_model("bert").config).eval()
    path = recipes.export_onnx(model, tmp_path / "model.onnx", tokenizer=tokenizer)
    np.testing.assert_allclose(run_onnx(path, BATCH), model(**FEED)["logits"].detach(), atol=1e-4)


def test_outputs_that_dont_fit_the_config_are_refused(tokenizer):
    with pytest.raises(InputError, match=r"config\.num_labels"):
        load_checkpoint(MeanScorer(make_model("bert", num_labels=3).config), tokenizer)


def test_a_hook_is_exported_even_if_made_up_inputs_dont_show_it(tmp_path):
    model, batch = make_model("bert"), make_batch(3, 9)
    batch["input_ids"][:, 1] = 4
    table = model.bert.embeddings.word_embeddings
    table.register_forward_hook(lambda layer, inputs, output: output * (inputs[0] != 4)[..., None])
    assert find_encoder(model) is None
    expected = model(**{name: torch.from_numpy(ids) for name, ids in batch.items()}).logits.detach()
    np.testing.assert_allclose(run_onnx(recipes.export_onnx(model, tmp_path / "a.onnx"), batch), expected, atol=1e-4)


def test_padding_moves_to_the_right_unless_the_model_needs_it_on_the_left(tmp_path):
    model, left = make_model("bert"), make_tokenizer(padding_side="left")
    checkpoint = load_checkpoint(model, left)
    checkpoint.tokenizer.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).padding_side == "right"
    assert "padding_side" in checkpoint.notes[0] and left.padding_side == "left"
    assert load_checkpoint(LastToken(model.config), left).tokenizer.padding_side == "left"


@pytest.mark.parametrize("keys", [(1, 2, 3), (-1, 0, 1), (2, 10, 30), ("0", "1", "2")])
def test_classes_are_named_in_the_order_of_their_keys(tokenizer, keys):
    model = make_model("bert", num_labels=3)
    model.config.id2label = dict(reversed(list(zip(keys, "abc", strict=True))))
    assert load_checkpoint(model, tokenizer).model.config.id2label == dict(enumerate("abc"))
    assert names.model_classes(model.config) == names.model_classes(model.config, model.config.id2label) == list("abc")


@pytest.mark.parametrize(("classes", "labels"), [("aab", "aab"), ("aab", [0, 1, 2]), ("Aab", "Aab")])
def test_classes_with_like_names_keep_their_columns(classes, labels):
    rows = datasets.Dataset.from_dict({"text": ["x"] * 3, "label": list(labels)})
    task = find_task(transformers.BertConfig(id2label=dict(enumerate(classes))), rows)
    assert task.score(np.eye(3), task.labels(rows))["accuracy"] == 1


def test_matching_names_takes_linear_time(monkeypatch):
    classes, calls, plain = [f"class {i}" for i in range(5000)], [], names.plain
    monkeypatch.setattr(names, "plain", lambda name: calls.append(name) or plain(name))
    rows = datasets.Dataset.from_dict({"text": classes, "label": [name.upper() for name in classes]})
    task = find_task(transformers.BertConfig(id2label=dict(enumerate(classes))), rows)
    assert np.take(task.columns, task.labels(rows)).tolist() == list(range(5000)) and len(calls) < 30 * 5000


@pytest.mark.parametrize(
    ("head", "problem"),
    [("SequenceClassification", "regression"), ("TokenClassification", "multi_label_classification")],
)
def test_a_problem_type_that_no_task_scores_is_refused(tokenizer, head, problem):
    with pytest.raises(InputError, match=f"problem_type='{problem}' and 3 outputs"):
        recipes.evaluate(make_model("bert", head, num_labels=3, problem_type=problem), "sample", tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["xmod", "data2vec-text", "ibert", "luke", "esm", "mpnet", "bert", "electra"])
def test_the_length_limit_is_the_most_that_the_model_can_read(kind):
    more = {"xmod": {"default_language": "en_XX"}, "luke": {"entity_vocab_size": 4}}.get(kind, {})
    model = make_model(kind, max_position_embeddings=40, pad_token_id=1, **more)
    limit = token_limit(model.config)
    model(torch.full((1, limit), 7))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 7))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("albert", "spiece.model"), ("xlm-roberta", "sentencepiece.bpe.model"), ("deberta-v2", "spm.model")],
)
def test_a_sentencepiece_model_is_enough_for_a_tokenizer(tmp_path, sample, kind, name):
    texts = [text.lower() for text in sample["train"][:]["text"]]
    make_model(kind).save_pretrained(tmp_path)
    special = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": ["[CLS]", "[SEP]", "[MASK]"]}
    with (tmp_path / name).open("wb") as file:
        options = {"model_writer": file, "vocab_size": 100, "minloglevel": 2, **({} if "roberta" in kind else special)}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), **options)
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / name)).encode(texts[0], out_type=str)
    assert load_checkpoint(tmp_path).tokenizer.tokenize(texts[0]) == expected


def save_adapter(folder, added=0, **options):
    make_model("bert", head="").save_pretrained(folder / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "base")
    (tokenizer := make_tokenizer()).add_tokens([f"<{i}>" for i in range(added)])
    model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, **options))
    model.save_pretrained(folder / "adapter")
    tokenizer.save_pretrained(folder / "adapter")
    return model.eval(), tokenizer


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"added": 2},
        {"added": 2, "target_modules": ["query", "word_embeddings"]},
        {"added": 2, "modules_to_save": ["word_embeddings"]},
        {"added": 2, "trainable_token_indices": {"word_embeddings": [7]}},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_equals_pefts_own_output(tmp_path, options, with_config):
    model, tokenizer = save_adapter(tmp_path, **options)
    if with_config:
        model.config.save_pretrained(tmp_path / "adapter")
    ids = torch.tensor([[2, 7, len(tokenizer) - 1, 3]])
    for checkpoint in (load_checkpoint(tmp_path / "adapter"), load_checkpoint(model, tokenizer)):
        torch.testing.assert_close(checkpoint.model(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_an_adapter_for_another_revision_needs_that_revision(tmp_path):
    save_adapter(tmp_path, revision="v1")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"revision 'v1'.*base_model="):
        load_checkpoint(tmp_path / "adapter")
    load_checkpoint(tmp_path / "adapter", base_model=moved)


def test_the_goal_size_refuses_a_hook_that_its_file_would_lose(tokenizer, tmp_path):
    model = make_model("bert")
    model.classifier.register_forward_hook(lambda module, inputs, logits: -logits)
    with pytest.raises(recipes.InputError, match="a hook on classifier"):
        recipes.compress(model, "sample", "size", tokenizer=tokenizer, out=tmp_path / "out")
