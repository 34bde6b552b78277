"""Cuts a long XML text down to a well-formed one that has only its first records."""

from __future__ import annotations

import re
from dataclasses import dataclass
from xml.parsers import expat

from memguard.sources.load import Unsized
from memguard.sources.text import TextFile

_PROBE_BYTES = 2**17
# What libxml2 takes for an element or a piece of text, and for an attribute with its value.
_NODE_BYTES, _ATTRIBUTE_BYTES = 140, 250
_TEXT = re.compile(rb">[^<]")


@dataclass
class _Open:
    """An element that hasn't ended, with the name and offset of its latest child."""

    name: str
    children: int = 0
    latest: tuple[str, int] = ("", 0)


def first_records(text: TextFile, size: int) -> tuple[bytes, int]:
    """A text of about that size, and the number of children of the element that has its records."""
    path = _open_after(text.read(0, _PROBE_BYTES))
    depth = max(range(len(path)), key=lambda at: path[at].children, default=0)
    if not path or path[depth].children < 2:
        raise Unsized("the XML text has no short records to sample")
    ending = "".join(f"</{element.name}>" for element in reversed(path[: depth + 1])).encode()
    (name, offset), head = path[depth].latest, text.read(0, max(size, _PROBE_BYTES))
    cut = max(offset, *(head.rfind(f"<{name}{after}".encode()) for after in " >\n"))
    try:
        expat.ParserCreate().Parse(head[:cut] + ending, True)
    except expat.ExpatError:
        cut = offset
    return head[:cut] + ending, round(path[depth].children * cut / offset)


def _open_after(data: bytes) -> list[_Open]:
    parser, path = expat.ParserCreate(), [_Open("")]

    def start(name: str, _: object) -> None:
        path[-1].children += 1
        path[-1].latest = name, parser.CurrentByteIndex
        path.append(_Open(name))

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: path.pop()
    try:
        parser.Parse(data)
    except expat.ExpatError as error:
        raise Unsized(f"the XML text can't be sampled ({error})") from None
    return path[1:]


def lxml_tree_bytes(data: bytes) -> int:
    """The size of lxml's tree for a text, which lies outside Python's heap."""
    nodes = data.count(b"<") - data.count(b"</") + len(_TEXT.findall(data))
    return nodes * _NODE_BYTES + data.count(b'="') * _ATTRIBUTE_BYTES + len(data) // 2
