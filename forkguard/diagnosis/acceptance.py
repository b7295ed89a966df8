"""Marks the findings that a baseline or an allow rule accepts. They stay in the report."""

from __future__ import annotations

from collections import Counter
from fnmatch import fnmatchcase
from typing import Iterator, Sequence

from forkguard import checkout
from forkguard.diagnosis import baseline
from forkguard.diagnosis.model import Entry, Finding, Report
from forkguard.settings import Settings
from forkguard.sites import Frame


def _module_names(file: str) -> Iterator[str]:
    installed = checkout.installed_name(file)
    path = installed or checkout.relative(file) or file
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

    def _key_for(self, finding: Finding) -> Entry:
        key = baseline.key_of(baseline.entry_of(finding))
        if key in self._room or not key.file.startswith("/"):
            return key
        # The job ran in a checkout that is not on this machine.
        parts = key.file.split("/")
        tails = (key._replace(file="/".join(parts[start:])) for start in range(1, len(parts)))
        return next((tail for tail in tails if tail in self._room), key)

    def takes(self, finding: Finding) -> bool:
        key = self._key_for(finding)
        taken = self._taken.setdefault(key, set())
        if len(taken) < self._room[key]:
            taken.add(finding.where)
        return finding.where in taken

    def unused(self) -> tuple[Entry, ...]:
        return tuple(
            entry for entry in self._entries if not self._taken.get(baseline.key_of(entry))
        )


def accept(report: Report, settings: Settings) -> Report:
    if not (settings.baseline or settings.allow):
        return report
    allowance = _Allowance(baseline.read(settings.baseline) if settings.baseline else Counter())
    findings = list(report.findings)
    for position in sorted(range(len(findings)), key=lambda at: findings[at].where or ()):
        finding = findings[position]
        rule = _rule_for(finding, settings.allow)
        reason = "the baseline" if allowance.takes(finding) else rule and f"the rule {rule}"
        findings[position] = finding._replace(accepted=reason)
    findings.sort(key=lambda finding: bool(finding.accepted))
    return report._replace(findings=tuple(findings), stale=allowance.unused())
