"""Keeping records never harms the job, whatever happens to their directory or its descriptors."""

import os
import signal
import stat

import pytest
from support import FORKGUARD, PYTHON, place, where

REFUSED = "try: os.fork()  # blame\nexcept RuntimeError: print('finished')\n"
DIAGNOSIS = "refused a fork that would abort the job"


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("mount -t tmpfs -o size=4k full records; head -c 4k /dev/zero >records/x", "no room"),
        ("mount -t tmpfs -o ro sealed records", "read-only"),
    ],
    ids=["full", "read-only"],
)
@pytest.mark.namespaces
def test_an_unwritable_directory_does_not_harm_the_job(sandbox, efa, setup, cause):
    job = sandbox.script("reap(os.fork())\nstart_fabric()\n" + REFUSED)
    result = sandbox.guard(
        PYTHON, job, mode="raise", stack=sandbox.in_mount_namespace(f"mkdir records; {setup}") + efa
    )
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert DIAGNOSIS in result.stderr
    assert f"job.py:{place(job)[1]}" in result.stderr
    assert cause in result.stderr
    assert "No process was seen" in result.stderr


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        ("import shutil; shutil.rmtree('records')", "it does not exist"),
        (
            "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
            "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
            "there is no room",
        ),
        (
            "import resource, forkguard; forkguard.install(); "
            "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))",
            "no descriptor is free",
        ),
    ],
    ids=["deleted", "file size limit", "descriptor limit"],
)
def test_records_that_fail_in_the_middle_of_the_job(sandbox, efa, harm, cause):
    job = sandbox.script(f"start_fabric()\n{harm}\n{REFUSED}")
    result = sandbox.guard(PYTHON, job, mode="raise", stack=efa)
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert DIAGNOSIS in result.stderr
    assert f"not kept in {sandbox.out}: {cause}" in result.stderr
    report = sandbox.run(FORKGUARD, "report", sandbox.out)
    assert report.returncode != 0
    assert "No findings" not in report.stdout + result.stderr


def test_a_deleted_file_is_written_again_with_the_whole_count(sandbox):
    job = sandbox.script("""
        for turn in range(5):
            if turn == 3:
                os.system("rm records/*")
            reap(os.fork())  # blame
    """)
    sandbox.guard(PYTHON, job)
    assert [f["count"] for f in sandbox.report()["forks"] if where(f) == place(job)] == [5]


@pytest.mark.parametrize("first_closed", [0, 3])
def test_a_job_that_reuses_every_descriptor_gets_none_of_our_bytes(sandbox, efa, first_closed):
    job = sandbox.script(f"""
        reap(os.fork())
        start_fabric()
        os.closerange({first_closed}, 4096)
        for number in range(300):
            os.set_inheritable(os.open(f"data-{{number}}", os.O_WRONLY | os.O_CREAT), True)
        try: os.fork()  # blame
        except RuntimeError: os._exit(0)
    """)
    result = sandbox.guard(PYTHON, job, mode="raise", stack=efa)
    assert result.returncode == 0
    assert [path.stat().st_size for path in sandbox.directory.glob("data-*")] == [0] * 300
    assert where(sandbox.finding()) == place(job)
    assert (DIAGNOSIS in result.stderr) == (first_closed == 3)
    assert "efa-fork-abort" in result.stderr, "the summary has it either way"


def test_the_message_gets_past_a_capture_of_stderr(sandbox, efa):
    capture = "saved = os.dup(2)\nos.dup2(os.open('captured', os.O_WRONLY | os.O_CREAT), 2)\n"
    job = sandbox.script(f"start_fabric()\n{capture}{REFUSED}")
    assert DIAGNOSIS in sandbox.guard(PYTHON, job, mode="raise", stack=efa).stderr
    assert (sandbox.directory / "captured").read_text() == ""


def test_a_closed_stderr_pipe_does_not_kill_the_job(sandbox, efa):
    reading, writing = os.pipe()
    os.close(reading)
    restore = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)"
    job = sandbox.script(f"{restore}\nstart_fabric()\n{REFUSED}")
    result = sandbox.guard(PYTHON, job, mode="raise", stack=efa, stderr=writing)
    assert (result.returncode, result.stdout) == (0, "finished\n")


def test_after_sigkill_the_count_is_a_close_lower_bound(sandbox):
    job = sandbox.script("for _ in range(500): reap(os.fork())\nos.kill(os.getpid(), 9)")
    assert sandbox.guard(PYTHON, job).returncode == 128 + signal.SIGKILL
    (fork,) = sandbox.report()["forks"]
    assert not fork["count_is_exact"]
    assert 500 / 1.125 <= fork["count"] <= 500
    assert "at least" in sandbox.run(FORKGUARD, "report", "-v", sandbox.out).stdout


def test_records_are_private_and_hold_no_arguments_or_variables(sandbox):
    job = sandbox.script("reap(os.fork())")
    sandbox.guard(PYTHON, job, "--token=hunter2", env={"SECRET": "hunter2"}, umask=0)
    (file,) = sandbox.process_files()
    assert (stat.S_IMODE(sandbox.out.stat().st_mode), stat.S_IMODE(file.stat().st_mode)) == (
        0o700,
        0o600,
    )
    assert "hunter2" not in file.read_text()


def test_tools_that_never_fork_leave_no_file(sandbox):
    sandbox.guard("sh", "-c", "for n in $(seq 200); do /bin/true; done")
    assert len(sandbox.process_files()) == 1


def test_report_alone_finds_the_last_run(sandbox):
    for name in ("first.py", "second.py"):
        job = sandbox.script("reap(os.fork())  # blame", name)
        sandbox.run(FORKGUARD, "run", PYTHON, job)
    assert [where(fork) for fork in sandbox.report("-v")["forks"]] == [place(job)]


def test_jobs_that_a_launcher_does_not_tell_apart_are_separate_runs(sandbox):
    for name in ("first.py", "second.py", "third.py"):
        job = sandbox.script("reap(os.fork())  # blame", name)
        for rank in (0, 1):
            sandbox.run(FORKGUARD, "run", PYTHON, job, env={"RANK": rank, "WORLD_SIZE": 2})
    assert [(where(f), f["ranks"]) for f in sandbox.report("-v")["forks"]] == [(place(job), [0, 1])]
