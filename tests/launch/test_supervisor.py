"""What the caller of `forkguard run` sees of the job: its death, its stops and its status."""

import fcntl
import os
import signal
import termios

import pytest
from support import FORKGUARD, PYTHON, is_alive, wait_until

from forkguard._util import processes

with_and_without_stalls = pytest.mark.parametrize("options", [[], ["--stall-after=600"]])

CALLER = """
    import resource, subprocess, sys
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    print(subprocess.run(sys.argv[1:]).returncode)
"""


@pytest.mark.parametrize("name", ["SEGV", "KILL", "ABRT", "TERM", "INT", "PIPE", "XCPU", "RTMIN"])
def test_the_caller_sees_the_signal_that_ended_the_job(sandbox, name):
    job = ["sh", "-c", f"kill -{name} $$"]
    result = sandbox.run(PYTHON, sandbox.write("caller.py", CALLER), *sandbox.guarded(), *job)
    assert int(result.stdout) == -signal.Signals[f"SIG{name}"]


@pytest.mark.parametrize(("name", "words"), [("SEGV", "Segmentation fault"), ("KILL", "Killed")])
def test_a_fatal_signal_is_reported_once_with_or_without_a_shell(sandbox, name, words):
    job = [*sandbox.guarded(), "sh", "-c", f"kill -{name} $$"]
    for shell in (["bash", "-c", '"$@"; exit $?', "bash"], []):
        result = sandbox.run("prlimit", "--core=0", *shell, *job)
        assert result.returncode == 128 + signal.Signals[f"SIG{name}"]
        assert result.stderr.count(words) == 1


def test_the_core_file_is_the_jobs(sandbox):
    with open("/proc/sys/kernel/core_pattern") as pattern:
        if pattern.read().startswith(("|", "/")):
            pytest.skip("core files go elsewhere on this host")
    shell = ["prlimit", "--core=unlimited", "bash", "-c", '"$@"; exit $?', "bash"]
    result = sandbox.run(*shell, *sandbox.guarded(), "sh", "-c", "kill -SEGV $$")
    assert "(core dumped)" in result.stderr
    (core,) = sandbox.directory.glob("core*")
    assert b"sh -c kill -SEGV $$" in core.read_bytes()


