"""Undoes what launchers, collectors, terminals and pastes did to a line, and finds its rank."""

from __future__ import annotations

import itertools
import json
import re
from typing import TYPE_CHECKING, Iterable, Iterator, NamedTuple, Pattern, Sequence

from forkguard._util.ranks import MAX_WORLD_SIZE
from forkguard.diagnosis.logs.reader import prefixes
from forkguard.diagnosis.logs.reader.prefixes import DATE, OPEN_MPI_TAG, TIME, TIMESTAMP

if TYPE_CHECKING:  # `run` reads its records through this module, and may lack the search library.
    from forkguard.diagnosis.logs.reader.excerpts import Excerpt


class Line(NamedTuple):
    number: int
    body: str
    rank: int | None
    is_rank_global: bool = False  # Under torchrun, a label is a node's number or a local rank.
    is_ours: bool = False  # forkguard printed it.
    separator: str = "\n"  # before it. Where wrapping broke a line, " " or "" joins it again.


_ESCAPE_CODE = re.compile(
    r"(?:\x1b|\^\[|#033|\\x1b|\\033|\\u001b|\u241b)\[[0-9;:?]{0,64}[A-Za-z]"
    r"|\x1b[\]_][^\a\x1b\n]{0,512}(?:\a|\x1b\\)|\x1b\(B|[\0\ufeff\u200b]+"
)
_REPLACEMENTS = {
    "^M": "\r",
    "#015": "\r",
    "#011": "\t",
    "#012": "\r",
    "\xa0": " ",
    "\u201c": '"',
    "\u201d": '"',
    "&lt;": "<",
    "&gt;": ">",
    "&quot;": '"',
}
_MESSAGE_KEY = "log|message|msg|text|textPayload|line|body|event|exc_info|exception|stack_trace"
_JSON_MESSAGE = re.compile(
    rf'(?:"@?(?:{_MESSAGE_KEY})"\s*:\s*|^\w+=.*\b(?:msg|message)=)("[^"\\]*(?:\\.[^"\\]*)*")', re.I
)
_JSON_RANK = re.compile(r'"(?:global_|world_|mpi_)?rank"\s*:\s*"?(\d{1,7})\b', re.I)
_JSON_SYNTAX = re.compile(r'\s*(?:[{}]|\},|"\w+": .*)\s*$')

# Open MPI writes its tag before every write, so it turns up in the middle of lines too.
_INNER_LABEL = re.compile(
    rf"(?={OPEN_MPI_TAG.replace('?P<mpi>', '?:')}|\[rank\d+\]:|forkguard(?:\[\d+\])?: )"
)
# For lines that a paste has joined: how the first one starts, and where the others then start.
_JOINED_LINES = (
    (re.compile(r"\[pod/"), re.compile(r" (?=\[pod/)")),
    (re.compile(rf"\[?{TIMESTAMP}"), re.compile(rf"(?<!:) (?=\[?{DATE}{TIME})")),
    (re.compile(r" *\d+: "), re.compile(r"(?<=[^\d ]) +(?=\d+: (?!\[))|(?<=\d) +(?=\d+: (?!\[))")),
    (re.compile(r"\[\d+\] "), re.compile(r" (?=\[\d+\] (?!NCCL|/))")),
    (re.compile(r"\[default\d"), re.compile(r" (?=\[default\d+\]:)")),
    (re.compile(""), re.compile(r"(?<![:\]]) (?=Traceback \(most)")),
)
_MIN_JOINED_LENGTH, _MAX_BODY = 200, 4000
_WRAP_WIDTHS, _COMMON_WRAP_WIDTHS = range(40, 261), (72, 79, 80, 100, 120, 132)


def _cleaned(text: str) -> str:
    text = _ESCAPE_CODE.sub("", text)
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    return text


def _from_json(raw: str) -> tuple[str, int | None]:
    """Return the messages and the rank in a line of JSON or logfmt, or else the line itself."""
    if '":' not in raw and '="' not in raw and not _JSON_SYNTAX.match(raw):
        return raw, None
    try:
        messages = [json.loads(text, strict=False) for text in _JSON_MESSAGE.findall(raw)]
        if not messages and raw.startswith('{"'):
            texts = [value for value in json.loads(raw).values() if isinstance(value, str)]
            messages = [max(texts, key=len)]
    except (ValueError, RecursionError):
        return raw, None
    if not messages:
        return "" if _JSON_SYNTAX.match(raw) else raw, None
    ranks = _JSON_RANK.findall(raw)
    return _cleaned("\n".join(messages)), _as_rank(ranks[0]) if len(ranks) == 1 else None


