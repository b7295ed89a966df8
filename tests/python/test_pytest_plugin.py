"""pytest --forkguard, run as its users run it."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import FORKGUARD, HEALTHY_MPI, LIBRARY_TEXT, PYTHON, line_of, python, where
from support.stacks import cached

PYTEST = [
    PYTHON,
    "-m",
    "pytest",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:hypothesispytest",
    "--color=no",
]
ASSUMING = "--forkguard-assume=efa"
HAZARD = "import forkguard, pytest\nforkguard.mark_hazard()\n"
MPI = "import pytest\nfrom mpi4py import MPI\n"

FORKER = """
    import os

    def fork():
        child = os.fork()  # blame
        if child == 0:
            os._exit(0)
        os.waitpid(child, 0)
"""

SUITE = """
import contextlib, threading
from forker import fork

def test_first():
    fork()

def test_innocent():
    pass

def test_same_line_again():
    fork()

def test_swallows():
    with contextlib.suppress(RuntimeError):
        for _ in range(200):
            fork()

def test_after_many():
    with contextlib.suppress(RuntimeError):
        fork()

def test_thread():
    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()

@pytest.fixture
def forks_first():
    fork()

@pytest.fixture
def forks_last():
    yield
    fork()

def test_setup(forks_first):
    pass

def test_teardown(forks_last):
    pass

@pytest.mark.xfail
def test_expected_to_fail():
    fork()
    assert False

def test_innocent_too():
    pass
"""
FORKING = {"first", "same_line_again", "swallows", "after_many", "thread", "expected_to_fail"}
OUTCOMES = {
    **{f"test_{name}": "failure" for name in FORKING},
    **dict.fromkeys(("test_setup", "test_teardown"), "error"),
    **dict.fromkeys(("test_innocent", "test_innocent_too"), "passed"),
}
ONE_FORK = "from forker import fork\ndef test_forks():\n    fork()\n"


class Project:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.forker = sandbox.write("tests/forker.py", FORKER)
        self.forking_line = f"tests/forker.py:{line_of(self.forker)} in fork"
        self.results = sandbox.directory / "results.xml"

    def write(self, text, name="test_it.py"):
        return self.sandbox.write(f"tests/{name}", text)

    def run(self, *words, before=(), command=PYTEST, env=None):
        variables = {**HEALTHY_MPI, **(env or {})}
        return self.sandbox.run(*before, *command, *words, env=variables, timeout=240)

    def cases(self, *words, **options):
        """Return the result, and each test's outcome and text."""
        result = self.run(f"--junitxml={self.results}", *words, **options)
        outcomes, texts = {}, {}
        for case in ElementTree.parse(self.results).iter("testcase"):
            name = case.get("name")
            outcomes.setdefault(name, "passed")
            for child in case:
                outcomes[name], texts[name] = child.tag, child.text
        return result, outcomes, texts


@pytest.fixture
def project(sandbox):
    return Project(sandbox)


def check_suite(project, *words, **options):
    result, outcomes, texts = project.cases(*words, **options)
    assert (result.returncode, outcomes) == (1, OUTCOMES)
    assert all(project.forking_line in text for text in texts.values())
    assert "in test_first" in texts["test_first"] or "-n2" in words
    assert "test_first" not in texts["test_same_line_again"]
    assert result.stdout.count("= forkguard =") == 1
    return result


def test_the_real_abort_kills_pytest_and_the_flag_fails_the_tests_instead(project, efa):
    project.write(MPI + SUITE)
    plain = project.run("-s", before=efa)
    assert LIBRARY_TEXT in plain.stderr
    assert "passed" not in plain.stdout

    result = check_suite(project, "--forkguard", "tests/", before=efa)
    assert LIBRARY_TEXT not in result.stdout + result.stderr

    cured = project.run("--forkguard=fix", before=efa)
    assert cured.returncode == 0
    assert project.forking_line in cured.stdout


