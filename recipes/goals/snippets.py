"""For each task, the code in ``out/README.md`` that takes the place of the user's own call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from recipes.tasks import ClassTask, Embedding, MultiLabel, QuestionAnswering, Regression, Reranking, Task
from recipes.tasks.token_classification import WORD, TokenClassification

_PREDICT = '''\
def predict(texts, batch_size={batch_size}):
    """{returns} for each {item}. Each is cut at {max_length} tokens."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    batches = [texts[start : start + batch_size] for start in range(0, len(texts), batch_size)]
    return np.concatenate([run(tokenize(batch))[0] for batch in batches])
'''
_CLASSIFY = '''
labels = {labels}


def classify(texts):
    """In place of transformers' pipeline("text-classification"): the best label, with its probability."""
    logits = predict(texts)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return [{{"label": labels[row.argmax()], "score": float(row.max() / row.sum())}} for row in odds]


print(classify({example}))
'''
_MULTI_LABEL = '''
labels = {labels}


def classify(texts, threshold={threshold}):
    """In place of transformers' pipeline("text-classification", top_k=None): the labels that reach the threshold."""
    probabilities = np.exp(-np.logaddexp(0, -predict(texts)))
    return [
        [{{"label": labels[i], "score": float(row[i])}} for i in np.argsort(-row) if row[i] >= threshold]
        for row in probabilities
    ]


print(classify({example}))
'''
_SCORE = '''

def score(texts):
    """One number for each{like}."""
    x = predict({prompted})[:, 0]
    return {activation}


print(score({example}))
'''
_RANK = '''\
def predict(pairs, batch_size=32):
    """In place of CrossEncoder.predict: a score for each (query, passage). Each is cut at {max_length} tokens."""
    pairs = [({prompt}query, passage) for query, passage in pairs]
    batches = [pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size)]
    x = np.concatenate([run(tokenize(batch))[0][:, 0] for batch in batches])
    return {activation}


def rank(query, passages):
    """In place of CrossEncoder.rank: the best passage first."""
    scores = predict([(query, passage) for passage in passages])
    return [{{"corpus_id": int(i), "score": float(scores[i])}} for i in np.argsort(-scores)]


print(rank("Who keeps bees?", ["Ada grows figs.", "Omar keeps bees."]))
'''
_ENCODE = '''\
def encode(texts, prompt={default}, batch_size={batch_size}):
    """In place of SentenceTransformer.encode: a vector for each text. Each is cut at {max_length} tokens."""
    if isinstance(texts, str):
        return encode([texts], prompt)[0]
    texts = [prompt + text for text in texts]
    batches = [texts[start : start + batch_size] for start in range(0, len(texts), batch_size)]
    return np.concatenate([run(tokenize(batch))[0] for batch in batches])


queries = encode(["Who keeps bees?"]{query})
documents = encode(["Ada grows figs.", "Omar keeps bees."]{document})
print(queries.shape, documents.shape)  # compare them by {similarity}
'''
_WINDOWS = '''\
tokenizer.no_truncation()
tokenizer.no_padding()


