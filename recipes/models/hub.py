"""Ask the Hugging Face hub and its cache for a model's files. Only a 404, or the cache's mark of one, means absent."""

from __future__ import annotations

import json
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from recipes.errors import InputError, first_line

PATIENCE = 2  # seconds that a cached model waits for the hub, which may have a later revision
_REMEMBERED = 60  # seconds for which the outcome of that wait is kept
_WEIGHTS = ("model.safetensors*", "pytorch_model.bin*", "adapter_model.*")
# A library that loads a model as one of these kinds fetches all of the kind's files.
_KINDS = (("adapter_config.json",), ("config_setfit.json", "model_head.pkl"))
_SENTENCE_FILES = ("modules.json", "config_sentence_transformers.json")


def fetch(source: str, name: str, *, latest: bool = False) -> Path | None:
    """A repository's file, or None if it has none. ``latest`` looks for a later revision of one that is cached."""
    try:
        cached = hub.try_to_load_from_cache(source, name)
        url = hub.hf_hub_url(source, name)
    except errors.HFValidationError:  # no repository can have this name
        return None
    if isinstance(cached, str) and (not latest or cache_only(source)):
        return Path(cached)
    if cached is not None and not isinstance(cached, str):  # the mark of absence
        return None
    if (cut_off := cache_only(source)) and _cache_rules_out(source, name):
        return None
    try:
        # One request, where the download would retry for half a minute.
        hub.get_hf_file_metadata(url, timeout=2 * PATIENCE if cut_off else constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:  # the HTTP library's errors differ between releases
        if _status(error) == 404:
            _mark_absent(source, name)
            return None
        if isinstance(error, errors.RepositoryNotFoundError) and not _snapshot(source):
            return None  # the hub's 404 for a whole repository is a 401; loading its config says so
        raise _unanswered(source, name, error) from error


def cache_only(source: str) -> bool:
    """Whether this is a hub model whose weights are cached, and the hub doesn't answer at once."""
    folder = None if Path(source).exists() else _snapshot(source)
    if folder is None or not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        return False
    return not _answers(hub.hf_hub_url(source, "config.json"), time.monotonic() // _REMEMBERED)


def location(source: str) -> str:
    """What to pass to ``from_pretrained``. Given a name, it asks the hub even under ``local_files_only``."""
    return str(_snapshot(source)) if cache_only(source) else source


def file_names(source: str) -> list[str]:
    """The files at the top of a folder or a repository. Where the hub gives no list, those that are cached."""
    folder = Path(source) if Path(source).exists() else _snapshot(source)
    if not Path(source).exists() and not cache_only(source):
        try:
            return sorted(entry.path for entry in hub.list_repo_tree(source))
        except Exception as error:
            if _busy(error):
                raise _unanswered(source, "the list of files", error) from error
    return sorted(path.name for path in folder.glob("*") if path.is_file()) if folder else []


@lru_cache(maxsize=64)
def _answers(url: str, period: float) -> bool:
    """The request has a thread of its own, since no timeout covers the look-up of a host's name."""
    answered = []

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(url, timeout=PATIENCE)
            answered.append(True)
        except Exception as error:
            answered.append(_status(error) == 404)

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(PATIENCE)
    return any(answered)


def _snapshot(source: str) -> Path | None:
    with suppress(errors.HFValidationError):
        for name in ("config.json", "adapter_config.json"):
            if isinstance(path := hub.try_to_load_from_cache(source, name), str):
                return Path(path).parent
    return None


def _cache_rules_out(source: str, name: str) -> bool:
    """Whether the cached files show a whole model of a kind that has no such file. Its library never asked for it."""
    if (folder := _snapshot(source)) is None or not (folder / "config.json").is_file():
        return False
    if kind := next((files for files in _KINDS if name in files), None):
        return not any((folder / other).exists() for other in kind)
    if name not in _SENTENCE_FILES or any((folder / other).exists() for other in _SENTENCE_FILES):
        return False
    with suppress(ValueError):
        config = json.loads((folder / "config.json").read_bytes())
        has_head = any(each.endswith(("Classification", "Answering")) for each in config.get("architectures") or [])
        return has_head and len(config.get("id2label", "01")) > 1 and "sentence_transformers" not in config
    return False


def _mark_absent(source: str, name: str) -> None:
    """As huggingface_hub does, so that the answer is known with no network. The cache may be read-only."""
    if (folder := _snapshot(source)) and ".." not in Path(name).parts and not Path(name).is_absolute():
        mark = folder.parent.parent / ".no_exist" / folder.name / name
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _busy(error: BaseException) -> bool:
    return (status := _status(error) or 0) == 429 or status >= 500


def _unanswered(source: str, name: str, error: Exception) -> InputError:
    start = f"Can't get {name} of {source!r}: it is not in a folder or in the cache, and the Hugging Face hub"
    if _busy(error):
        return InputError(f"{start} answered {_status(error)}. Try again later, or pass a local folder.")
    if _status(error):
        return InputError(
            f"{start} answered {_status(error)}. Check the spelling; for a private model, run `hf auth login`."
        )
    return InputError(
        f"{start} can't be reached ({first_line(error)}). Check the network and HF_HUB_OFFLINE, or pass a local folder."
    )