def at_a_terminal(sandbox, script, *words):
    """Start a shell with job control. Return it, and the terminal's keyboard."""
    keyboard, terminal = os.openpty()
    shell = sandbox.start(
        *("bash", "-c", f"exec 2<&0; set -m; {script}", "bash", *words),
        stdin=terminal,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    return shell, keyboard


@with_and_without_stalls
@pytest.mark.parametrize(
    ("body", "keys", "expected"),
    [
        ("os.kill(os.getpid(), SIGSTOP); print('ready')", "", "ready stopped"),
        ("print('ready'); input()", "\x1a", "ready stopped"),
        ("signal(SIGTSTP, SIG_IGN); print('ready'); input()", "\x1a\n", "ready"),
        ("os.setpgrp(); print('ready'); input()", "\n", "ready"),
        ("os.setpgrp(); print('ready'); os.system('read line')", "\n", "ready"),
    ],
    ids=["stops-itself", "ctrl-z", "ignores-ctrl-z", "own-group", "own-group-child"],
)
def test_job_control_works_as_without_forkguard(sandbox, options, body, keys, expected):
    job = [PYTHON, "-c", f"import os; from signal import *; {body}"]
    script = '"$@"; [ $? -gt 128 ] && { echo stopped; fg >/dev/null; }; jobs -p'
    for guard in ([], sandbox.guarded_with(*options)):
        shell, keyboard = at_a_terminal(sandbox, script, *guard, *job)
        lines = [shell.stdout.readline()]
        os.write(keyboard, keys.encode())
        if "stopped" in expected:
            lines.append(shell.stdout.readline())
            os.write(keyboard, b"\n")
        lines.append(shell.communicate(timeout=30)[0])
        assert sorted("".join(lines).split()) == expected.split()
        os.close(keyboard)


def test_a_child_of_timeout_can_read_the_terminal(sandbox):
    job = ["timeout", "60", "head", "-n", "1"]
    shell, keyboard = at_a_terminal(sandbox, '"$@"; echo $?', *sandbox.guarded(), *job)
    os.write(keyboard, b"typed\n")
    assert shell.communicate(timeout=30)[0] == "typed\n0\n"


@with_and_without_stalls
@pytest.mark.parametrize(
    ("stopped", "continued"),
    [("run", "run"), ("job", "job"), ("job", "run"), ("group", "run"), ("group", "group")],
)
def test_run_and_the_job_stop_and_continue_together(sandbox, options, stopped, continued):
    run = sandbox.start(*sandbox.guarded_with(*options), "sh", "-c", "echo $$; read line; exit 7")
    job = int(run.stdout.readline())
    targets = {"run": run.pid, "job": job, "group": -run.pid}
    wait_until(lambda: len(processes.read(run.pid, f"task/{run.pid}/children").split()) == 2)
    os.kill(targets[stopped], signal.SIGSTOP)
    wait_until(lambda: processes.is_stopped(run.pid) and processes.is_stopped(job))
    os.kill(targets[continued], signal.SIGCONT)
    run.communicate("\n", 30)
    assert run.returncode == 7


def test_a_stopped_job_that_is_killed_ends_the_run(sandbox):
    run = sandbox.start(*sandbox.guarded(), "sh", "-c", "echo $$; kill -STOP $$")
    job = int(run.stdout.readline())
    wait_until(lambda: processes.is_stopped(run.pid))
    os.kill(job, signal.SIGKILL)
    assert run.wait(30) == 137


@pytest.mark.namespaces
def test_as_a_containers_first_process_it_reaps_orphans(sandbox):
    script = "orphan=$(sleep 0 & echo $!); while [ -e /proc/$orphan ]; do sleep 0.05; done; exit 7"
    container = [*sandbox.in_mount_namespace(":"), "unshare", "--pid", "--fork", "--mount-proc"]
    assert sandbox.guard("sh", "-c", script, stack=container, timeout=30).returncode == 7


@pytest.fixture
def copy(sandbox):
    """A command whose files the test may break."""
    sandbox.run(FORKGUARD, "bundle", "copy")
    return [sandbox.directory / "copy/forkguard-run"]


@pytest.mark.parametrize("options", [[], ["--stall-after=600"], ["--fail-on=warning"]])
@pytest.mark.parametrize("status", [0, 7])
def test_the_job_may_remove_the_installation(sandbox, copy, options, status):
    job = [PYTHON, "-c", f"import shutil; shutil.rmtree('copy'); exit({status})"]
    result = sandbox.run(*copy, *options, *job)
    assert result.returncode == status
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("fault", ["1 / 0", "raise MemoryError", "os.kill(os.getpid(), 9)"])
def test_a_broken_summary_matters_only_with_fail_on(sandbox, copy, fault):
    sandbox.write("copy/lib/forkguard/cli/summary.py", f"import os\ndef summarise(*_): {fault}")
    for options, job, status in [([], "true", 0), ([], "exit 7", 7), (["--fail-on=error"], ":", 1)]:
        result = sandbox.run(*copy, *options, "sh", "-c", job)
        assert result.returncode == status
        (line,) = result.stderr.splitlines()
        assert "there is no summary" in line


def test_a_signal_during_the_summary_leaves_the_status(sandbox, copy):
    summary = "import os, sys, time\ndef summarise(*_): print(os.getpid(), file=sys.stderr); "
    sandbox.write("copy/lib/forkguard/cli/summary.py", summary + "time.sleep(600)")
    run = sandbox.start(*copy, "sh", "-c", "exit 7")
    summariser = int(run.stderr.readline())
    run.send_signal(signal.SIGUSR1), run.send_signal(signal.SIGTERM)
    assert (run.wait(30), is_alive(summariser)) == (7, False)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "<&- >&- 2>&-", "2>&1 | true"])
def test_a_summary_that_cannot_be_written_leaves_the_status(sandbox, redirection):
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash"]
    job = ["sh", "-c", "(:); sleep 0.1; exit 7"]
    assert sandbox.run(*shell, *sandbox.guarded_with("-v"), *job).returncode == 7


@pytest.mark.namespaces
def test_a_job_that_fills_the_disk_keeps_its_status(sandbox):
    disk = sandbox.in_mount_namespace(
        "mkdir state; mount -t tmpfs -o size=64k,nr_inodes=32 - state"
    )
    fill = (
        "exec 2>&-; cat /dev/zero >state/full; for n in $(seq 32); do true >state/$n; done; exit 7"
    )
    assert sandbox.run(*disk, FORKGUARD, "run", "sh", "-c", fill).returncode == 7
