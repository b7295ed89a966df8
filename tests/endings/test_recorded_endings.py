"""What `run` and `report` say of a failure, with plain Python as the ranks and the launcher."""

import json
import os
import re
import time

import pytest
from support import DATA, FORKGUARD, PYTHON, place, python, validate, where
from support.pythons import PYTHON_VERSIONS, each_python

LAUNCHER = """
    import os, subprocess, sys, time
    def start(rank):
        variables = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "3"}
        return subprocess.Popen(sys.argv[1:], env=variables)
    ranks = [start(rank) for rank in range(3)]
    while None in (ends := [rank.poll() for rank in ranks]) and not any(ends):
        time.sleep(0.01)
    for rank in ranks:
        rank.kill()
        rank.wait()
    sys.exit(any(ends))
"""
RANK = """
    import os, signal, subprocess, sys, time
    def fail():
        {}
    if os.environ["RANK"] == "1":
        time.sleep(0.2)
        fail()
    time.sleep(60)
"""


def fail_rank_1(sandbox, fault, interpreter=PYTHON):
    job = sandbox.write("job.py", RANK.format(fault))
    result = sandbox.guard(PYTHON, sandbox.write("launch.py", LAUNCHER), interpreter, job)
    assert result.returncode == 1
    return job, result, sandbox.report()["ended_by"]


@each_python(PYTHON_VERSIONS)
@pytest.mark.parametrize("hook", ["pass", "sys.excepthook = lambda *_: None"])
def test_an_exception_in_every_python(sandbox, version, hook):
    job, _, ending = fail_rank_1(sandbox, f"{hook}; 1 / 0  # blame", python(version))
    assert (ending["summary"], where(ending)) == ("rank 1 raised ZeroDivisionError", place(job))


@pytest.mark.parametrize(
    ("fault", "summary"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGBUS)", "rank 1 crashed with SIGBUS"),
        ("os._exit(7)", "rank 1 exited with status 7"),
        ("sys.exit('bad input')", "rank 1 exited with status 1"),
        (
            "subprocess.call([sys.executable, '-c', '1/0']); sys.exit(2)",
            "rank 1 exited with status 2",
        ),
        ("raise type('Odd', (Exception,), {'__str__': lambda _: 1 / 0})", "rank 1 raised Odd"),
        (
            "raise type('Made', (Exception,), {'__cause__': property(lambda _: OSError())})",
            "rank 1 raised Made",
        ),
        ("raise ValueError('\\udc80\\x1b[2J')", "rank 1 raised ValueError"),
    ],
)
def test_the_first_death_and_not_the_launchers_kills(sandbox, fault, summary):
    _, result, ending = fail_rank_1(sandbox, fault)
    assert (ending["summary"], ending["ranks"], ending["problem"]) == (summary, [1], None)
    ours = [line for line in result.stderr.splitlines() if line.startswith("forkguard")]
    assert summary in ours[1] and len(ours) < 9


def test_a_sigterm_from_outside_is_told_and_blames_no_rank(sandbox):
    _, result, ending = fail_rank_1(sandbox, "os.kill(os.getpid(), signal.SIGTERM)")
    assert (ending["kind"], ending["ranks"]) == ("cancelled", [])
    assert "rank 1 got SIGTERM, and not from its launcher" in result.stderr


@pytest.mark.parametrize("form", ["text", "html", "markdown", "junit", "sarif", "github"])
def test_a_failure_is_told_in_every_format_and_reaches_no_level(sandbox, form):
    fail_rank_1(sandbox, "raise KeyError")
    result = sandbox.run(FORKGUARD, "report", sandbox.out, "--format", form, "--fail-on=warning")
    assert result.returncode == 0 and "rank 1 raised KeyError" in result.stdout
    assert "No findings" not in result.stdout


