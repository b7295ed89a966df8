"""SARIF 2.1.0, for code scanning and for editors."""

from __future__ import annotations

import json
import re
from collections import Counter
from hashlib import sha256
from typing import Any, Iterator, Sequence
from urllib.parse import quote

import forkguard
from forkguard._util import repository
from forkguard._util.text import printable
from forkguard.catalogue import PROBLEMS
from forkguard.diagnosis import baseline
from forkguard.records.sites import Frame
from forkguard.render.layout import dumps
from forkguard.render.outcome import Item, Outcome

_NOT_SEEN = "not-seen"
_TITLES = {
    **{name: problem.title for name, problem in PROBLEMS.items()},
    _NOT_SEEN: "part of the job was not seen, so findings may be missing",
}
_ROOT = "%SRCROOT%"

# Code scanning refuses a result that has no location.
_WHOLE_REPOSITORY = {"physicalLocation": {"artifactLocation": {"uri": ".", "uriBaseId": _ROOT}}}


def _message(*lines: str) -> dict[str, str]:
    """Escape the text. In SARIF, braces are placeholders and [text](target) is a link."""
    text = "\n".join(map(printable, lines)).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}


def _artifact(file: str) -> dict[str, str]:
    name = repository.relative(file)
    try:
        uri = quote(name or file, errors="surrogateescape")
    except UnicodeError:
        uri = quote(printable(name or file))
    if name:
        return {"uri": uri, "uriBaseId": _ROOT}
    return {"uri": f"file://{uri}" if uri.startswith("/") else uri}


def _location(frame: Frame, source: str | None = None) -> dict[str, Any]:
    snippet = {"snippet": {"text": printable(source)}} if source else {}
    return {
        "physicalLocation": {
            "artifactLocation": _artifact(frame.file),
            "region": {"startLine": max(frame.line, 1), **snippet},
        },
        "logicalLocations": [{"name": printable(frame.function), "kind": "function"}],
    }


def _fingerprints(items: Sequence[Item]) -> list[str]:
    """Hash each finding's baseline key. Identical lines are numbered from the top of the file."""
    hashes = [""] * len(items)
    seen: Counter[str] = Counter()
    for position in sorted(range(len(items)), key=lambda at: items[at].finding.where or ()):
        item = items[position]
        key = baseline.key_of(baseline.entry_of(item.finding._replace(where=item.where)))
        digest = sha256(json.dumps(key).encode()).hexdigest()[:32]
        seen[digest] += 1
        hashes[position] = f"{digest}:{seen[digest]}"
    return hashes


def _result(item: Item, fingerprint: str) -> dict[str, Any]:
    finding, where = item.finding, item.where
    is_blamed_line = where and finding.where and where[1:] == finding.where[1:]
    source = finding.source if is_blamed_line else None
    result: dict[str, Any] = {
        "ruleId": printable(finding.problem),
        "level": "error" if item.fails else "note" if finding.accepted else "warning",
        "message": _message(*item.lines),
        "locations": [_location(where, source) if where else _WHOLE_REPOSITORY],
        "partialFingerprints": {"forkguard/v1": fingerprint},
        "occurrenceCount": max(finding.total, 1),
        "suppressions": [
            {"kind": "external", "justification": printable(f"accepted by {reason}")}
            for reason in filter(None, [finding.accepted])
        ],
        "properties": {
            "severity": finding.severity,
            "ranks": finding.ranks,
            "assumed": finding.assumed and printable(finding.assumed),
        },
    }
    if finding.fork and finding.fork.first.python_stack:
        frames = [{"location": _location(frame)} for frame in finding.fork.first.python_stack]
        result["stacks"] = [{"frames": frames}]
    return result


def _results(outcome: Outcome) -> Iterator[dict[str, Any]]:
    yield from map(_result, outcome.items, _fingerprints(outcome.items))
    if outcome.gaps:
        yield {
            "ruleId": _NOT_SEEN,
            "level": "error" if outcome.gaps_fail else "warning",
            "message": _message(*outcome.gaps),
            "locations": [_WHOLE_REPOSITORY],
            "partialFingerprints": {"forkguard/v1": _NOT_SEEN},
            "suppressions": [],
        }


def _rule(name: str) -> dict[str, Any]:
    title = _TITLES.get(name, name)
    page = (
        "docs/ci.md"
        if name == _NOT_SEEN
        else f"docs/problems/{name if name in PROBLEMS else 'endings'}.md"
    )
    return {
        "id": name,
        "shortDescription": _message(title),
        "fullDescription": _message(f"{title[:1].upper()}{title[1:]}."),
        "help": _message(f"The message lists the fixes. For more, see forkguard's {page}."),
    }


def render(outcome: Outcome) -> str:
    results = list(_results(outcome))
    # Records of a later release may name a problem that this one does not know.
    names = list(dict.fromkeys([*_TITLES, *(result["ruleId"] for result in results)]))
    driver = {
        "name": "forkguard",
        "version": forkguard.__version__,
        "rules": [_rule(name) for name in names],
    }
    invocation = {
        "executionSuccessful": not outcome.gaps,
        "toolExecutionNotifications": [
            {"level": "note", "message": _message(note)}
            for note in (*outcome.notes, outcome.conclusion)
        ],
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "results": [{**result, "ruleIndex": names.index(result["ruleId"])} for result in results],
    }
    return dumps({"version": "2.1.0", "runs": [run]})


def render_for_code_scanning(outcome: Outcome) -> str:
    """Leave out accepted findings: GitHub opens an alert even for a suppressed result."""
    items = tuple(item for item in outcome.items if not item.finding.accepted)
    return render(outcome._replace(items=items))
