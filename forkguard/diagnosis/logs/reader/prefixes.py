"""What stands before a message on its line: a launcher's rank label, or a collector's fields.

Launchers are few, so their labels are listed. Log collectors and logging formats are countless,
so their prefix is inferred: it is the run of fields that otherwise different lines share.
"""

from __future__ import annotations

import re
from typing import Iterable, Iterator, Pattern

TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[ ]?[+-]\d\d:?\d\d|[ ]UTC)?"
DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ]|(?:[A-Z][a-z]{2}[ ]){1,2}[ \d]?\d[ ])"
TIMESTAMP = rf"{DATE}?{TIME}(?:[ ]\d{{4}}(?![\d:]))?"
_SYSLOG = rf"[A-Z][a-z]{{2}}[ ][ \d]\d[ ]{TIME}[ ][\w.-]+[ ][\w.-]+\[\d+\]:"
OPEN_MPI_TAG = r"\[(?:[\w@.-]{1,64},)?(?P<mpi>\d{1,7})\](?:\[[\w.-]+:\d+\])?<std(?:err|out|diag)>:"
# Each named group but `forkguard` is a rank.
_LABEL = rf"""
      [ ]?{OPEN_MPI_TAG}
    | [ ]?\[(?i:rank)[ =:]?(?P<torch>\d{{1,7}})\]:? | [Rr]ank[ ](?P<script>\d{{1,7}}):[ ]
    | [ ]?(?P<forkguard>forkguard)(?:\[(?P<shim>\d{{1,7}})\])?:(?=[ ]|$)
    | [ ]?\[(?:default|trainer|worker)(?P<torchrun>\d{{1,4}})\]:
    # Not "5: [allreduce.0]", which is an entry of Horovod's stall warning.
    | [ ]{{0,6}}(?P<srun>\d{{1,7}}):(?:[ ](?!\[[^\]]*\]?\s*$)|$)
    # Not NCCL's device number, nor a frame of a backtrace.
    | \[(?P<hydra>\d{{1,7}})\](?:[ ](?!NCCL|/)|$)
"""
# These are known too, because they also come after a label, or on too few lines to be inferred.
KNOWN_PREFIX = re.compile(
    rf"""{_LABEL}
    | (?:{_SYSLOG}|{TIMESTAMP}|\[{TIMESTAMP}\]|\[[ ]*\d+\.\d+\]|\d{{10}}(?:\d{{3}}|\.\d+))
      (?:[ ]std(?:err|out)[ ][FP]|[ ][|-](?=[ ]))?[ \t,]?
    | \[pod/[^\]\s]+\][ ]? | [\w.-]+[ ]+\|[ ] | \([\w. ]*pid=\d+[^)]{{0,40}}\)[ ] | >[ ]
    | (?:\d+\.\d+\.\d+\.\d+|[a-z][a-z.-]{{0,40}}\d[a-z\d.-]{{0,40}}):[ ]
    """,
    re.X,
)

_MESSAGE_START = re.compile(rf"[ ]*(?:{_LABEL} | \d+!?:[ ])", re.X)
_FIELD = re.compile(
    rf"""[ ]*(?: (?P<column>[^\t]{{0,100}}\t)
    | (?P<time>\[[^\]]{{0,40}}?{TIME}[^\]]{{0,40}}\] | {_SYSLOG} | {TIMESTAMP})
    | (?P<level>(?i:trace|debug|info|notice|warn(?:ing)?|error|critical|fatal)\b)
    | (?P<brackets>\[[^\]]{{0,120}}\] | \{{[^}}]{{0,120}}\}} | \([^)]{{0,120}}\))
    | (?P<separator>[-|:>](?![-\w]) | [:,]) (?:(?<=,)")?
    | (?P<key>\w+=)\S*
    # A name with a line number is one field, or "train.py:93: " would be rank 93's label.
    | (?P<name>(?:(?<=[ ])|(?=\w+\.py:))[\w.<>:]+?:\d+(?=:[ ]) | [A-Za-z]+(?=[ ]+[-|][ ]|:))
    | (?P<word>[A-Za-z]+(?=[ ]|$))
    | (?P<number>\d+(?=:)) | (?P<identifier>[^\s:,\]]+\]?) )""",
    re.X,
)
_SUFFIX = re.compile(rf"(?:\t[\d.]+|\t{TIMESTAMP}| \[{TIMESTAMP}\]){{1,4}}$")
_LINE_NUMBER = re.compile(r"\d+:(?! |$|\d\d:\d)")
_ZEROS = str.maketrans("123456789", "0" * 9)
_MIN_LINES, _MAX_PREFIX = 3, 300


def _shape(field: re.Match[str] | None) -> str:
    """Two fields of one shape are the same field of a format, whatever their values."""
    kind = field and field.lastgroup
    if field and kind in ("separator", "key", "word"):
        return f"{kind} {field[kind]}"
    return "name" if kind == "identifier" else kind or ""


def _prefix_ends(lines: dict[str, int], content: Pattern[str], depth: int = 0) -> dict[str, int]:
    """`lines` gives the offset that each line is read up to. Return those that can go further."""
    groups: dict[str, list[re.Match[str]]] = {}
    # grep -n puts "12:" before every line, which before an indented line looks like a label.
    numbered = sum(bool(_LINE_NUMBER.match(line, at)) for line, at in lines.items())
    is_numbered = numbered >= max(2, len(lines) / 5)
    for line, at in lines.items():
        field = _FIELD.match(line, at)
        if field and (not _MESSAGE_START.match(line, at) or (is_numbered and field["number"])):
            groups.setdefault(_shape(field), []).append(field)
    remaining = sum(bool(line[at:].strip()) for line, at in lines.items())
    ends = {}
    for shape, fields in groups.items():
        kind = shape.partition(" ")[0]
        # A time, a level or a separator belongs to a prefix even if few lines have it. Any other
        # field must be on nearly all, and a plain word on all: it may well begin a message.
        needed = {"time": 0, "level": 0, "separator": 0, "word": 1}.get(kind, 0.8) * remaining
        if len(fields) < max(_MIN_LINES, needed) or depth > 20:
            continue
        found = ((f, content.search(f.string, f.start(), f.end() + 40)) for f in fields)
        if kind == "column" or not any(hit and hit.start() < f.end() for f, hit in found):
            further = {field.string: field.end() for field in fields}
            ends.update({**further, **_prefix_ends(further, content, depth + 1)})
    return ends


def without_shared_fields(lines: Iterable[str], content: Pattern[str]) -> Iterator[str]:
    """Yield each line without the collector's fields. A match of `content` is never removed."""
    texts = list(lines)
    shortened = [_SUFFIX.sub("", text) for text in texts]
    if sum(map(str.__ne__, texts, shortened)) > sum(map(bool, texts)) / 2:
        texts = shortened
    # Lines that differ only in digits count once, or a repeated message would pass for a prefix.
    keys = [text[:_MAX_PREFIX].translate(_ZEROS) for text in texts]
    examples = {key: text[:_MAX_PREFIX] for key, text in zip(keys, texts)}
    ends = _prefix_ends(dict.fromkeys(examples.values(), 0), content)
    for key, text in zip(keys, texts):
        end = ends.get(examples[key], 0)
        if text.endswith(',"', 0, end):  # The message is a quoted cell of a CSV file.
            yield re.sub(r'"(")|"$', r"\1", text[end:])
        else:
            yield text[end + text.startswith(" ", end) :] if end else text
