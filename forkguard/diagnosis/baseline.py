"""Reads and writes baselines: files that list the findings that a project has accepted."""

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
from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.model import BaselineEntry, Finding
from forkguard.errors import SettingError

FORMAT = 1
_LARGEST_FILE = 16 << 20
_KINDS = {"forkguard": str, "format": int, "findings": list}
_ENTRY_KINDS = {**dict.fromkeys(BaselineEntry._fields, str), "places": int, "reason": str}


def entry_of(finding: Finding) -> BaselineEntry:
    where = finding.where
    if not where:
        return BaselineEntry(
            finding.problem, "", "", finding.fork.first.through if finding.fork else ""
        )
    file = repository.relative(where.file) or repository.installed_name(where.file) or where.file
    return BaselineEntry(finding.problem, file, where.function, finding.source or "")


def key_of(entry: BaselineEntry) -> BaselineEntry:
    """Normalise whitespace and quotes, so that reformatting a line does not make it new."""
    if entry.file:
        return entry._replace(source="".join(entry.source.split()).replace("'", '"'))
    # A finding with no line has its `through` text as its source. Keep only the libraries' names,
    # once each: stored entries may have "import torch > torch DataLoader".
    libraries = (
        step.replace("import ", "").partition(" ")[0] for step in entry.source.split(" > ")
    )
    return entry._replace(source=">".join(dict.fromkeys(libraries)))


def matches(known: BaselineEntry, found: BaselineEntry) -> bool:
    """Compare two keys. An ellipsis matches the rest of a literal, or of a truncated line."""
    if known[:-1] != found[:-1]:
        return False
    if found.source.endswith(ELLIPSIS) and known.source.startswith(found.source.rstrip(".")):
        return True
    pieces = known.source.rstrip(".").split(f'{ELLIPSIS}"')
    rest = ".*" if known.source.endswith(ELLIPSIS) else ""
    return bool(re.fullmatch('[^"]*"'.join(map(re.escape, pieces)) + rest, found.source))


def _read_entry(path: str, number: int, table: object) -> tuple[BaselineEntry, int, str | None]:
    place = f"{path}: finding {number}"
    fields = documents.check_keys(place, table, _ENTRY_KINDS, ("problem", "file"))
    if fields["problem"] not in PROBLEMS:
        hint = documents.nearest(fields["problem"], PROBLEMS)
        raise SettingError(f"{place}: problem: {fields['problem']!r:.80} is unknown: {hint}")
    if fields.get("places", 1) < 1:
        raise SettingError(f"{place}: places: must be 1 or more")
    entry = BaselineEntry(*(fields.get(key, "") for key in BaselineEntry._fields))
    if entry.file:  # Older baselines have whole lines, with their literals and comments.
        entry = entry._replace(source=elided(entry.source))
    return entry, fields.get("places", 1), fields.get("reason")


def _read(path: str) -> list[tuple[BaselineEntry, int, str | None]]:
    document = documents.read_json(path, "baseline", FORMAT, _LARGEST_FILE)
    findings = documents.check_keys(path, document, _KINDS, ("format", "findings"))["findings"]
    return [_read_entry(path, number, table) for number, table in enumerate(findings, 1)]


def read(path: str) -> Counter[BaselineEntry]:
    """Return the entries, each with the number of identical source lines that it accepts."""
    places: Counter[BaselineEntry] = Counter()
    for entry, count, _ in _read(path):
        places[entry] += count
    return places


def _reasons_in(path: str) -> list[tuple[BaselineEntry, str]]:
    """Return the reasons that users have added to the file, so that a rewrite keeps them.

    If the file is invalid, copy it to PATH.old instead.
    """
    if not os.path.isfile(path) or not os.path.getsize(path):
        return []
    try:
        return [(key_of(entry), reason) for entry, _, reason in _read(path) if reason]
    except SettingError:
        shutil.copy2(path, f"{path}.old")
        return []


def _reason_field(key: BaselineEntry, reasons: list[tuple[BaselineEntry, str]]) -> dict[str, str]:
    """Lines that differ only in elided text share one entry, which keeps all their reasons."""
    matching = [reason for known, reason in reasons if known == key]
    matching = matching or [reason for known, reason in reasons if matches(known, key)]
    return {"reason": "; ".join(dict.fromkeys(matching))} if matching else {}


def write(path: str, findings: Iterable[Finding]) -> int:
    """Return the number of entries written."""
    reasons = _reasons_in(path)
    groups = group_by(findings, lambda finding: key_of(entry_of(finding)))
    entries = [
        {
            **entry_of(groups[key][0])._asdict(),
            "places": len({finding.where for finding in groups[key]}),
            **_reason_field(key, reasons),
        }
        for key in sorted(groups, key=lambda key: (key.file, key))
    ]
    documents.write_json(path, {"forkguard": "baseline", "format": FORMAT, "findings": entries})
    return len(entries)
