"""`forkguard run` leaves the job as it would have been."""

import fcntl
import json
import os
import shutil
import signal
import termios

import pytest
from support import (
    FORKGUARD,
    PACKAGE,
    PYTHON,
    is_alive,
    processes_in_session,
    python,
    wait_until,
)

inside_and_outside = pytest.mark.parametrize("launcher", [{}, {"PMI_RANK": 0}], ids=["out", "in"])

COUNT_SIGNALS = """
    import os, signal, sys, time
    seen = []
    signal.pthread_sigmask(signal.SIG_BLOCK, [int(sys.argv[1])])
    print(os.getpid())
    while signal.sigtimedwait([int(sys.argv[1])], 0.5 if seen else 30):
        seen.append(1)
    sys.exit(len(seen))
"""


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill $$", 143)])
def test_the_exit_status_is_the_jobs(sandbox, script, status):
    result = sandbox.guard("sh", "-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (status, "", "")


@inside_and_outside
def test_stdin_arguments_and_descriptors_pass_through(sandbox, launcher):
    reading, writing = os.pipe()
    script = f'cat; printf "<%s>" "$@"; echo extra >&{writing}'
    words = ["--mode", "", "a b", "--", "-v"]
    result = sandbox.run(
        *(FORKGUARD, "run", "bash", "-c", script, "bash", *words),
        stdin_text="typed\n",
        pass_fds=[writing],
        env=launcher,
    )
    assert result.stdout == "typed\n<--mode><><a b><--><-v>"
    assert os.read(reading, 99) == b"extra\n"


@inside_and_outside
def test_signal_state_and_environment_are_unchanged(sandbox, launcher):
    def prepare():
        for number in (signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    def observe(*guard):
        options = {"preexec_fn": prepare, "env": {**launcher, "LANG": "C"}}
        signals = sandbox.run(*guard, "grep", "^Sig[BIC]", "/proc/self/status", **options).stdout
        descriptors = sandbox.run(*guard, "ls", "/proc/self/fd", **options).stdout
        variables = sandbox.run(*guard, "env", **options).stdout.splitlines()
        ours = ("FORKGUARD_", "LD_PRELOAD=")
        return signals, descriptors, [line for line in variables if not line.startswith(ours)]

    assert observe(*sandbox.guarded()) == observe()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_job_exactly_once(sandbox, send, number):
    job = sandbox.write("job.py", COUNT_SIGNALS)
    process = sandbox.start(*sandbox.guarded(), PYTHON, job, int(number))
    process.stdout.readline()
    send(process.pid, number)
    assert process.wait(30) == 1


def test_sigkill_also_kills_the_job(sandbox):
    process = sandbox.start(*sandbox.guarded(), PYTHON, sandbox.write("job.py", COUNT_SIGNALS), 10)
    job = int(process.stdout.readline())
    wait_until(lambda: len(processes_in_session(process.pid)) == 3)
    process.kill()
    wait_until(lambda: not is_alive(job) and not processes_in_session(process.pid), 10)


def test_the_job_has_the_terminal_and_gets_ctrl_c_once(sandbox):
    master, terminal = os.openpty()
    job = sandbox.write(
        "job.py", "\n    import os; assert os.tcgetpgrp(0) == os.getpgrp()" + COUNT_SIGNALS
    )
    process = sandbox.start(
        *(*sandbox.guarded(), PYTHON, job, int(signal.SIGINT)),
        stdin=terminal,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    assert process.stdout.readline()
    os.write(master, b"\x03")
    assert process.wait(30) == 1


def test_inside_a_launcher_the_command_replaces_run(sandbox):
    process = sandbox.start(*sandbox.guarded(), "sh", "-c", "echo $$; read x", env={"PMI_RANK": 1})
    assert int(process.stdout.readline()) == process.pid
    assert processes_in_session(process.pid) == [process.pid]


def test_the_jobs_own_preload_stays_first_and_both_see_the_fork(sandbox):
    source = sandbox.write(
        "own.c",
        """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <unistd.h>
        pid_t fork(void) {
            write(1, "own\\n", 4);
            return ((pid_t (*)(void))dlsym(RTLD_NEXT, "fork"))();
        }
        """,
    )
    own = sandbox.directory / "own.so"
    sandbox.run("cc", "-shared", "-fPIC", source, "-o", own)
    job = sandbox.script("print(os.environ['LD_PRELOAD'])\nreap(os.fork())")
    result = sandbox.guard(PYTHON, job, env={"LD_PRELOAD": own, "RANK": 0})
    assert result.stdout == f"{own}:{PACKAGE}/libforkguard.so\nown\n"
    assert [fork["count"] for fork in sandbox.report()["forks"]] == [1]


def test_a_program_built_with_address_sanitizer_runs(sandbox):
    source = sandbox.write("main.c", "#include <unistd.h>\nint main(void) { return fork() < 0; }")
    sandbox.run("cc", "-fsanitize=address", source, "-o", "sanitized")
    result = sandbox.guard("./sanitized")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(sandbox.report()["forks"]) == 1


@pytest.mark.pythons
@pytest.mark.parametrize("workers", ["fork", "server"])
@pytest.mark.parametrize("has_own", [True, False])
def test_the_jobs_own_sitecustomize_runs_and_our_dependencies_are_hidden(sandbox, workers, has_own):
    own = sandbox.write(
        f"own/{'sitecustomize' if has_own else 'other'}.py", "import sys; sys.own_ran = True"
    )
    script = """if True:
        import importlib.util, json, sys
        print(json.dumps([
            getattr(sys.modules.get("sitecustomize"), "__file__", None),
            hasattr(sys, "own_ran"),
            importlib.util.find_spec("elftools") is not None,
            "ctypes" in sys.modules,
            __import__("forkguard").check().verdict,
        ]))"""
    result = sandbox.guard(
        python("3.13"),
        "-c",
        script,
        mode="fix",
        env={"PYTHONPATH": own.parent, "FORKGUARD_WORKERS": workers},
    )
    assert result.stderr == ""
    assert json.loads(result.stdout) == [
        str(own) if has_own else None,
        has_own,
        False,
        False,
        "safe",
    ]


@pytest.mark.pythons
def test_an_installation_under_a_path_with_a_space(sandbox):
    shutil.copytree(PACKAGE, sandbox.directory / "my tools/forkguard")
    job = sandbox.script("import forkguard\nreap(os.fork())\nprint(len(forkguard.events()))")
    result = sandbox.run(
        *(PYTHON, "-m", "forkguard", "run", "--mode", "raise", python("3.9"), job),
        cwd=sandbox.directory / "my tools",
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n", "")


@pytest.mark.namespaces
def test_a_link_that_may_be_passed_to_other_hosts_is_not_in_tmp(sandbox):
    shutil.copytree(PACKAGE, sandbox.directory / "my tools/forkguard")
    command = [PYTHON, "-m", "forkguard", "run", "printenv", "LD_PRELOAD"]

    def run(mount):
        host = sandbox.in_mount_namespace(f"mount -t tmpfs {mount} none /run")
        options = {"cwd": sandbox.directory / "my tools", "env": {"HOME": "/my home"}}
        return sandbox.run(*host, *command, **options)

    assert run("").stdout.startswith("/run/forkguard/")
    refused = run("-o ro")
    assert (refused.returncode, "set XDG_CACHE_HOME" in refused.stderr) == (125, True)


def test_a_script_without_an_interpreter_line_goes_to_the_shell(sandbox):
    sandbox.write("plain", "echo $1").chmod(0o755)
    assert sandbox.guard("./plain", "word").stdout == "word\n"


@pytest.mark.parametrize(("level", "status"), [("error", 1), ("warning", 1), ("never", 0)])
def test_fail_on_fails_a_job_that_passed(sandbox, efa, level, status):
    job = sandbox.script("start_fabric()\ntry: os.fork()\nexcept RuntimeError: pass")
    result = sandbox.run(
        *efa, FORKGUARD, "run", "-q", "--mode=raise", "--fail-on", level, PYTHON, job
    )
    assert result.returncode == status
    assert "refused a fork" in result.stderr
    assert "Full report" not in result.stderr


def test_disable_turns_everything_off(sandbox):
    job = sandbox.script("""
        import forkguard
        forkguard.install(mode="raise")
        reap(os.fork())
        print("libforkguard" in open("/proc/self/maps").read(), forkguard.check().verdict)
    """)
    result = sandbox.guard(PYTHON, job, env={"FORKGUARD_DISABLE": 1})
    assert (result.stdout, result.stderr) == ("False unknown\n", "")
    assert not sandbox.out.exists()

    sandbox.guard("env", "FORKGUARD_DISABLE=1", PYTHON, job)
    assert sandbox.records("fork") == []


def assert_one_line(result, status, *phrases):
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert all(phrase in line for phrase in phrases)


@pytest.mark.parametrize(
    ("words", "env", "status", "phrases"),
    [
        ([], {}, 125, ["no command"]),
        (["--"], {}, 125, ["no command"]),
        (["no-such\x1b[0m"], {}, 127, ["no-such\\x1b", "not found"]),
        ([""], {}, 127, ["not found"]),
        (["/etc/passwd"], {}, 126, ["not executable"]),
        (["/etc"], {}, 126, ["is a directory"]),
        (["--mode", "rase", "pwd"], {}, 125, ["--mode", "'rase'", "did you mean raise"]),
        (["--bogus", "pwd"], {}, 125, ["--bogus"]),
        (["--mode"], {}, 125, ["--mode"]),
        (["--out", "/etc/passwd", "pwd"], {}, 125, ["--out", "not a directory"]),
        (["--out", "", "pwd"], {}, 125, ["--out", "not a path"]),
        (["pwd"], {"FORKGUARD_MODE": "loud"}, 125, ["FORKGUARD_MODE", "'loud'"]),
        (["pwd"], {"FORKGUARD_VERBOSE": "2"}, 125, ["FORKGUARD_VERBOSE", "'2'"]),
        (["pwd"], {"FORKGUARD_DISABLE": "perhaps"}, 125, ["FORKGUARD_DISABLE"]),
        (["--fail-on", "error", "pwd"], {"PMIX_RANK": 0}, 125, ["--fail-on", "forkguard report"]),
    ],
)
def test_bad_input_gets_one_line_before_the_job_starts(sandbox, words, env, status, phrases):
    assert_one_line(sandbox.run(FORKGUARD, "run", *words, env=env), status, *phrases)
    assert not sandbox.default_runs.exists()


def test_a_missing_interpreter_gets_one_line(sandbox):
    sandbox.write("orphan", "#!/no/such/python\n").chmod(0o755)
    assert_one_line(sandbox.guard("./orphan"), 127, "orphan", "/no/such/python")


def test_an_unknown_command_gets_one_line(sandbox):
    assert_one_line(sandbox.run(FORKGUARD, "repot"), 2, "did you mean report")


@inside_and_outside
@pytest.mark.parametrize(
    "kind", ["statically linked", pytest.param("setuid", marks=pytest.mark.root)]
)
def test_a_command_that_cannot_be_guarded_runs_and_is_never_called_clean(sandbox, kind, launcher):
    source = sandbox.write("main.c", "#include <unistd.h>\nint main(void) { fork(); return 0; }")
    sandbox.run("cc", source, "-o", "program", *(["-static"] if kind != "setuid" else []))
    if kind == "setuid":
        os.chown(sandbox.directory / "program", 65534, -1)
        (sandbox.directory / "program").chmod(0o4755)

    result = sandbox.guard("./program", env=launcher)
    assert result.returncode == 0
    assert f"./program is {kind}, so it cannot be guarded" in result.stderr
    report = sandbox.run(FORKGUARD, "report", sandbox.out)
    assert report.returncode == 1
    assert "No process was seen" in report.stdout
    assert "No findings" not in report.stdout + result.stderr
    assert sandbox.report()["coverage"]["processes"] == 0


@pytest.mark.parametrize(
    "wrapper",
    [
        ["env", "LD_PRELOAD=libm.so.6"],
        ["env", "-i"],
        ["sh", "-c", 'unset LD_PRELOAD; exec "$@"', "-"],
    ],
)
def test_a_rank_that_execs_without_the_shim_does_not_count_as_seen(sandbox, wrapper):
    sandbox.guard(*wrapper, PYTHON, "-c", "pass", env={"RANK": 0, "WORLD_SIZE": 1})
    report = sandbox.report()
    assert (report["coverage"]["processes"], report["coverage"]["ranks_seen"]) == (0, [])
    assert "was started without forkguard's variables" in report["notes"][0]


def test_unguarded_helpers_are_noted_once_and_mentioned_only_after_a_failure(sandbox):
    sandbox.run("cc", "-static", sandbox.write("main.c", "int main(void) {}"), "-o", "static")
    script = "for n in 1 2 3; do ./static; LD_PRELOAD= /bin/true; ./missing; done 2>&-; exit $0"
    assert sandbox.guard("sh", "-c", script, 0).stderr == ""
    assert "./static is statically linked" in sandbox.guard("sh", "-c", script, 3).stderr
    unguarded = sandbox.report()["coverage"]["unguarded"]
    assert [item["program"] for item in unguarded] == ["./static", "/bin/true"]
    assert len(sandbox.records("unguarded")) == 4


def test_ctrl_c_ends_a_shell_loop(sandbox):
    script = f"for n in 1 2; do {FORKGUARD} run sh -c 'echo; exec sleep 600'; done"
    process = sandbox.start("bash", "-c", script)
    process.stdout.readline()
    wait_until(lambda: len(processes_in_session(process.pid)) == 4)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
