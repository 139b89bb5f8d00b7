"""Splits plain text into documents, in bounded memory."""

import re
from collections.abc import Callable, Iterator

from sflm_jax.inputs.records import Fragment, Record
from sflm_jax.inputs.streams import open_text
from sflm_jax.runtime.paths import PathLike

_FRAGMENT_CHARACTERS = 2**16
_BOUNDARY = "<|endoftext|>"
_BOUNDARY_LINE = re.compile(rf"\n[ \t]*{re.escape(_BOUNDARY)}[ \t]*(?=\n)")


def read_documents(path: PathLike, check_start: Callable[[str], None]) -> Iterator[Record]:
    """Drops the blank lines around each document, since editors add them."""
    with open_text(path) as file:
        check_start(more := file.read(_FRAGMENT_CHARACTERS))
        text, in_document, found = "\n", False, False
        while True:
            text += more or f"\n{_BOUNDARY}\n"
            # Looking for one character is many times faster than the regular expression.
            *ended, text = _BOUNDARY_LINE.split(text) if "|" in text else [text]
            for end in ended:
                if in_document or end.strip():
                    yield ((end if in_document else end.lstrip("\n")).rstrip(),)
                    in_document, found = False, True
            if not more:
                break
            # Hold back the end: it may be the start of a boundary, or blank lines before one.
            part = text.rstrip()[: -len(_BOUNDARY)].rstrip()
            if part and len(text) > _FRAGMENT_CHARACTERS:
                yield (Fragment(part if in_document else part.lstrip("\n")),)
                text, in_document = text[len(part) :], True
            more = file.read(max(_FRAGMENT_CHARACTERS, len(text)))  # Linear in a long blank run.
        if not found:
            yield ("",)  # So that the file is counted among the records without text.
