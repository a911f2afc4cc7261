"""The text that the examples train on."""

import codecs
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

# UTF-32's marks come first: the little-endian one starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def python_prose() -> str:
    """The paragraphs of Python's language reference, without code, grammar and tables."""
    paragraphs = (p for topic in topics.values() for p in topic.split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z].*[.:]$", p, re.DOTALL))
    return "\n".join(dict.fromkeys(prose))


def guess_encoding(data: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 in a Latin script has a zero in every other byte.
    for encoding, high_bytes in (("utf-16-le", data[1::2]), ("utf-16-be", data[::2])):
        if high_bytes.count(0) > len(data) / 4:
            return encoding
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def read_text(path: Path, encoding: str | None = None) -> str:
    """A text file's characters, however the editor encoded them and ended its lines."""
    data = path.read_bytes()
    chosen = encoding or guess_encoding(data)
    advice = "save it as UTF-8, or pass --encoding"
    try:
        text = data.decode(chosen)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {chosen} text at byte {error.start}; {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not plain text; {advice}")
    if encoding is None and chosen == "cp1252":
        print(f"{path} is not UTF-8, so it is read as Windows-1252; pass --encoding if it is not.")
    text = re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    return unicodedata.normalize("NFC", text)