@pytest.mark.parametrize("code", ["1 / 0", "raise SystemExit(3)"])
def test_a_lone_process_gets_nothing_added(sandbox, code):
    plain, guarded = sandbox.run(PYTHON, "-c", code), sandbox.guard(PYTHON, "-c", code)
    assert (guarded.returncode, guarded.stderr) == (plain.returncode, plain.stderr)
    assert "The job failed" in sandbox.run(FORKGUARD, "report", sandbox.out).stdout


def test_the_job_sees_no_hook_and_no_handler(sandbox):
    code = (
        "import signal, sys; print(sys.excepthook, sys.excepthook is sys.__excepthook__, sys.exit, "
        "sorted(sys.modules), [l for l in open('/proc/self/status') if l.startswith('SigCgt')])"
    )
    env = {"RANK": 0, "WORLD_SIZE": 1}
    assert (
        sandbox.guard(PYTHON, "-c", code, env=env).stdout == sandbox.run(PYTHON, "-c", code).stdout
    )


def test_an_exit_that_the_job_catches_is_no_failure(sandbox):
    job = sandbox.write(
        "job.py",
        """
        import sys
        for _ in range(1000):
            try:
                try: 1 / 0
                except Exception: sys.exit(1)
            except SystemExit: pass
        """,
    )
    assert sandbox.guard(PYTHON, job, env={"RANK": 0, "WORLD_SIZE": 1}).returncode == 0
    assert sandbox.report()["ended_by"] is None
    assert len(sandbox.records("exception")) <= 64


def test_a_script_that_ends_well_has_dealt_with_its_ranks(sandbox):
    job, launcher = sandbox.write("job.py", RANK.format("1 / 0")), sandbox.write("l.py", LAUNCHER)
    result = sandbox.guard("sh", "-c", f"{PYTHON} {launcher} {PYTHON} {job}; true")
    assert "forkguard" not in result.stderr and sandbox.report()["ended_by"] is None


def test_only_the_last_launch_counts(sandbox):
    first, last = (
        sandbox.write(f"{n}.py", RANK.format(f"raise {n}")) for n in ("KeyError", "OSError")
    )
    launch = f"{PYTHON} {sandbox.write('launch.py', LAUNCHER)} {PYTHON}"
    sandbox.guard("sh", "-c", f"{launch} {first}; {launch} {last}")
    assert sandbox.report()["ended_by"]["summary"] == "rank 1 raised OSError"


def as_rank(sandbox, rank, *command):
    env = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": 1, "MASTER_ADDR": "127.0.0.1"}
    return sandbox.run(*command, env=env)


@pytest.mark.parametrize(
    ("code", "summary"),
    [
        ("os.kill(os.getpid(), 9)", "rank 1 ended without a record, as by a signal"),
        ("1 / 0", "rank 1 raised ZeroDivisionError"),
        ("forkguard.uninstall()", None),
        ("forkguard.install(out='elsewhere')", None),
        ("os.execv('/bin/true', ['true'])", None),
        ("import ctypes; ctypes.CDLL(None)._Exit(0)", None),
    ],
)
@pytest.mark.parametrize("way", ["run", "install"])
def test_with_no_guarded_parent(sandbox, way, code, summary):
    guard = sandbox.guarded() if way == "run" else []
    install = f"forkguard.install(out={str(sandbox.out)!r})" if way == "install" else "pass"
    for rank, own in enumerate(["pass", code]):
        as_rank(sandbox, rank, *guard, PYTHON, "-c", f"import os, forkguard; {install}; {own}")
    ending = sandbox.report()["ended_by"]
    assert (ending and ending["summary"]) == summary


def test_a_rank_on_another_host_may_still_run(sandbox):
    as_rank(sandbox, 0, *sandbox.guarded(), PYTHON, "-c", "import os; os.kill(os.getpid(), 9)")
    for file in sandbox.out.glob("*.jsonl"):
        file.write_text(re.sub(r'"host":"[^"]*"', '"host":"node7"', file.read_text()))
    report = sandbox.report()
    assert report["ended_by"] is None
    assert "No record shows the end of rank 0: still running, or killed." in report["notes"]


