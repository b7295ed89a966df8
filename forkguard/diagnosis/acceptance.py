"""Marks the findings that a baseline or an allow rule accepts. They stay in the report."""

from __future__ import annotations

from collections import Counter
from fnmatch import fnmatchcase
from typing import Iterator, Sequence

from forkguard._util import repository
from forkguard.config.settings import Settings
from forkguard.diagnosis import baseline
from forkguard.diagnosis.model import Entry, Finding, Report
from forkguard.records.sites import Frame


def _module_names(file: str) -> Iterator[str]:
    installed = repository.installed_name(file)
    path = installed or repository.relative(file) or file
    parts = path[: -len(".py")].split("/") if path.endswith(".py") else path.split("/")
    parts = parts[:-1] if parts[-1] == "__init__" else parts
    # Where a project's packages begin is not known: there may be a src/ above them.
    for start in range(1 if installed else len(parts)):
        yield ".".join(parts[start:])


def _fits(rule: str, frame: Frame) -> bool:
    module, _, function = rule.partition(":")
    return fnmatchcase(frame.function, function.rpartition(".")[2] or "*") and any(
        fnmatchcase(name, module or "*") or fnmatchcase(name, f"{module}.*")
        for name in _module_names(frame.file)
    )


def _rule_for(finding: Finding, rules: Sequence[str]) -> str | None:
    """A rule names the blamed line or a library that it calls. A caller would accept too much."""
    stack = finding.fork.first.python_stack if finding.fork else ()
    inner = stack[: stack.index(finding.where)] if finding.where in stack else ()
    frames = (*inner, *filter(None, [finding.where]))
    return next((rule for rule in rules if any(_fits(rule, frame) for frame in frames)), None)


class _Allowance:
    """Each entry accepts as many lines as it was written for, so that a copy of one is new."""

    def __init__(self, entries: Counter[Entry]) -> None:
        self._entries = entries
        self._room: Counter[Entry] = Counter()
        for entry, places in entries.items():
            self._room[baseline.key_of(entry)] += places
        self._taken: dict[Entry, set[Frame | None]] = {}

    def _keys_for(self, finding: Finding) -> Iterator[Entry]:
        """Yield the entries that fit, the closest first."""
        key = baseline.key_of(baseline.entry_of(finding))
        # The job may have run in a checkout that is not on this machine.
        parts = key.file.split("/") if key.file.startswith("/") else [key.file]
        for start in range(len(parts)):
            tail = key._replace(file="/".join(parts[start:]))
            if tail in self._room:
                yield tail
            yield from (known for known in self._room if baseline.covers(known, tail))

    def is_listed(self, finding: Finding) -> bool:
        return baseline.key_of(baseline.entry_of(finding)) in self._room

    def takes(self, finding: Finding) -> bool:
        for key in self._keys_for(finding):
            taken = self._taken.setdefault(key, set())
            if finding.where in taken or len(taken) < self._room[key]:
                taken.add(finding.where)
                return True
        return False

    def unused(self) -> tuple[Entry, ...]:
        return tuple(
            entry for entry in self._entries if not self._taken.get(baseline.key_of(entry))
        )


def accept(report: Report, settings: Settings) -> Report:
    if not (settings.baseline or settings.allow):
        return report
    allowance = _Allowance(baseline.read(settings.baseline) if settings.baseline else Counter())
    findings = list(report.findings)
    # A line that is listed as it stands comes before one that only fits an ellipsis.
    turns = [(not allowance.is_listed(finding), finding.where or ()) for finding in findings]
    for position in sorted(range(len(findings)), key=turns.__getitem__):
        finding = findings[position]
        rule = _rule_for(finding, settings.allow)
        reason = "the baseline" if allowance.takes(finding) else rule and f"the rule {rule}"
        findings[position] = finding._replace(accepted=reason)
    findings.sort(key=lambda finding: bool(finding.accepted))
    return report._replace(findings=tuple(findings), stale=allowance.unused())
