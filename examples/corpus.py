"""The text that the examples train on."""

import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics


def python_prose() -> str:
    """The paragraphs of Python's language reference, without code, grammar and tables."""
    paragraphs = (p for topic in topics.values() for p in topic.split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z].*[.:]$", p, re.DOTALL))
    return "\n".join(dict.fromkeys(prose))


def read_text(path: Path, encoding: str | None = None) -> str:
    """A text file's characters, however the editor ended its lines. UTF-8 by default."""
    encoding = encoding or "utf-8"
    advice = "save it as UTF-8, or pass --encoding"
    try:
        text = path.read_bytes().decode(encoding)
    except UnicodeDecodeError as error:
        byte = f"byte {error.start} (0x{error.object[error.start]:02x}): {error.reason}"
        raise ValueError(f"{path} is not {encoding} text at {byte}; {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not plain text; {advice}")
    text = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    return unicodedata.normalize("NFC", text)