def test_children_that_end_well_are_only_counted(sandbox):
    job = sandbox.write(
        "job.py",
        """
        import os
        for status in [0] * 300 + [3, -11]:
            if not (child := os.fork()):  # blame
                os._exit(status) if status >= 0 else os.kill(os.getpid(), -status)
            os.waitid(os.P_PID, child, os.WEXITED) if status else os.wait()
        """,
    )
    assert sandbox.guard(PYTHON, job).stderr == ""
    report = sandbox.report()
    failed = [(child["signal"], child["status"]) for child in report["children"]["failed"]]
    assert (report["children"]["ended_well"], failed) == (300, [(None, 3), (11, None)])
    assert report["ended_by"] is None and len(sandbox.records("death")) == 2
    text = sandbox.run(FORKGUARD, "report", "-v", sandbox.out).stdout
    assert f"forked at job.py:{place(job)[1]} in <module>, was killed by SIGSEGV" in text


@pytest.mark.parametrize(("left", "kind"), [(0, "time-limit"), (3600, "cancelled")])
def test_slurms_end_time_tells_a_time_limit_from_a_cancellation(sandbox, left, kind):
    job = "import time; print(flush=True); time.sleep(60)"
    env = {"SLURM_JOB_END_TIME": int(time.time()) + left}
    process = sandbox.start(*sandbox.guarded(), PYTHON, "-c", job, env=env)
    process.stdout.readline()
    os.killpg(process.pid, 15)
    process.communicate(timeout=30)
    assert sandbox.report()["ended_by"]["kind"] == kind


@pytest.mark.parametrize(
    ("mode", "problem"), [("log", "efa-fork-abort"), ("raise", "efa-fork-abort"), ("fix", None)]
)
def test_a_fatal_fork_is_the_ending(sandbox, fake_libfabric, mode, problem):
    job = sandbox.script(f"start_fabric({str(fake_libfabric('1.11.0'))!r})\nreap(os.fork())\n1 / 0")
    sandbox.guard(PYTHON, job, mode=mode)
    ending = sandbox.report()["ended_by"]
    assert (ending["kind"], ending["problem"]) == (problem or "rank-exception", problem)


def test_stored_records_of_a_failure_still_open(sandbox):
    sample = DATA / "samples/records-format-1-endings"
    for line in (line for path in sample.iterdir() for line in path.read_text().splitlines()):
        validate(json.loads(line), "record")
    ending = sandbox.report(sample)["ended_by"]
    assert (ending["summary"], ending["witnesses"]) == ("rank 1 raised KeyError", [0, 2])
    assert where(ending) == ("/app/train.py", 42)


def test_records_from_before_endings_show_no_failure(sandbox):
    assert sandbox.report(DATA / "samples/records-format-1")["ended_by"] is None


def test_every_type_of_record_fits_the_schema(sandbox):
    fail_rank_1(sandbox, "os.execv(sys.executable, [sys.executable, '-c', '1 / 0'])")
    assert all(map(sandbox.records, ["left", "exception", "end", "death", "stop", "job"]))


def test_a_damaged_rank_number_takes_no_memory(sandbox):
    for path in (DATA / "samples/records-format-1-endings").iterdir():
        text = path.read_text().replace('"rank":1,', f'"rank":{1 << 40},')
        sandbox.write(f"records/{path.name}", text.replace("KeyError", "DistNetworkError"))
    assert sandbox.report()["ended_by"]["ranks"] == []


@pytest.mark.pythons
def test_a_bundle_in_the_oldest_python_gives_the_account(sandbox):
    sandbox.run(FORKGUARD, "bundle", "fg")
    job, launcher = sandbox.write("job.py", RANK.format("1 / 0")), sandbox.write("l.py", LAUNCHER)
    oldest = python("3.8")
    result = sandbox.run(
        "fg/forkguard-run", oldest, launcher, oldest, job, env={"FORKGUARD_PYTHON": oldest}
    )
    assert "cause: rank 1 raised ZeroDivisionError" in result.stderr
