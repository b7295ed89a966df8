"""The findings that a project has accepted. An entry names no line number and no checkout."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from typing import Iterable

from forkguard import checkout, documents
from forkguard.catalogue import PROBLEMS
from forkguard.diagnosis.model import Entry, Finding
from forkguard.errors import SettingError

FORMAT = 1
_LARGEST_FILE = 16 << 20
_KINDS = {"forkguard": str, "format": int, "findings": list}
_ENTRY_KINDS = {**dict.fromkeys(Entry._fields, str), "places": int, "reason": str}


def _squeezed(source: str | None) -> str:
    """A formatter, or a comment, must not make a line new."""
    return "".join((source or "").partition(" #")[0].split()).replace("'", '"')


def entry_of(finding: Finding) -> Entry:
    where = finding.where
    if not where:
        return Entry(finding.problem, "", "", finding.fork.first.through if finding.fork else "")
    file = checkout.relative(where.file) or checkout.installed_name(where.file) or where.file
    return Entry(finding.problem, file, where.function, finding.source or "")


def key_of(entry: Entry) -> Entry:
    return entry._replace(source=_squeezed(entry.source))


def _read_entry(path: str, number: int, table: object) -> tuple[Entry, int, str | None]:
    place = f"{path}: finding {number}"
    fields = documents.check_keys(place, table, _ENTRY_KINDS, ("problem", "file"))
    if fields["problem"] not in PROBLEMS:
        hint = documents.nearest(fields["problem"], PROBLEMS)
        raise SettingError(f"{place}: problem: {fields['problem']!r:.80} is unknown: {hint}")
    if fields.get("places", 1) < 1:
        raise SettingError(f"{place}: places: it must be 1 or more")
    entry = Entry(*(fields.get(key, "") for key in Entry._fields))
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


def _reasons_in(path: str) -> dict[Entry, str]:
    """People write these into the file. One that cannot be read is kept beside the new one."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return {}
    try:
        return {key_of(entry): reason for entry, _, reason in _read(path) if reason}
    except SettingError:
        shutil.copy2(path, f"{path}.old")
        return {}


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
            **({"reason": reasons[key]} if key in reasons else {}),
        }
        for key in sorted(lines, key=lambda key: (key.file, key))
    ]
    documents.write_json(path, {"forkguard": "baseline", "format": FORMAT, "findings": entries})
    return len(entries)
