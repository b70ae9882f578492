"""A search's candidates, as a small JSON file that it can resume from."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from recipes import files

Record = TypeVar("Record")


def read(path: Path, kind: type[Record]) -> list[Record]:
    """A file that is missing or damaged has none."""
    with suppress(OSError, ValueError, TypeError):
        return [kind(**fields) for fields in json.loads(path.read_bytes())]
    return []


def write(path: Path, records: Sequence[Any]) -> None:
    with files.staging(path.parent) as staged:
        (staged / path.name).write_text(json.dumps([asdict(each) for each in records]), encoding="utf-8")


def table(records: Sequence[Record], shown: Sequence[str], chosen: Record | None) -> tuple[dict[str, Any], ...]:
    """For the report."""
    return tuple({name: getattr(each, name) for name in shown} | {"chosen": each is chosen} for each in records)
