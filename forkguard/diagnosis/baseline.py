"""The findings that a project has accepted. An entry names no line number and no checkout."""

from __future__ import annotations

import os
import re
import shutil
from collections import Counter
from typing import Iterable

from forkguard._util import repository
from forkguard._util.masking.source import ELLIPSIS, elided
from forkguard.catalogue import PROBLEMS
from forkguard.config import documents
from forkguard.diagnosis.model import Entry, Finding
from forkguard.errors import SettingError

FORMAT = 1
_LARGEST_FILE = 16 << 20
_KINDS = {"forkguard": str, "format": int, "findings": list}
_ENTRY_KINDS = {**dict.fromkeys(Entry._fields, str), "places": int, "reason": str}


def entry_of(finding: Finding) -> Entry:
    where = finding.where
    if not where:
        return Entry(finding.problem, "", "", finding.fork.first.through if finding.fork else "")
    file = repository.relative(where.file) or repository.installed_name(where.file) or where.file
    return Entry(finding.problem, file, where.function, finding.source or "")


def key_of(entry: Entry) -> Entry:
    """A formatter must not make a line new."""
    if entry.file:
        return entry._replace(source="".join(entry.source.split()).replace("'", '"'))
    # With no line, the source is the route, where a stored entry may name a library twice.
    libraries = (
        step.replace("import ", "").partition(" ")[0] for step in entry.source.split(" > ")
    )
    return entry._replace(source=">".join(dict.fromkeys(libraries)))


def covers(known: Entry, found: Entry) -> bool:
    """Compare two keys. An ellipsis stands for the rest of a literal, or of a line that was cut."""
    if known[:-1] != found[:-1]:
        return False
    if found.source.endswith(ELLIPSIS) and known.source.startswith(found.source.rstrip(".")):
        return True
    pieces = known.source.rstrip(".").split(f'{ELLIPSIS}"')
    rest = ".*" if known.source.endswith(ELLIPSIS) else ""
    return bool(re.fullmatch('[^"]*"'.join(map(re.escape, pieces)) + rest, found.source))


def _read_entry(path: str, number: int, table: object) -> tuple[Entry, int, str | None]:
    place = f"{path}: finding {number}"
    fields = documents.check_keys(place, table, _ENTRY_KINDS, ("problem", "file"))
    if fields["problem"] not in PROBLEMS:
        hint = documents.nearest(fields["problem"], PROBLEMS)
        raise SettingError(f"{place}: problem: {fields['problem']!r:.80} is unknown: {hint}")
    if fields.get("places", 1) < 1:
        raise SettingError(f"{place}: places: it must be 1 or more")
    entry = Entry(*(fields.get(key, "") for key in Entry._fields))
    if entry.file:  # A stored entry may hold its line's literals and comment.
        entry = entry._replace(source=elided(entry.source))
    return entry, fields.get("places", 1), fields.get("reason")


def _read(path: str) -> list[tuple[Entry, int, str | None]]:
    document = documents.read_json(path, "baseline", FORMAT, _LARGEST_FILE)
    findings = documents.check_keys(path, document, _KINDS, ("format", "findings"))["findings"]
    return [_read_entry(path, number, table) for number, table in enumerate(findings, 1)]


def read(path: str) -> Counter[Entry]:
    """Return the entries, each with the number of lines that it stands for."""
    places: Counter[Entry] = Counter()
    for entry, count, _ in _read(path):
        places[entry] += count
    return places


def _reasons_in(path: str) -> list[tuple[Entry, str]]:
    """People write these into the file. One that cannot be read is kept beside the new one."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return []
    try:
        return [(key_of(entry), reason) for entry, _, reason in _read(path) if reason]
    except SettingError:
        shutil.copy2(path, f"{path}.old")
        return []


def _reason_field(key: Entry, reasons: list[tuple[Entry, str]]) -> dict[str, str]:
    """Lines that differ only in what is elided share one entry, which keeps all their reasons."""
    fitting = [reason for known, reason in reasons if known == key]
    fitting = fitting or [reason for known, reason in reasons if covers(known, key)]
    return {"reason": "; ".join(dict.fromkeys(fitting))} if fitting else {}


def write(path: str, findings: Iterable[Finding]) -> int:
    """Return the number of entries."""
    reasons = _reasons_in(path)
    lines: dict[Entry, set[object]] = {}
    shown: dict[Entry, Entry] = {}
    for finding in findings:
        entry = entry_of(finding)
        lines.setdefault(key_of(entry), set()).add(finding.where)
        shown.setdefault(key_of(entry), entry)
    entries = [
        {
            **shown[key]._asdict(),
            "places": len(lines[key]),
            **_reason_field(key, reasons),
        }
        for key in sorted(lines, key=lambda key: (key.file, key))
    ]
    documents.write_json(path, {"forkguard": "baseline", "format": FORMAT, "findings": entries})
    return len(entries)
