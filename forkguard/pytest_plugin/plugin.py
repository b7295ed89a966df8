"""The hooks that attribute each fork to a test, and fail the test if the fork is dangerous."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Generator, Iterator, Sequence

import pytest

from forkguard._job import api
from forkguard._util.text import printable
from forkguard.catalogue import restart
from forkguard.config.settings import Settings
from forkguard.diagnosis import acceptance, trip_findings
from forkguard.diagnosis.model import Finding, Report, reaches
from forkguard.errors import ForkguardError
from forkguard.pytest_plugin import MARKER, messages
from forkguard.pytest_plugin.deadlocks import end_doomed_children
from forkguard.pytest_plugin.rank_sync import RankSync
from forkguard.pytest_plugin.session_records import NewRecords, SessionRecords
from forkguard.records.sites import ForkEvent
from forkguard.records.trips import Trip

_Wrapper = Generator[None, Any, None]
_ALLOWED = "FORKGUARD_ALLOWED_TEST"  # Read by the shim, in every thread and child.
_FINDING_KEYS = "forkguard_findings"  # A report's attribute, which xdist sends to the controller.


class Events(Sequence[ForkEvent]):
    """The forks since the current test began. Every access reads the new records."""

    def __init__(self, plugin: SessionPlugin) -> None:
        self._plugin = plugin

    def __getitem__(self, index: Any) -> Any:
        return self._plugin.events_of_test()[index]

    def __len__(self) -> int:
        return len(self._plugin.events_of_test())

    def __repr__(self) -> str:
        return repr([f"{event.verdict}, {event.action}: {event.where}" for event in self])


class SessionPlugin:
    def __init__(self, chosen: Settings, records: SessionRecords, rank_sync: RankSync) -> None:
        self.events = Events(self)
        self._chosen, self._records, self._rank_sync = chosen, records, rank_sync
        self._pending = NewRecords([], [])
        self._test_events: dict[tuple[str, int], ForkEvent] = {}
        self._tests_by_finding: dict[str, dict[str, None]] = {}  # Each is an ordered set.
        self._report: Report | None = None
        self._is_inconclusive = False

    def _read_records(self) -> None:
        new = self._records.read_new()
        if new is None:
            return
        self._pending.files.extend(new.files)
        self._pending.repeats.extend(new.repeats)
        for file in new.files:
            for site, event in file.events.items():
                earlier = self._test_events.get((file.name, site))
                count = event.count + (earlier.count if earlier else 0)
                self._test_events[file.name, site] = event._replace(count=count)
                if event.action == "refused" and event.pid == os.getpid():
                    self._rank_sync.had_refusal = True

    def events_of_test(self) -> list[ForkEvent]:
        self._read_records()
        return list(self._test_events.values())

    def _is_failing(self, finding: Finding) -> bool:
        if self._chosen.fail_on or not finding.fork or finding.problem == restart.PROBLEM:
            return reaches([finding], self._chosen.fail_on or "error")
        first = finding.fork.first
        is_dangerous = not first.is_cured and first.verdict != "unknown"
        return reaches([finding], "warning" if is_dangerous else "error")

    def _failing_trips_of(self, new: NewRecords) -> Iterator[Trip]:
        for trip in trip_findings.standing(new.files):
            report = self._records.report_on([])
            report = report._replace(findings=tuple(trip_findings.findings([trip])))
            if any(map(self._is_failing, acceptance.accept(report, self._chosen).findings)):
                yield trip

    def failing_trips(self) -> Iterator[Trip]:
        """Yield the children of the current test that will fail it."""
        self._read_records()
        return self._failing_trips_of(self._pending)

    def _take_pending(self) -> NewRecords:
        self._read_records()
        new, self._pending = self._pending, NewRecords([], [])
        return new

    def _apply_findings(self, report: pytest.TestReport | pytest.CollectReport, node: Any) -> None:
        """Fail this report if a dangerous fork happened since the last one."""
        self._read_records()
        if not self._pending.files:
            return
        new = self._take_pending()
        if report.failed:  # A child's error from CUDA is a finding only if something then fails.
            self._records.note_failed_test(new.files)
        try:
            findings = acceptance.accept(self._records.report_on(new.files), self._chosen).findings
        except Exception:  # A fixture may have mocked open(). Try again after its teardown.
            self._pending = new
            return
        setattr(report, _FINDING_KEYS, [messages.key(finding) for finding in findings])
        failing = list(filter(self._is_failing, findings))
        if not failing:
            return
        end_doomed_children(self._failing_trips_of(new))
        text = messages.failure(failing, new.repeats)
        if report.failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("forkguard", text)  # type: ignore[union-attr]
        else:
            text = f"{report.longreprtext}\n\n{text}" if report.failed else text
            failed = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), "call")
            report.longrepr = node.repr_failure(failed.excinfo)
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)

    def pytest_report_header(self) -> str:
        return messages.header(self._chosen)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._take_pending()  # Forks in conftest files appear only in the summary.

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> _Wrapper:
        outcome = yield
        if not outcome.excinfo:
            self._apply_findings(outcome.get_result(), collector)
            self._records.restore_settings()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> _Wrapper:
        self._test_events.clear()
        if item.get_closest_marker(MARKER):
            # allow() works even if the test clears os.environ.
            with api.allow(), pytest.MonkeyPatch.context() as patch:
                patch.setenv(_ALLOWED, "1")
                yield
        else:
            yield
        self._records.restore_settings()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> _Wrapper:
        outcome = yield
        if outcome.excinfo:
            return
        report = outcome.get_result()
        self._apply_findings(report, item)
        if call.when == "call" or (call.when == "setup" and not report.passed):
            was_interrupted = call.excinfo is not None and self._rank_sync.had_refusal
            self._rank_sync.finish_test(was_interrupted=was_interrupted)
            self._rank_sync.had_refusal = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if self._rank_sync.exit_reason:
            # Skip the fixtures' teardown, which may wait for the other ranks.
            with contextlib.suppress(AttributeError):
                item.session._setupstate.stack.clear()
            pytest.exit(self._rank_sync.exit_reason, pytest.ExitCode.TESTS_FAILED)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        for key in getattr(report, _FINDING_KEYS, ()):
            self._tests_by_finding.setdefault(key, {})[report.nodeid or "the collection"] = None

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            return
        try:
            self._report = report = acceptance.accept(self._records.session_report(), self._chosen)
        except ForkguardError as error:
            pytest.exit(printable(f"forkguard: {error}"), pytest.ExitCode.USAGE_ERROR)
        has_run_tests = session.testscollected and not session.config.option.collectonly
        self._is_inconclusive = bool(
            report.blindness and has_run_tests and self._chosen.fail_on != "never"
        )
        has_passed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if has_passed and (self._is_inconclusive or any(map(self._is_failing, report.findings))):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        report = self._report
        if report is None:
            return
        failing = list(filter(self._is_failing, report.findings))
        failure = messages.session_failure(failing, self._is_inconclusive)
        terminalreporter.section("forkguard", red=bool(failure))
        terminalreporter.write(messages.summary(report, self._tests_by_finding))
        if failure:
            terminalreporter.write_line(failure, red=True, bold=True)

    def close(self) -> None:
        self._read_records()  # If a conftest file failed, no hook has read them.
        end_doomed_children(self._failing_trips_of(self._pending))
        self._rank_sync.close()
