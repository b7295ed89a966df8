"""Marks the findings that a baseline or an allow rule accepts. They stay in the report."""

from __future__ import annotations

from collections import Counter
from fnmatch import fnmatchcase
from typing import Iterator, Sequence

from forkguard._util import repository
from forkguard.config.settings import Settings
from forkguard.diagnosis import baseline
from forkguard.diagnosis.model import BaselineEntry, Finding, Report
from forkguard.records.sites import Frame


def _module_names(file: str) -> Iterator[str]:
    installed = repository.installed_name(file)
    path = installed or repository.relative(file) or file
    parts = path[: -len(".py")].split("/") if path.endswith(".py") else path.split("/")
    parts = parts[:-1] if parts[-1] == "__init__" else parts
    # Try every suffix of a project's path, since its packages may be in a directory such as src/.
    for start in range(1 if installed else len(parts)):
        yield ".".join(parts[start:])


def _rule_matches(rule: str, frame: Frame) -> bool:
    module, _, function = rule.partition(":")
    return fnmatchcase(frame.function, function.rpartition(".")[2] or "*") and any(
        fnmatchcase(name, module or "*") or fnmatchcase(name, f"{module}.*")
        for name in _module_names(frame.file)
    )


def _rule_for(finding: Finding, rules: Sequence[str]) -> str | None:
    """Match the blamed line, what it calls, and its child's line. Callers would accept too much."""
    stack = finding.fork.first.python_stack if finding.fork else ()
    inner = stack[: stack.index(finding.where)] if finding.where in stack else ()
    frames = (*inner, *filter(None, [finding.where, finding.trip and finding.trip.tripped_at]))
    return next(
        (rule for rule in rules if any(_rule_matches(rule, frame) for frame in frames)), None
    )


class _BaselineMatcher:
    """An entry accepts at most `places` lines, so that a new copy of a known line is reported."""

    def __init__(self, entries: Counter[BaselineEntry]) -> None:
        self._entries = entries
        self._places: Counter[BaselineEntry] = Counter()
        for entry, places in entries.items():
            self._places[baseline.key_of(entry)] += places
        self._accepted_lines: dict[BaselineEntry, set[Frame | None]] = {}

    def _matching_keys(self, finding: Finding) -> Iterator[BaselineEntry]:
        """Yield the keys that match, the closest first."""
        key = baseline.key_of(baseline.entry_of(finding))
        # An absolute path may be in a checkout on another machine, so try each of its suffixes.
        parts = key.file.split("/") if key.file.startswith("/") else [key.file]
        for start in range(len(parts)):
            tail = key._replace(file="/".join(parts[start:]))
            if tail in self._places:
                yield tail
            yield from (known for known in self._places if baseline.matches(known, tail))

    def has_exact_entry(self, finding: Finding) -> bool:
        return baseline.key_of(baseline.entry_of(finding)) in self._places

    def accepts(self, finding: Finding) -> bool:
        for key in self._matching_keys(finding):
            lines = self._accepted_lines.setdefault(key, set())
            if finding.where in lines or len(lines) < self._places[key]:
                lines.add(finding.where)
                return True
        return False

    def unused(self) -> tuple[BaselineEntry, ...]:
        return tuple(
            entry for entry in self._entries if not self._accepted_lines.get(baseline.key_of(entry))
        )


def accept(report: Report, settings: Settings) -> Report:
    if not (settings.baseline or settings.allow):
        return report
    matcher = _BaselineMatcher(baseline.read(settings.baseline) if settings.baseline else Counter())
    findings = list(report.findings)
    # Exact matches go first, so that a match by ellipsis does not use up their entry.
    order = [(not matcher.has_exact_entry(finding), finding.where or ()) for finding in findings]
    for position in sorted(range(len(findings)), key=order.__getitem__):
        finding = findings[position]
        rule = _rule_for(finding, settings.allow)
        reason = "the baseline" if matcher.accepts(finding) else rule and f"the rule {rule}"
        findings[position] = finding._replace(accepted=reason)
    findings.sort(key=lambda finding: bool(finding.accepted))
    return report._replace(findings=tuple(findings), stale=matcher.unused())