@pytest.mark.mpi
@pytest.mark.parametrize("words", [(), ("-n2",)])
def test_each_test_that_forks_fails_under_a_profile(project, sandbox, words):
    project.write(MPI + SUITE)
    result = check_suite(project, ASSUMING, *words)
    assert "tests/test_it.py::test_" in result.stdout.partition("= forkguard =")[2]
    assert len(list(sandbox.default_runs.iterdir())) == 1
    (finding,) = json.loads(sandbox.run(FORKGUARD, "report", "--format=json").stdout)["findings"]
    assert (where(finding), finding["count"]) == (
        (str(project.forker), line_of(project.forker)),
        207,
    )


@pytest.mark.pythons
def test_pytest_7_on_python_3_8(project):
    project.write(HAZARD + SUITE)
    package = Path(sys.modules["forkguard"].__file__).parent
    paths = f"{package}/_boot/importable:{cached('pytest-7')}"
    command = [python("3.8"), "-m", "pytest", "-p", "forkguard.pytest_plugin"]
    words = ASSUMING, "--forkguard", "tests"
    check_suite(project, *words, command=command, env={"PYTHONPATH": paths})


def test_forks_outside_tests_are_reported(project):
    project.write(HAZARD + "from forker import fork\nfork()\n", "conftest.py")
    project.write("def test_nothing(): pass\n")
    result = project.run(ASSUMING)
    summary = result.stdout.partition("= forkguard =")[2]
    assert result.returncode == 1
    assert "tests/conftest.py:4" in summary
    assert "1 passed" in summary

    project.write(HAZARD, "conftest.py")
    project.write("from forker import fork\nfork()\ndef test_nothing(): pass\n")
    result = project.run(ASSUMING)
    assert result.returncode == pytest.ExitCode.INTERRUPTED
    assert "ERROR collecting tests/test_it.py" in result.stdout
    assert "tests/test_it.py:2" in result.stdout


@pytest.mark.mpi
@pytest.mark.parametrize("words", [(), ("-n2",)])
def test_children_the_marker_and_the_fixture(project, sandbox, words):
    project.write("from mpi4py import MPI\nfrom forker import fork\nfork()\n", "train.py")
    project.write(
        HAZARD
        + """
import os, sys, threading
from forker import fork

def train():  # os.system does not fork.
    assert os.system(f"mpirun -n 2 {sys.executable} tests/train.py") == 0

def test_job():
    train()

@pytest.mark.forkguard_allow
def test_allowed(forkguard_events):
    assert not forkguard_events
    fork()
    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()
    (event,) = forkguard_events
    assert (event.action, event.count, event.where.function) == ("allowed", 2, "fork")
    train()
    assert {event.rank for event in forkguard_events if event.problem} == {None, 0, 1}

def test_next(forkguard_events):
    assert not forkguard_events

def test_uninstalls():
    forkguard.uninstall()

def test_no_longer_allowed():
    fork()
"""
    )
    out = f"--forkguard-out={sandbox.out}"
    _, outcomes, texts = project.cases(ASSUMING, out, "--strict-markers", *words)
    failed = {name for name, outcome in outcomes.items() if outcome != "passed"}
    assert failed == {"test_job", "test_no_longer_allowed"}
    assert "2 forks on ranks 0, 1" in texts["test_job"]
    assert "tests/train.py:3" in texts["test_job"]
    assert sandbox.finding()["count"] == 3
    assert any(header["tag"] for header in sandbox.records("process"))


@pytest.mark.long
def test_pytests_own_forks_fail_nothing_and_the_jobs_own_cure_holds(project):
    project.write(HAZARD, "conftest.py")
    project.write(
        HAZARD
        + """
import subprocess
forkguard.install(mode="spawn")

def test_cured(forkguard_events):
    subprocess.run(["true"])
    assert [event.action for event in forkguard_events] == ["spawned"]
"""
    )
    assert project.run(ASSUMING, "-n1").returncode == 0


