"""A report or an explanation as one page, which runs no script and requests nothing."""

from __future__ import annotations

import base64
import hashlib
import math
import os
import time
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple, Sequence

import jinja2

from forkguard import __version__
from forkguard._util import repository
from forkguard._util.text import counted, printable, ranks_phrase, short_path, some_of
from forkguard.diagnosis.calls.wording import arguments
from forkguard.diagnosis.fork_findings import severity_of
from forkguard.diagnosis.model import Finding, Report
from forkguard.diagnosis.stalls.model import Stack
from forkguard.diagnosis.timeline.model import Lane
from forkguard.records.sites import Frame
from forkguard.render import report_text, stall_text, symbols
from forkguard.render.html import sources, wait_graph
from forkguard.render.outcome import Outcome

if TYPE_CHECKING:
    from forkguard.diagnosis.logs.explanation import Explanation

_TEMPLATES = os.path.join(os.path.dirname(__file__), "templates")
_LONGEST_TEXT = 2000
_EVENTS_IN_LANE = 16
_STRIP_CELLS = 128
_UNITS = ((7200, 3600, "h"), (180, 60, "min"), (0, 1, "s"))


class _Axis(NamedTuple):
    length: float  # seconds
    ticks: list[tuple[float, str]]

    def percent(self, seconds: float) -> str:
        return f"{100 * seconds / self.length:.2f}%"


def _axis(lanes: Sequence[Lane]) -> _Axis:
    longest = max([0.01, *(event.end for lane in lanes for event in lane.events)])
    size, unit = next((size, unit) for least, size, unit in _UNITS if longest > least)
    power = 10 ** math.floor(math.log10(longest / size / 5))
    step = next(n * power for n in (1, 2, 5, 10) if 5 * n * power * size >= longest * 0.999)
    steps = math.ceil(longest / size / step)
    ticks = [(n * step * size, f"{n * step:g} {unit}") for n in range(steps + 1)]
    return _Axis(ticks[-1][0], ticks)


def _elapsed(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s"
    return f"{seconds // 3600:.0f}:{seconds // 60 % 60:02.0f}:{int(seconds % 60):02}"


def _abridged(lane: Lane) -> Lane:
    """Keep errors and warnings first, then their causes. Safe forks are dropped first."""
    by_priority = sorted(
        lane.events, key=lambda e: (e.severity == "none", not e.is_cause, e.kind == "fork")
    )
    kept = sorted(by_priority[:_EVENTS_IN_LANE], key=lambda event: event.start)
    return lane._replace(events=tuple(kept))


def _strip(ranks: Sequence[int], world_size: int) -> list[tuple[str, str]]:
    """Return the left edge and width of each run of these ranks, on a bar of all ranks."""
    cells = min(world_size, _STRIP_CELLS)
    filled = {rank * cells // world_size for rank in ranks if rank < world_size}
    starts = sorted(cell for cell in filled if cell - 1 not in filled)
    ends = sorted(cell + 1 for cell in filled if cell + 1 not in filled)
    return [(f"{a / cells:.2%}", f"{(b - a) / cells:.2%}") for a, b in zip(starts, ends)]


def _path(path: str) -> str:
    return repository.installed_name(path) or repository.relative(path) or short_path(path)


def _place(place: Frame | str) -> str:
    return place if isinstance(place, str) else f"{_path(place.file)}:{place.line}"


def _stacks(finding: Finding, report: Report | None = None) -> Iterator[tuple[str, Stack]]:
    """Yield each stack with its heading."""
    if finding.fork:
        fork, first = finding.fork, finding.fork.first
        who = ranks_phrase(fork.ranks) if fork.ranks else f"pid {first.pid}"
        lines = (fork.where, first.source, first.python_stack, first.native_stack)
        yield who, Stack(fork.ranks, (), "rank", "", None, 1, first.through, *lines)
        if trip := finding.trip:
            lines = (trip.tripped_at, trip.source, trip.python_stack, trip.native_stack)
            yield (
                f"its child, pid {first.pid}",
                Stack(fork.ranks, (), "child", "", None, 1, "", *lines),
            )
    elif finding.stall:
        timeline = report.timeline if report else None
        others = timeline.other_stacks.get(finding.stall.began, ()) if timeline else ()
        every = sorted((*finding.stall.stacks, *others), key=lambda stack: bool(stack.thread))
        yield from ((stall_text.whose(stack), stack) for stack in every)


def _printable_value(value: object) -> object:
    """Jinja's `finalize` hook: truncate every value and escape its control characters."""
    if hasattr(value, "__html__"):
        return value
    text = str(value)
    return printable(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}...")


def _page(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_printable_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        abridged=_abridged,
        arguments=arguments,
        drawn=wait_graph.drawn,
        elapsed=_elapsed,
        counted=counted,
        is_installed=repository.installed_name,
        native=symbols.describe,
        path=_path,
        place=_place,
        ranks=ranks_phrase,
        severity=severity_of,
        some_of=some_of,
        strip=_strip,
    )
    environment.globals.update(sources=sources, stacks_of=_stacks, version=__version__)
    with open(os.path.join(_TEMPLATES, "page.css"), encoding="ascii") as file:
        style = file.read()
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = environment.get_template(template).render(style=style, style_digest=digest, **values)
    # Write ASCII, so that the result does not depend on the locale.
    return f"{page}\n".encode("ascii", "xmlcharrefreplace").decode()


def _report_page(report: Report) -> str:
    started = report.started and time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(report.started))
    return _page(
        "report.html",
        report=report,
        directory=short_path(report.directory),
        started=started,
        conclusion=report_text.conclusion(report),
        notes=[text for _, text in report_text.labelled_notes(report)],
        extent=report_text.extent,
        axis=_axis(report.timeline.lanes if report.timeline else ()),
    )


def _explanation_page(explanation: Explanation) -> str:
    from forkguard.render import explanation_text  # `report` must not import the log reader.

    return _page(
        "explanation.html",
        explanation=explanation,
        headings=explanation_text.HEADINGS,
        facts=lambda found: explanation_text.facts_of(found, explanation),
        cited=lambda quotes: [explanation_text.cited(q, len(explanation.logs) > 1) for q in quotes],
    )


def render(outcome: Outcome) -> str:
    result = outcome.result
    return _report_page(result) if isinstance(result, Report) else _explanation_page(result)
