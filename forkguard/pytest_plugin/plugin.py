"""The hooks that lay each fork to a test, and fail it."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Generator, Sequence

import pytest

from forkguard._job import api
from forkguard._util.text import printable
from forkguard.catalogue import restart
from forkguard.config.settings import Settings
from forkguard.diagnosis import acceptance
from forkguard.diagnosis.model import Finding, Report, reaches
from forkguard.errors import ForkguardError
from forkguard.pytest_plugin import MARKER, wording
from forkguard.pytest_plugin.ledger import Ledger, News
from forkguard.pytest_plugin.ranks import Ranks
from forkguard.records.sites import ForkEvent

_Wrapper = Generator[None, Any, None]
_ALLOWED = "FORKGUARD_ALLOWED_TEST"  # Read by the shim, in every thread and child.
_BLAMED = "forkguard_blamed"  # An attribute of a report, which xdist carries to the controller.


class Events(Sequence[ForkEvent]):
    """The forks since the current test began. Each look brings it up to date."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    def __getitem__(self, index: Any) -> Any:
        return self._judge.events_of_test()[index]

    def __len__(self) -> int:
        return len(self._judge.events_of_test())

    def __repr__(self) -> str:
        return repr([f"{event.verdict}, {event.action}: {event.where}" for event in self])


class Judge:
    def __init__(self, chosen: Settings, ledger: Ledger, ranks: Ranks) -> None:
        self.events = Events(self)
        self._chosen, self._ledger, self._ranks = chosen, ledger, ranks
        self._unjudged = News([], [])
        self._of_test: dict[tuple[str, int], ForkEvent] = {}
        self._blamed: dict[str, dict[str, None]] = {}  # The tests of each finding, in order.
        self._report: Report | None = None
        self._is_blind = False

    def _catch_up(self) -> None:
        news = self._ledger.news()
        self._unjudged.files.extend(news.files)
        self._unjudged.repeats.extend(news.repeats)
        for file in news.files:
            for site, event in file.events.items():
                earlier = self._of_test.get((file.name, site))
                count = event.count + (earlier.count if earlier else 0)
                self._of_test[file.name, site] = event._replace(count=count)
                self._ranks.has_refused |= event.action == "refused" and event.pid == os.getpid()

    def events_of_test(self) -> list[ForkEvent]:
        self._catch_up()
        return list(self._of_test.values())

    def _fails(self, finding: Finding) -> bool:
        if self._chosen.fail_on or not finding.fork or finding.problem == restart.PROBLEM:
            return reaches([finding], self._chosen.fail_on or "error")
        first = finding.fork.first
        is_dangerous = not first.is_cured and first.verdict != "unknown"
        return reaches([finding], "warning" if is_dangerous else "error")

    def _take_news(self) -> News:
        self._catch_up()
        news, self._unjudged = self._unjudged, News([], [])
        return news

    def _judge(self, report: pytest.TestReport | pytest.CollectReport, node: Any) -> None:
        news = self._take_news()
        if not news.files:
            return
        try:
            findings = acceptance.accept(self._ledger.report_on(news.files), self._chosen).findings
        except Exception:  # A fixture may have mocked open(). Its teardown brings another try.
            self._unjudged = news
            return
        setattr(report, _BLAMED, [wording.key(finding) for finding in findings])
        failing = list(filter(self._fails, findings))
        if not failing:
            return
        text = wording.failure(failing, news.repeats)
        if report.failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("forkguard", text)  # type: ignore[union-attr]
        else:
            text = f"{report.longreprtext}\n\n{text}" if report.failed else text
            failed = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), "call")
            report.longrepr = node.repr_failure(failed.excinfo)
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)

    def pytest_report_header(self) -> str:
        return wording.header(self._chosen)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._take_news()  # Those of conftest files belong to no node. The summary has them.

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> _Wrapper:
        outcome = yield
        if not outcome.excinfo:
            self._judge(outcome.get_result(), collector)
            self._ledger.resume()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> _Wrapper:
        self._of_test.clear()
        with contextlib.ExitStack() as stack:
            if item.get_closest_marker(MARKER):
                stack.enter_context(api.allow())  # It holds if the test clears the environment.
                stack.enter_context(pytest.MonkeyPatch.context()).setenv(_ALLOWED, "1")
            yield
        self._ledger.resume()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> _Wrapper:
        outcome = yield
        if outcome.excinfo:
            return
        report = outcome.get_result()
        self._judge(report, item)
        if call.when == "call" or (call.when == "setup" and not report.passed):
            was_cut_short = call.excinfo is not None and self._ranks.has_refused
            self._ranks.finish_test(was_cut_short=was_cut_short)
            self._ranks.has_refused = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if self._ranks.trouble:
            # The fixtures are left standing: their teardown may wait for the other ranks.
            with contextlib.suppress(AttributeError):
                item.session._setupstate.stack.clear()
            pytest.exit(self._ranks.trouble, pytest.ExitCode.TESTS_FAILED)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        for key in getattr(report, _BLAMED, ()):
            self._blamed.setdefault(key, {})[report.nodeid or "the collection"] = None

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            return
        try:
            self._report = report = acceptance.accept(self._ledger.whole(), self._chosen)
        except ForkguardError as error:
            pytest.exit(printable(f"forkguard: {error}"), pytest.ExitCode.USAGE_ERROR)
        has_run_tests = session.testscollected and not session.config.option.collectonly
        self._is_blind = bool(
            report.blindness and has_run_tests and self._chosen.fail_on != "never"
        )
        has_passed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if has_passed and (self._is_blind or any(map(self._fails, report.findings))):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        report = self._report
        if report is None:
            return
        failing = list(filter(self._fails, report.findings))
        verdict = wording.verdict(failing, self._is_blind)
        terminalreporter.section("forkguard", red=bool(verdict))
        terminalreporter.write(wording.summary(report, self._blamed))
        if verdict:
            terminalreporter.write_line(verdict, red=True, bold=True)

    def close(self) -> None:
        self._catch_up()  # No hook follows a conftest file that fails.
        self._ranks.close()