@pytest.mark.mpi
def test_the_fork_server_cures_a_pool_in_a_test(project):
    project.write(
        MPI
        + """
import logging, multiprocessing

def double(number):
    logging.warning("doubling")
    assert number
    return 2 * number

def test_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(double, [1, 2]).get(30) == [2, 4]
"""
    )
    assert project.run(ASSUMING).returncode == 1
    assert project.run(ASSUMING, env={"FORKGUARD_WORKERS": "server"}).returncode == 0


def test_mocks_hide_no_fork(project, sandbox):
    sandbox.write("known.json", '{"forkguard": "baseline", "format": 1, "findings": []}')
    project.write(
        HAZARD
        + """
from forker import fork

def test_mocks(monkeypatch):
    for name in "builtins.open", "os.listdir", "json.loads":
        monkeypatch.setattr(name, None)
    fork()
"""
    )
    result = project.run(ASSUMING, "--forkguard-baseline=known.json")
    assert result.returncode == 1
    assert "by       tests/test_it.py::test_mocks" in result.stdout


def test_accepted_findings_fail_nothing(project, sandbox):
    project.write(HAZARD + ONE_FORK)
    assert project.run(ASSUMING).returncode == 1
    sandbox.run(FORKGUARD, "report", "--write-baseline", "known.json")
    result = project.run(ASSUMING, "--forkguard-baseline=known.json")
    assert (result.returncode, "accepted by the baseline" in result.stdout) == (0, True)

    sandbox.write("pyproject.toml", '[tool.forkguard]\nassume = "efa"\nallow = ["forker"]\n')
    result = project.run("--forkguard")
    assert (result.returncode, "accepted by the rule forker" in result.stdout) == (0, True)


@pytest.mark.long
def test_a_flag_beats_an_ini_option_which_beats_a_variable(project, sandbox):
    project.write("def test_nothing(): pass\n")
    sandbox.write("pytest.ini", "[pytest]\nforkguard = spawn\nforkguard_out = records\n")
    variables = {"FORKGUARD_MODE": "fix"}
    for words, expected in [
        (["--forkguard=log"], "log"),
        (["--forkguard", "tests"], "spawn"),
        (["-o", "forkguard=true"], "fix"),
    ]:
        assert f"forkguard: mode {expected}\n" in project.run(*words, env=variables).stdout
    assert sandbox.report()["findings"] == []
    assert "forkguard: mode" not in project.run("--forkguard=off").stdout


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("--forkguard=rase", "--forkguard: 'rase' is unknown: did you mean raise?"),
        ("-oforkguard=lgo", "forkguard: 'lgo' is unknown: did you mean log?"),
        ("--forkguard-assume=eaf", "did you mean efa?"),
        ("--forkguard-baseline=none.json", "none.json"),
        ("--forkguard-out=/proc/records", "cannot keep records in /proc/records"),
    ],
)
def test_bad_input_is_a_usage_error(project, word, expected):
    result = project.run(word)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert expected in result.stderr
    assert "Traceback" not in result.stderr


def test_a_profile_that_never_applied_fails_the_session(project, sandbox):
    project.write(ONE_FORK)
    # A hazard in an earlier step of the same run says nothing about these tests.
    steps = (
        f'eval "$({FORKGUARD} env --assume efa --out records)"; '
        f'{PYTHON} -c "import forkguard; forkguard.mark_hazard()"; "$@"'
    )
    result = project.run("--forkguard", before=["sh", "-c", steps, "sh"])
    assert result.returncode == 1
    assert "No process started MPI" in result.stdout
    assert len({header["run"] for header in sandbox.records("process")}) == 1
    assert project.run(ASSUMING, "--collect-only").returncode == 0


def test_under_forkguard_run(project, sandbox):
    project.write(HAZARD + ONE_FORK)
    run = [FORKGUARD, "run", "--out", sandbox.out]
    assert project.run("-Werror", before=run).returncode == 0
    result = project.run("--forkguard", "-Werror", before=[*run, "--assume", "efa"])
    assert "1 failed" in result.stdout
    assert where(sandbox.finding()) == (str(project.forker), line_of(project.forker))


