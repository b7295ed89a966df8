"""Takes off what launchers, collectors, terminals and pastes did to a line, and finds its rank."""

from __future__ import annotations

import json
import re
from typing import Iterable, Iterator, NamedTuple, Sequence


class Line(NamedTuple):
    number: int
    body: str
    rank: int | None
    is_rank_global: bool  # Under torchrun, a label is a node's number or a local rank.
    is_ours: bool  # forkguard printed it.
    joint: str = "\n"  # What stood before it until the text was wrapped.


_NOISE = re.compile(
    r"(?:\x1b|\^\[|#033|\\x1b|\\033|\\u001b|\u241b)\[[0-9;?]{0,32}[A-Za-z]"
    r"|\x1b\][^\a\x1b\n]{0,512}(?:\a|\x1b\\)|\x1b\(B|[\0\ufeff\u200b]+"
)
_LOOKALIKES = {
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
_JSON_MESSAGE = re.compile(
    r'"@?(?:log|message|msg|text|textPayload|line|body|event|exc_info|exception|stack_trace)"'
    r'\s*:\s*("[^"\\]*(?:\\.[^"\\]*)*")',
    re.I,
)
_JSON_RANK = re.compile(r'"(?:global_|world_|mpi_)?rank"\s*:\s*"?(\d{1,7})\b', re.I)
_JSON_SCAFFOLD = re.compile(r'\s*(?:[{}]|\},|"\w+": .*)\s*$')

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[ ]?[+-]\d\d:?\d\d|[ ]UTC)?"
_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ]|(?:[A-Z][a-z]{2}[ ]){1,2}[ \d]?\d[ ])"
_STAMP = rf"{_DATE}?{_TIME}(?:[ ]\d{{4}}(?![\d:]))?"
# Open MPI writes its tag before every write, so it turns up in the middle of lines too.
_STREAM_TAG = r"\[(?:[\w@.-]{1,64},)?(?P<mpi>\d{1,7})\](?:\[[\w.-]+:\d+\])?<std(?:err|out|diag)>:"
_PREFIX = re.compile(
    rf"""
      [ ]?{_STREAM_TAG}
    | [ ]?\[(?i:rank)[ =:]?(?P<torch>\d{{1,7}})\]:? | [Rr]ank[ ](?P<said>\d{{1,7}}):[ ]
    | [ ]?(?P<ours>forkguard)(?:\[(?P<own>\d{{1,7}})\])?:(?=[ ]|$)
    | [ ]?\[(?:default|trainer|worker)(?P<local>\d{{1,4}})\]:
    # A line that is all one list is an entry of Horovod's stall warning.
    | [ ]{{0,6}}(?P<srun>\d{{1,7}}):(?:[ ](?!\[[^\]]*\]?\s*$)|$)
    | \[(?P<hydra>\d{{1,7}})\](?:[ ]|$)
    | (?:{_STAMP}|\[{_STAMP}\]|\[[ ]*\d+\.\d+\]|\d{{10}}(?:\d{{3}}|\.\d+))
      (?:[ ]std(?:err|out)[ ][FP]|[ ][\w.-]+[ ][\w.-]+\[\d+\]:|[ ][|-](?=[ ]))?[ \t,]?
    | \[pod/[^\]\s]+\][ ]? | [\w.-]+[ ]+\|[ ] | \([\w. ]*pid=\d+[^)]{{0,40}}\)[ ] | >[ ]
    | (?:\d+\.\d+\.\d+\.\d+|[a-z][a-z.-]{{0,40}}\d[a-z\d.-]{{0,40}}):[ ]
    """,
    re.X,
)
_LABELS = ("local", "srun", "hydra")

_INNER_TAG = re.compile(
    rf"(?={_STREAM_TAG.replace('?P<mpi>', '?:')}|\[rank\d+\]:|forkguard(?:\[\d+\])?: )"
)
# Where a paste joined lines, the kind of prefix that the first one has marks the others.
_JOINTS = (
    (re.compile(r"\[pod/"), re.compile(r" (?=\[pod/)")),
    (re.compile(rf"\[?{_STAMP}"), re.compile(rf"(?<!:) (?=\[?{_DATE}{_TIME})")),
    (re.compile(r" *\d+: "), re.compile(r"(?<=[^\d ]) +(?=\d+: (?!\[))|(?<=\d) +(?=\d+: (?!\[))")),
    (re.compile(r"\[\d+\] "), re.compile(r" (?=\[\d+\] (?!NCCL|/))")),
    (re.compile(r"\[default\d"), re.compile(r" (?=\[default\d+\]:)")),
    (re.compile(""), re.compile(r"(?<![:\]]) (?=Traceback \(most)")),
)
_SHORTEST_JOINED = 200
_LONGEST_BODY = 4000
_WRAP_WIDTHS = range(40, 261)
_USUAL_WIDTHS = (72, 79, 80, 100, 120, 132)