def windows(whole, part, stride):
    """The positions of each window's tokens, and where among them that part of the input is. Neighbours overlap."""
    inside = [i for i, own in enumerate(whole.sequence_ids) if own == part]
    if not inside:
        return
    before, after = list(range(inside[0])), list(range(inside[-1] + 1, len(whole)))
    room = {max_length} - len(before) - len(after)
    shared = min(stride, room // 2)
    for start in range(0, max(1, len(inside) - shared), room - shared):
        window = inside[start : start + room]
        kept = before + window + after
        ids, types = whole.ids, whole.type_ids
        columns = {{"input_ids": [[ids[i] for i in kept]], "token_type_ids": [[types[i] for i in kept]]}}
        outputs = run(columns | {{"attention_mask": [[1] * len(kept)]}})
        yield window, [output[0, len(before) : len(before) + len(window)] for output in outputs]


def softmax(x):
    odds = np.exp(x - x.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
'''
_ANSWER = '''

def answer(question, context):
    """In place of transformers' pipeline("question-answering"). The context may have any length."""
    asked = tokenizer.encode(question.strip(), add_special_tokens=False)
    asked.truncate({question_tokens})
    whole = tokenizer.post_process(asked, tokenizer.encode(context, add_special_tokens=False))
    best, found, offsets = -np.inf, {{"score": 0.0, "start": 0, "end": 0, "answer": ""}}, whole.offsets
    for window, (starts, ends) in windows(whole, 1, {stride}):
        lengths = np.arange(len(window)) - np.arange(len(window))[:, None]
        sums = np.where((lengths >= 0) & (lengths < {answer_tokens}), starts[:, None] + ends, -np.inf)
        first, last = np.unravel_index(sums.argmax(), sums.shape)
        if sums[first, last] > best:
            best, end = sums[first, last], offsets[window[last]][1]
            text = context[offsets[window[first]][0] : end].lstrip()
            score = float(softmax(starts)[first] * softmax(ends)[last])
            found = {{"score": score, "start": end - len(text), "end": end, "answer": text}}
    return found


print(answer("Who keeps bees?", "Ada grows figs, and Omar keeps bees."))
'''
_ENTITIES = '''

tags = {tags}
WORD = r"{word}"


def entities(text):
    """In place of transformers' pipeline("ner", aggregation_strategy="first"). The text may have any length."""
    whole, pieces = tokenizer.encode(text), {{}}
    for window, (logits,) in windows(whole, 0, {stride}):
        for i, (position, row) in enumerate(zip(window, softmax(logits))):
            margin = min(i, len(window) - 1 - i)  # a piece is read where it has the most text on both sides
            if margin > pieces.get(position, (-1,))[0]:
                pieces[position] = margin, position, row
    offsets = whole.offsets
    owners = {{at: piece for piece in reversed(pieces.values()) for at in range(*offsets[piece[1]])}}
    found, open_kind, taken = [], None, None
    for word in re.finditer(WORD, text):
        _, position, row = next((owners[at] for at in range(*word.span()) if at in owners), (0, None, None))
        place, _, kind = ("O" if row is None else tags[row.argmax()]).partition("-")
        if kind and kind == open_kind and (place in "IE" or (place == "B" and position == taken)):
            found[-1]["end"] = word.end()
            found[-1]["score"].append(row.max())
        elif kind:
            found.append({{"entity_group": kind, "score": [row.max()], "start": word.start(), "end": word.end()}})
        open_kind, taken = kind if place in "BI" else None, position
    return [one | {{"score": float(np.mean(one["score"])), "word": text[one["start"] : one["end"]]}} for one in found]


print(entities("Omar Haddad keeps bees in Lisbon."))
'''
_ACTIVATIONS = {"Identity": "x", "Sigmoid": "np.exp(-np.logaddexp(0, -x))", "Tanh": "np.tanh(x)"}


def snippet(task: Task, classes: Sequence[str], *, pairs: bool, batch_size: int, max_length: int) -> str:
    """Code that may call ``tokenize(texts)`` and ``run(columns)``."""
    sizes = {"batch_size": batch_size, "max_length": max_length}
    if isinstance(task, QuestionAnswering):
        question = min(task.question_tokens, (max_length - 3) // 2)
        settings = {"stride": task.stride, "question_tokens": question, "answer_tokens": task.answer_tokens}
        return (_WINDOWS + _ANSWER).format(**sizes, **settings)
    if isinstance(task, TokenClassification):
        return (_WINDOWS + _ENTITIES).format(**sizes, tags=_literal(list(task.tags)), word=WORD, stride=task.stride)
    if isinstance(task, Embedding):
        default = task.settings.default_prompt
        prompts = {"query": task.settings.query_prompt, "document": task.settings.document_prompt}
        asked = {name: f", prompt={_literal(prompt)}" * (prompt != default) for name, prompt in prompts.items()}
        return _ENCODE.format(**sizes, **asked, default=_literal(default), similarity=task.settings.similarity)
    example = '[("The first text.", "The second text.")]' if pairs else '["A text to try.", "And another."]'
    item = "(text, text) pair" if pairs else "text"
    if isinstance(task, ClassTask):
        use = (_MULTI_LABEL if isinstance(task, MultiLabel) else _CLASSIFY).format(
            labels=_literal(list(map(str, classes))), threshold=task.threshold or 0.5, example=example
        )
        return f"{_PREDICT.format(**sizes, returns='A row of logits', item=item)}\n{use}"
    assert isinstance(task, Regression | Reranking)
    activation, prompt = (
        _ACTIVATIONS[task.cross.activation],
        f"{_literal(task.cross.prompt)} + " * bool(task.cross.prompt),
    )
    if isinstance(task, Reranking):
        return _RANK.format(**sizes, prompt=prompt, activation=activation)
    like = ", as CrossEncoder.predict gives it" if activation != "x" or prompt else ""
    prompted = f"[({prompt}first, second) for first, second in texts]" if prompt and pairs else "texts"
    fields = {"like": like, "prompted": prompted, "activation": activation, "example": example}
    return (_PREDICT + _SCORE).format(**sizes, **fields, returns="A row with one logit", item=item)


def _literal(value: Any) -> str:
    """As Python, and with nothing that could close the code block."""
    return repr(value).replace("`", r"\x60")