RANK_TIMEOUT = "from forkguard.pytest_plugin import rank_sync\nrank_sync.TIMEOUT_SECONDS = {}\n"
RANKS = """
from forker import fork

@pytest.fixture(scope="session", autouse=True)
def together():
    yield
    MPI.COMM_WORLD.barrier()

def test_forks():
    if MPI.COMM_WORLD.rank in {forking}:
        fork()
    MPI.COMM_WORLD.barrier()

def test_later():
    assert MPI.COMM_WORLD.allreduce(1) == 2
"""


def test_ranks_that_are_all_refused_go_on_in_one_run(project, sandbox, efa):
    project.write(MPI + RANKS.format(forking=(0, 1)))
    project.write(RANK_TIMEOUT.format(80), "conftest.py")
    out = f"--forkguard-out={sandbox.out}"
    result = project.run("--forkguard", out, before=[*efa, "mpirun", "-n", "2"])
    assert result.returncode == 1
    assert "1 failed, 1 passed" in result.stdout
    assert "Nothing is known" not in result.stdout
    assert sandbox.finding()["ranks"] == [0, 1]


def test_a_rank_that_is_refused_alone_leaves_no_other_hanging(project, efa):
    project.write(MPI + RANKS.format(forking=(1,)))
    project.write(RANK_TIMEOUT.format(1), "conftest.py")
    result = project.run("--forkguard", before=[*efa, "mpirun", "-n", "2"])
    assert result.returncode == 1
    assert project.forking_line in result.stdout
    assert "rank 1 ends the job" in result.stderr


def test_without_the_flag_it_does_nothing(project, sandbox):
    project.write(
        """
        import os, sys, pytest

        @pytest.mark.forkguard_allow
        def test_untouched():
            ours = {name for name in sys.modules if name.startswith("forkguard")}
            assert ours == {"forkguard", "forkguard.errors", "forkguard.pytest_plugin"}
            assert "libforkguard" not in open("/proc/self/maps").read()
            assert not [name for name in os.environ if name.startswith("FORKGUARD")]

        def test_needs_the_flag(forkguard_events):
            pass
        """
    )
    result, outcomes, _ = project.cases("--strict-markers")
    assert outcomes == {"test_untouched": "passed", "test_needs_the_flag": "skipped"}
    assert "= forkguard =" not in result.stdout
    assert not sandbox.default_runs.exists()


def test_pytest_main_leaves_its_caller_as_it_was(project, sandbox):
    project.write(HAZARD + ONE_FORK)
    script = f"""if True:
        import os, sys, pytest, forkguard
        before = dict(os.environ)
        assert pytest.main(["{ASSUMING}"]) == 1
        assert pytest.main(["--forkguard"]) == 0
        assert dict(os.environ) == before
        assert forkguard.check().verdict == "safe"
    """
    assert sandbox.run(PYTHON, "-c", script).returncode == 0
    assert len(list(sandbox.default_runs.iterdir())) == 2


@pytest.mark.parametrize("workers", [[], ["-n", "1"]])
def test_a_profile_can_apply_from_the_start(sandbox, workers):
    sandbox.write("forker.py", FORKER)
    sandbox.write(
        "test_it.py", "import forker\ndef test_forks(): forker.fork()\ndef test_not(): pass"
    )
    blind = sandbox.run(*PYTEST, ASSUMING, *workers)
    assert (blind.returncode, "2 passed" in blind.stdout) == (1, True)
    result = sandbox.run(*PYTEST, ASSUMING, "--forkguard-assume-from=start", *workers)
    assert "1 failed, 1 passed" in result.stdout
    assert "which applies from the start of pytest" in result.stdout
    assert "fails this session: 1 finding." in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--forkguard-assume-from=start"], "needs a profile"),
        ([ASSUMING, "--forkguard-assume-from=x"], "neither"),
    ],
)
def test_a_bad_start_for_the_profile_is_named(sandbox, flags, message):
    result = sandbox.run(*PYTEST, *flags)
    assert (result.returncode, message in result.stderr) == (4, True)
