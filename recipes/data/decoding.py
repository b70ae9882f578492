"""Read a file's bytes, decode them as text, and split the text into lines."""

from __future__ import annotations

import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from recipes.data import limits
from recipes.errors import InputError, first_line

# The encodings that charset-normalizer may choose from. Given all that it knows, it picks rare ones for short texts.
_LATIN = ["cp1252", "cp1250", "cp1254", "cp1257"]
_OTHERS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5", "utf_16_le", "utf_16_be"]


def read_bytes(path: Path) -> bytes:
    limits.check_size(path.stat().st_size, path.name, "is")
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        line_feeds = 0
        while chunk := file.read(2**20):  # nothing is kept until all of it is known to be within the limits
            limits.check_size(file.tell(), path.name)
            limits.check_rows(line_feeds := line_feeds + chunk.count(b"\n"), path.name, "line")
        file.seek(0)
        return file.read()


def decode(raw: bytes, name: str, encoding: str | None, notes: list[str]) -> bytes:
    """The text as UTF-8, with no byte order mark. Line ends stay as they are, since a quoted cell may hold them."""
    limits.check_rows(max(raw.count(b"\n"), raw.count(b"\r") - raw.count(b"\r\r\n")), name, "line")
    encoding = encoding or _encoding(raw, name, notes)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = line_after(raw[: error.start].decode(encoding, "replace"))
        raise InputError(
            f"Line {line} of {name} is not valid {encoding}. Fix it, or name the file's encoding with encoding=."
        ) from error
    except LookupError as error:
        raise InputError(
            f"encoding={encoding!r} doesn't fit ({first_line(error)}). Try 'utf-8' or 'cp1252'."
        ) from error

    def remove(pattern: str, what: str) -> str:
        if found := re.search(pattern, text):
            notes.append(f"Removed {what} from {name}, starting at line {line_after(text[: found.start()])}.")
        return re.sub(pattern, "", text)

    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\ufeff" in text:
        text = remove(r"(?<=[\r\n])\ufeff+", "the byte order marks of joined files")
    if 0 < text.count("\0") < len(text) / 3:  # with more than that, it is UTF-16
        text = remove(r'(?<!\0)\0++(?=[,;|"\t\r\n]|$)', "the zero bytes that pad cells")
    if "\0" in text:
        line = line_after(text[: text.index("\0")])
        raise InputError(f"Line {line} of {name} has a zero byte. If the file is text, pass its encoding=.")
    return text.encode()


def lines(utf8: bytes) -> Iterator[str]:
    """Each line with its line ending. The text is kept as UTF-8, since a ``StringIO`` takes four bytes a character."""
    if b"\r\r\n" in utf8:  # one line end, which Windows makes of CRLF in a file opened as text
        return (found[0].decode() for found in re.finditer(rb"[^\r\n]*+(?:\r?\r?\n|\r)|[^\r\n]+", utf8))
    return io.TextIOWrapper(io.BytesIO(utf8), encoding="utf-8", newline="")


def line_after(start: str) -> int:
    """The number of the line that comes at the end of ``start``, which is the first part of a text."""
    return 1 + start.count("\n") + start.count("\r") - start.count("\r\n") - start.count("\r\r\n")


def _encoding(raw: bytes, name: str, notes: list[str]) -> str:
    """A byte order mark decides, then UTF-8, then charset-normalizer."""
    if marked := charset_normalizer.utils.identify_sig_or_bom(raw)[0]:
        return marked
    sample = raw[:100_000]
    wide = sample.count(0) > len(sample) / 10  # UTF-16 with no byte order mark
    if not wide:
        if _is_mostly_utf8(raw):
            return "utf-8"
        # The library reads only a few chunks of its input, and would miss the rare accents of a long English file.
        sample = b"\n".join([line for line in raw.splitlines() if not line.isascii()][:1000])
    # Accents stand alone among ASCII letters, while other scripts come in runs of high bytes. Unless it is kept to the
    # Latin code pages, the library reads "€20" as UTF-16, and French in an unsupported code page as Arabic.
    runs = re.findall(rb"[\x80-\xff]+", sample[:100_000])
    latin = not wide and sum(map(len, runs)) < 1.5 * len(runs)
    pages, threshold = (_LATIN, 10.0) if latin else (_LATIN + _OTHERS, 0.2)  # at 0.2, "£5" would rule out cp1252
    matches = charset_normalizer.from_bytes(sample, cp_isolation=pages, threshold=threshold)
    # A few accents fit many code pages about equally well. Windows-1252 is by far the most common of those, but the
    # library has no way to prefer one, and often reads its "ï" as the "ď" of Windows-1250.
    best = matches.best()
    close = [match for match in matches if best and match.coherence >= best.coherence - 0.1]
    found = best.encoding if best and not any("cp1252" in match.could_be_from_charset for match in close) else "cp1252"
    notes.append(f"{name} is not UTF-8 and was read as {found}; if its letters look wrong, pass encoding=.")
    return found


def _is_mostly_utf8(raw: bytes) -> bool:
    """UTF-8 with a few damaged bytes should get an error that names the line, since a code page would garble it."""
    text = raw.decode("utf-8", "replace")
    damaged = text.count("\ufffd") - raw.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * damaged