def _json_text(raw: str) -> tuple[str, int | None]:
    """Return the messages in a JSON line, or the line itself."""
    try:
        messages = [json.loads(text, strict=False) for text in _JSON_MESSAGE.findall(raw)]
        if not messages and raw.startswith('{"'):
            texts = [value for value in json.loads(raw).values() if isinstance(value, str)]
            messages = [max(texts, key=len)]
    except (ValueError, RecursionError):
        return raw, None
    if not messages:
        return "" if _JSON_SCAFFOLD.match(raw) else raw, None
    ranks = _JSON_RANK.findall(raw)
    return _cleaned("\n".join(messages)), int(ranks[0]) if len(ranks) == 1 else None


def _cleaned(text: str) -> str:
    text = _NOISE.sub("", text)
    for lookalike, meaning in _LOOKALIKES.items():
        text = text.replace(lookalike, meaning)
    return text


def _pieces(text: str) -> list[str]:
    """Split one line of the file into the lines that the job wrote."""
    if text.count("\\n") > 2:
        text = text.replace("\\n", "\n").replace('\\"', '"').replace("\\'", "'")
    pieces = text.split("\n")
    if len(text) > _SHORTEST_JOINED:
        for opening, joint in _JOINTS:
            pieces = [
                part
                for piece in pieces
                for part in (joint.split(piece) if opening.match(piece) else [piece])
            ]
    return pieces


def _untagged(text: str, line: Line) -> Line:
    """Take the prefixes off. The innermost launcher's rank counts."""
    rank, is_global, is_ours = line.rank, line.is_rank_global, line.is_ours
    at, has_label = 0, False
    while prefix := _PREFIX.match(text, at):
        kind = prefix.lastgroup
        if kind in ("srun", "hydra") and has_label:
            break
        at = prefix.end()
        is_ours = is_ours or kind in ("ours", "own")
        if kind and kind != "ours":
            rank, is_global, has_label = int(prefix[kind]), kind not in _LABELS, True
    return Line(line.number, text[at:], rank, is_global, is_ours)


def _lines_in(raw: str, blank: Line) -> Iterator[Line]:
    if '":' in raw or _JSON_SCAFFOLD.match(raw):
        raw, rank = _json_text(raw)
        if rank is not None:
            blank = blank._replace(rank=rank, is_rank_global=True)
    for piece in _pieces(raw):
        line = blank
        for redrawn in piece.split("\r"):
            line = _untagged(redrawn, line._replace(is_ours=False) if line.is_ours else line)
            has_more_tags = "<std" in line.body or "]:" in line.body or "forkguard:" in line.body
            first, *others = _INNER_TAG.split(line.body) if has_more_tags else [line.body]
            yield line._replace(body=first) if others else line
            for other in others:
                line = _untagged(other, line._replace(is_ours=False))
                yield line


def _widths(texts: Sequence[str]) -> list[int]:
    return [len(text.rstrip("\r")) for text in texts]


def _joints(raws: Sequence[str], widths: Sequence[int], bare: Iterable[int]) -> dict[int, str]:
    """Among the lines without a prefix, find those that wrapping broke off, and what joins them."""
    full = max(widths)
    if full not in _WRAP_WIDTHS:
        return {}
    nearly_full = sum(full - 8 <= width < full - 1 for width in widths)
    is_cut_in_words = widths.count(full) > nearly_full // 2
    joints = {}
    for index in bare:
        raw, before = raws[index], widths[index - 1]
        if not index or not raw.strip() or raw.startswith("-----"):
            continue
        if is_cut_in_words and before == full:
            joints[index] = ""
        elif before + len(raw.split()[0]) >= full and not raw.startswith("  "):
            joints[index] = " "
    # Some line is always the longest. That alone is no sign of wrapping.
    return joints if len(joints) > 1 or full in _USUAL_WIDTHS else {}


def _short(line: Line) -> Iterator[Line]:
    """Split a huge line, so that quoting from it costs no more than from any other."""
    if len(line.body) <= _LONGEST_BODY:
        yield line
        return
    for start in range(0, len(line.body), _LONGEST_BODY):
        body = line.body[start : start + _LONGEST_BODY]
        yield line._replace(body=body, joint="" if start else line.joint)


def parse(data: bytes, first_number: int, file_rank: int | None) -> list[Line]:
    text = data.decode(errors="replace")
    raws = [raw.rstrip("\r") for raw in _cleaned(text).split("\n")]
    blanks = [Line(n, raw, file_rank, False, False) for n, raw in enumerate(raws, first_number)]
    found = [list(_lines_in(blank.body, blank)) for blank in blanks]
    bare = [index for index, blank in enumerate(blanks) if found[index] == [blank]]
    # A terminal wraps what it shows, and an editor counts the escape codes too.
    joints = max(
        (_joints(raws, _widths(texts), bare) for texts in (raws, text.split("\n"))), key=len
    )
    for index, joint in joints.items():
        start, number = found[index - 1][-1], first_number + index
        found[index] = [start._replace(number=number, body=raws[index], joint=joint)]
    return [part for lines in found for line in lines if line.body.strip() for part in _short(line)]