def _split_joined(text: str) -> list[str]:
    """Split one line of the file into the lines that the job wrote."""
    if text.count("\\n") > 2:
        text = text.replace("\\n", "\n").replace('\\"', '"').replace("\\'", "'")
    parts = text.split("\n")
    for start, boundary in _JOINED_LINES if len(text) > _MIN_JOINED_LENGTH else ():
        parts = [
            line
            for part in parts
            for line in (boundary.split(part) if start.match(part) else [part])
        ]
    return parts


def _as_rank(digits: str) -> int | None:
    return int(digits) if int(digits) < MAX_WORLD_SIZE else None


def _without_prefixes(text: str, line: Line) -> Line:
    """The last label gives the rank, since it comes from the innermost launcher."""
    rank, is_global, is_ours = line.rank, line.is_rank_global, False
    at, has_label = 0, False
    while prefix := prefixes.KNOWN_PREFIX.match(text, at):
        kind = prefix.lastgroup
        if kind in ("srun", "hydra") and has_label:
            break
        at = prefix.end()
        is_ours = is_ours or kind in ("forkguard", "shim")
        if kind and kind != "forkguard":
            rank, has_label = _as_rank(prefix[kind]), True
            is_global = kind not in ("torchrun", "srun", "hydra")
    return Line(line.number, text[at:], rank, is_global, is_ours)


def _labelled(text: str, line: Line) -> Iterator[Line]:
    for redrawn in text.split("\r"):
        line = _without_prefixes(redrawn, line)
        has_more_labels = "<std" in line.body or "]:" in line.body or "forkguard:" in line.body
        first, *others = _INNER_LABEL.split(line.body) if has_more_labels else [line.body]
        yield line._replace(body=first) if others else line
        for other in others:
            line = _without_prefixes(other, line)
            yield line


def _wrapped(raws: Sequence[str], shown: Sequence[str], bare: Iterable[int]) -> dict[int, str]:
    """Find which of the lines without a prefix continue the line before, and what joins them."""
    widths = [len(text.rstrip("\r")) for text in shown]
    full = max(widths)
    if full not in _WRAP_WIDTHS:
        return {}
    nearly_full = sum(full - 8 <= width < full - 1 for width in widths)
    is_cut_in_words = widths.count(full) > nearly_full // 2
    separators = {}
    for index in bare:
        raw, before = raws[index], widths[index - 1]
        if not index or not raw.strip() or raw.startswith("-----"):
            continue
        if is_cut_in_words and before == full:
            separators[index] = ""
        elif before + len(raw.split()[0]) >= full and not raw.startswith("  "):
            separators[index] = " "
    # Every text has a longest line, so one line at an odd width does not show wrapping.
    return separators if len(separators) > 1 or full in _COMMON_WRAP_WIDTHS else {}


def _split_long(line: Line) -> Iterator[Line]:
    """Split a huge line, so that quoting from it costs no more than from any other."""
    yield line if len(line.body) <= _MAX_BODY else line._replace(body=line.body[:_MAX_BODY])
    for start in range(_MAX_BODY, len(line.body), _MAX_BODY):
        yield line._replace(body=line.body[start : start + _MAX_BODY], separator="")


def parse(excerpt: Excerpt, file_rank: int | None, content: Pattern[str]) -> list[Line]:
    """`content` matches text that is part of a message, however many lines start with it."""
    raws = [raw.rstrip("\r") for raw in _cleaned(excerpt.text).split("\n")]
    unpacked = [(_split_joined(text), rank) for text, rank in map(_from_json, raws)]
    texts = prefixes.without_shared_fields((t for parts, _ in unpacked for t in parts), content)
    found, bare = [], []
    for index, (parts, rank) in enumerate(unpacked):
        number, is_global = excerpt.first_line + index, rank is not None
        whole = Line(number, raws[index], rank if is_global else file_rank, is_global)
        own_texts = itertools.islice(texts, len(parts))
        found.append([line for text in own_texts for line in _labelled(text, whole)])
        if found[-1] == [whole]:
            bare.append(index)
    # A terminal wraps by the visible width, and an editor counts the escape codes too.
    wrapped = (_wrapped(raws, shown, bare) for shown in (raws, excerpt.text.split("\n")))
    for index, separator in max(wrapped, key=len).items():
        start, number = found[index - 1][-1], excerpt.first_line + index
        found[index] = [start._replace(number=number, body=raws[index], separator=separator)]
    lines = (line for group in found for line in group if line.body.strip())
    if numbers := excerpt.numbers:
        lines = (line._replace(number=numbers[line.number - numbers[0]]) for line in lines)
    return [part for line in lines for part in _split_long(line)]
