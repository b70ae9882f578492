"""Character offsets for the tokenizers that are written in Python and give none, such as those of Japanese BERTs.

The code in ``out/README.md`` has a copy of these functions' source, so they use only the names that it imports too.
"""

import re
import unicodedata
from types import SimpleNamespace
from typing import Any


def find_pieces(tokenizer: Any, text: str | list[str]) -> list[tuple[int, tuple[int, int]]]:
    """The id and the characters of each piece. A list of words counts as those words with a space between them."""
    if not isinstance(text, str):
        found, start = [], 0
        for word in text:
            found += [(i, (start, start + len(word))) for i in tokenizer.encode(word, add_special_tokens=False)]
            start += len(word) + 1
        return found

    def plain(signs: str) -> str:  # without what a tokenizer may change: case, width, accents and spaces
        signs = unicodedata.normalize("NFKD", signs).casefold()
        return "".join(x for x in signs if unicodedata.category(x)[0] not in "CZ" and not unicodedata.combining(x))

    letters = "".join(map(plain, text))
    places = [i for i, sign in enumerate(text) for _ in plain(sign)] + [len(text)]
    pieces, starts, at = tokenizer.tokenize(text), [], 0
    for piece in pieces:
        spelt = plain(re.sub(r"^##(?=.)|\u2581|(?<=.)@@$|</w>$", "", piece))
        start = letters.find(spelt, at, at + len(spelt) + 100)  # it may follow an unknown word
        starts.append(places[max(at, start)])
        at = start + len(spelt) if start >= 0 else min(at + (piece == tokenizer.unk_token), len(letters))
    spans = zip(starts, [*starts[1:], len(text)], strict=False)
    return list(zip(tokenizer.convert_tokens_to_ids(pieces), spans, strict=True))


def locate(tokenizer: Any, *texts: str | list[str]) -> SimpleNamespace:
    """A text or a pair, uncut, with the fields of an Encoding of the library tokenizers."""
    pieces = [find_pieces(tokenizer, text) for text in texts]
    blanks = [[-1 - part] * len(own) for part, own in enumerate(pieces)]  # to see where the special tokens go
    form = tokenizer.prepare_for_model(*blanks, return_token_type_ids=True, verbose=False)
    parts, left = [-1 - i if i < 0 else None for i in form["input_ids"]], [iter(own) for own in pieces]
    filled = [next(left[-1 - i]) if i < 0 else (i, (0, 0)) for i in form["input_ids"]]
    ids, offsets = [i for i, _ in filled], [span for _, span in filled]
    return SimpleNamespace(ids=ids, type_ids=form["token_type_ids"], sequence_ids=parts, offsets=offsets)
