"""Ask the Hugging Face hub and its cache about a model's files."""

from __future__ import annotations

from pathlib import Path


def file_names(source: str) -> list[str]:
    return sorted(path.name for path in Path(source).glob("*") if path.is_file())
