"""CPython's own suites give the same result, case by case, with forkguard and without."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import GUARDS, JOBS, Sandbox, pythons_with_own_tests
from support.stacks import need

# The longest first. They mostly sleep, so many run side by side.
SUITES = [
    "test_multiprocessing_fork",
    "test_concurrent_futures",
    "test_signal",
    "test_subprocess",
    "test_threading",
    "test_faulthandler",
    "test_fork1",
    "test_wait4",
    "test_os",
    "test_posix",
    "test_pty",
    "test_site",
]
SIDE_BY_SIDE = 12
UNGUARDED = None
RETRIES = 2

# The watchdog is tested on the newest Python, where its thread exits around each os.fork.
WAYS = [("oldest", "log"), ("oldest", "fix"), *(("newest", guard) for guard in GUARDS)]

# A case belongs here only with its reason in docs/limits.md.
KNOWN_DIFFERENCES = set()


def outcomes_of(python, suite, mode, cases=()):
    # Short, since the path of a socket in it must fit 108 bytes.
    with tempfile.TemporaryDirectory() as directory:
        sandbox = Sandbox(Path(directory))
        guard = [] if mode is UNGUARDED else sandbox.guarded_with(*GUARDS[mode])
        command = [python, JOBS / "cpython_suite.py", "outcomes.json", suite, *cases]
        try:
            result = sandbox.run(*guard, *command, env={"TMPDIR": directory}, timeout=600)
        finally:
            sandbox.close()
        assert result.returncode == 0, result.stderr[-2000:]
        assert bool(list(sandbox.out.glob("*.jsonl"))) == bool(guard)
        assert "fork-deadlock" not in result.stderr
        return json.loads((sandbox.directory / "outcomes.json").read_text())


@pytest.fixture(scope="module")
def pythons():
    found = pythons_with_own_tests()
    need(found, "a Python with CPython's test suite")
    return {"oldest": found[0], "newest": found[-1]}


@pytest.fixture(scope="module")
def first_runs(request, pythons):
    """Those of all selected tests, at once."""
    chosen = [
        item.callspec.params for item in request.session.items if item.module is request.module
    ]
    runs = dict.fromkeys(
        (pythons[test["age"]], test["suite"], mode)
        for test in chosen
        for mode in (UNGUARDED, test["mode"])
    )
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        return {run: pool.submit(outcomes_of, *run) for run in runs}


@pytest.mark.parametrize(("age", "mode"), WAYS)
@pytest.mark.parametrize("suite", SUITES)
def test_each_case_ends_as_it_does_unguarded(pythons, first_runs, age, suite, mode):
    python = pythons[age]
    plain, guarded = (first_runs[python, suite, how].result() for how in (UNGUARDED, mode))
    assert list(plain.values()).count("passed") > len(plain) / 2
    assert guarded.keys() == plain.keys()

    differing = {case for case in plain if plain[case] != guarded[case]} - KNOWN_DIFFERENCES
    for _ in range(RETRIES):  # Side by side, cases miss their deadlines and share socket names.
        if differing:
            plain, guarded = (
                outcomes_of(python, suite, how, differing) for how in (UNGUARDED, mode)
            )
            differing = {case for case in differing if plain[case] != guarded[case]}
    assert {case: (plain[case], guarded[case]) for case in differing} == {}
