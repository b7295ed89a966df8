"""Runs one of CPython's suites, or the named cases of it, and writes each case's outcome.

cpython_suite.py OUTCOMES.json SUITE [CASE...]
"""

import json
import sys
import unittest

from test import support

# Python 3.13.0 can deadlock with no guard too, when a pool shuts down as a task fails to pickle.
HANG_BY_THEMSELVES = (".test_shutdown_deadlock_pickle", ".test_processes_terminate")


def cases_of(suite):
    for member in suite:
        yield from cases_of(member) if isinstance(member, unittest.TestSuite) else [member]


class Result(unittest.TextTestResult):
    def startTest(self, test):
        outcomes[test.id()] = "passed"
        super().startTest(test)


if __name__ == "__main__":
    path, name, *wanted = sys.argv[1:]
    del sys.argv[1:]
    support.use_resources = []  # Or the suites would reach for the internet.
    support.verbose = 0
    outcomes = {}
    suite = unittest.defaultTestLoader.loadTestsFromName(f"test.{name}")
    chosen = [case for case in cases_of(suite) if not wanted or case.id() in wanted]
    chosen = [case for case in chosen if not case.id().endswith(HANG_BY_THEMSELVES)]
    result = unittest.TextTestRunner(resultclass=Result).run(unittest.TestSuite(chosen))
    for word, cases in ("skipped", result.skipped), ("failed", result.failures + result.errors):
        for case, _ in cases:
            outcomes[getattr(case, "test_case", case).id()] = word  # A subtest stands for its case.
    with open(path, "w") as file:
        json.dump(outcomes, file)
