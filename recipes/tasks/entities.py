"""Entities from the tags of words, as the CoNLL shared task counts them (Tjong Kim Sang and De Meulder, 2003)."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from recipes.tasks.names import plain

OUTSIDE = "O"
_KINDS = {  # the names that data sets use for the same kind of entity
    "per": ("person", "people"),
    "loc": ("location", "place"),
    "org": ("organization", "organisation", "corporation", "company", "group"),
    "misc": ("miscellaneous",),
}


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's place in its entity (B, I, E or S) and the entity's type. A bare type continues an entity."""
    if found := re.fullmatch(r"([BIESLU])[-_](.+)", tag, re.IGNORECASE):
        return found[1].upper().replace("L", "E").replace("U", "S"), found[2]
    if tag in ("B", "I"):
        return tag, "entity"
    return ("O", "") if tag in ("O", "o", "") else ("I", tag)


def standard_tags(tags: Iterable[str]) -> dict[str, str]:
    """Each tag as "B-PER" or "O". Where none is O or has a prefix, as with parts of speech, a word is an entity."""
    parts = {tag: split_tag(tag) for tag in tags}
    tags_words = all(kind == tag for tag, (_, kind) in parts.items())
    return {tag: f"{'S' if tags_words else place}-{kind}" if kind else OUTSIDE for tag, (place, kind) in parts.items()}


def find_entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """The type, first word and end of each entity, from standard tags."""
    entities: list[tuple[str, int, int]] = []
    continued = None
    for word, tag in enumerate(tags):
        place, _, kind = tag.partition("-")
        if place in "IE" and kind == continued:
            entities[-1] = kind, entities[-1][1], word + 1
        elif kind:
            entities.append((kind, word, word + 1))
        continued = kind if place in "BI" else None
    return entities


def same_type(name: str, types: Collection[str]) -> str | None:
    """Which of ``types`` this one is: that of the same name, or else one with another name for the same thing."""
    known = {plain(other): other for other in types}
    family = next(((short, *others) for short, others in _KINDS.items() if plain(name) in (short, *others)), ())
    return next((known[spelling] for spelling in (plain(name), *family) if spelling in known), None)
