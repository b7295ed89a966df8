"""--on-finding: once for each finding, while the job runs, and without changing the job."""

import http.server
import json
import os
import socket
import threading

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    IMPORTABLE,
    JOBS,
    LIBRARY_TEXT,
    PYTHON,
    REPOSITORY,
    is_alive,
    line_of,
    place,
    slurm,
    validate,
    wait_until,
    where,
)

RECIPES = REPOSITORY / "examples/on-finding"
APPENDS = "cat >>told"
PRELUDE = """
import forkguard, os, time
forkguard.mark_hazard()
def told():
    return os.path.exists(here + "/told") and open(here + "/told").read().count("\\n")
here = os.getcwd()
"""
# The job ends only once the command has run for both lines.
TWO_LINES = """
os.chdir("/")
for _ in range(3):
    reap(os.fork())  # first
    reap(os.fork())  # second
while told() < 2:
    time.sleep(0.02)
"""
ONE_LINE = "reap(os.fork())  # blame\n"
RANKS = ["sh", "-c", 'for r in 0 1 2; do RANK=$r "$@" & p="$p $!"; done; wait $p', "sh"]


def guard(command=APPENDS, *options):
    return [FORKGUARD, "run", "--out", "records", "--assume=efa", "--on-finding", command, *options]


def told(sandbox):
    path = sandbox.directory / "told"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture(params=["around", "inside"])
def launch(request):
    def words(*guarding):
        guarding = guard(*guarding)
        return [*guarding, *RANKS] if request.param == "around" else [*RANKS, *guarding]

    return words


def test_each_finding_is_told_once_while_the_job_runs(sandbox, launch):
    job = sandbox.script(PRELUDE + TWO_LINES)
    result = sandbox.run(*launch(), PYTHON, job, env={"SLURM_JOB_ID": 12})
    assert result.returncode == 0
    assert sorted(map(where, told(sandbox))) == [place(job, "# first"), place(job, "# second")]
    report = sandbox.report()
    for finding in told(sandbox):
        assert finding["run"]["jobs"] == ["12"]
        validate({**report, "run": finding["run"], "findings": [finding]}, "report")


def test_a_finding_in_the_jobs_last_moment_is_told_before_it_ends(sandbox, launch):
    sandbox.run(
        *launch(f"sleep 0.5; {APPENDS}"),
        PYTHON,
        sandbox.script(PRELUDE + ONE_LINE),
        stderr=None,
        stdout=None,
    )
    assert len(told(sandbox)) == 1


def test_an_accepted_finding_is_not_told(sandbox, launch):
    sandbox.run(*launch(APPENDS, "--allow", "job"), PYTHON, sandbox.script(PRELUDE + ONE_LINE))
    assert told(sandbox) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo broken; exit 3", "the on-finding command exited with status 3"),
        ("./absent", "the on-finding command exited with status 127"),
        ("kill -KILL 0", "the on-finding command was killed by SIGKILL"),
        ("printf '\\033[2J::error::x'", "forkguard: on-finding: \\x1b[2J::error::x"),
    ],
)
def test_a_bad_command_changes_nothing(sandbox, launch, command, message):
    job = sandbox.script(PRELUDE + ONE_LINE + "os.write(1, b'finished\\n')")
    result = sandbox.run(*launch(command), PYTHON, job)
    assert (result.returncode, result.stdout) == (0, "finished\n" * 3)
    assert result.stderr.count(message) == 1
    assert where(sandbox.finding()) == place(job)


@pytest.mark.long
def test_a_command_that_hangs_is_killed_with_its_children(sandbox, launch):
    job = sandbox.script(PRELUDE + ONE_LINE)
    result = sandbox.run(*launch("sleep 600 & echo $! >pid; exec yes"), PYTHON, job)
    assert result.returncode == 0
    assert "the on-finding command did not finish in 10 s, and was killed" in result.stderr
    wait_until(lambda: not is_alive(int((sandbox.directory / "pid").read_text())))


@pytest.mark.parametrize("adopts", [False, True])
def test_the_job_sees_no_child_and_shares_no_descriptor(sandbox, adopts):
    body = f"""
import signal
ctypes.CDLL(None).prctl(36, {int(adopts)})  # PR_SET_CHILD_SUBREAPER, as for pid 1
os.set_inheritable(os.open("private", os.O_CREAT), True)
reap(os.fork())
signal.signal(signal.SIGCHLD, lambda *_: print("signalled"))
while not told():
    time.sleep(0.02)
time.sleep(0.3)
try:
    print(os.wait())
except ChildProcessError:
    print("no child")
"""
    command = f"ls -l /proc/$$/fd >seen; env >>seen; grep SigBlk /proc/$$/status >>seen; {APPENDS}"
    job = sandbox.script(PRELUDE + body)
    result = sandbox.run(*guard(command), PYTHON, job, env={"PMIX_RANK": 0})
    seen = (sandbox.directory / "seen").read_text()
    assert result.stdout == "no child\n"
    assert [word for word in ("private", "PMIX_RANK", "LD_PRELOAD") if word in seen] == []


def test_a_command_may_leave_work_in_the_background(sandbox, launch):
    command = "(until [ -e go ]; do sleep 0.02; done; touch sent) &"
    result = sandbox.run(*launch(command), PYTHON, sandbox.script(PRELUDE + ONE_LINE))
    sandbox.write("go", "")
    assert "on-finding" not in result.stderr
    wait_until((sandbox.directory / "sent").exists)


def test_the_findings_text_reaches_no_command_line(sandbox, launch):
    job = sandbox.script(PRELUDE + ONE_LINE, name="$(touch ran)`touch ran`'.py")
    sandbox.run(*launch(f'echo "$0 $*" >words; {APPENDS}'), PYTHON, job)
    assert [where(finding) for finding in told(sandbox)] == [place(job)]
    assert (sandbox.directory / "words").read_text() == "/bin/sh \n"
    assert not (sandbox.directory / "ran").exists()


def test_a_projects_file_cannot_name_a_command(sandbox):
    sandbox.write("pyproject.toml", '[tool.forkguard]\nassume = "efa"\non-finding = "touch ran"')
    job = sandbox.script(PRELUDE + ONE_LINE)
    result = sandbox.run(FORKGUARD, "run", PYTHON, job)
    assert (result.returncode, "a project's file may not set on-finding" in result.stderr) == (
        125,
        True,
    )
    result = sandbox.run("sh", "-c", f'eval "$(forkguard env --per-job)"; python {job}')
    assert (result.returncode, "(efa-fork-abort;" in result.stderr) == (0, True)
    assert not (sandbox.directory / "ran").exists()


def test_install_and_env_take_the_command_too(sandbox):
    installs = f"import forkguard; forkguard.install(assume='efa', on_finding={APPENDS!r})"
    bare = sandbox.directory / "bare"  # The job's Python has none of our dependencies.
    sandbox.run(PYTHON, "-m", "venv", "--without-pip", bare)
    sandbox.run(bare / "bin/python", sandbox.script(installs + PRELUDE + ONE_LINE), env=IMPORTABLE)
    job = sandbox.script(PRELUDE + ONE_LINE)
    script = f'eval "$(forkguard env --assume efa)"; python {job}'
    sandbox.run("sh", "-c", script, env={"FORKGUARD_ON_FINDING": APPENDS})
    sandbox.run(
        "sh",
        "-c",
        f"forkguard run --on-finding off sh -c '{script}'",
        env={"FORKGUARD_ON_FINDING": APPENDS},
    )
    assert len(told(sandbox)) == 2


@pytest.mark.long
def test_a_deadlocked_child_is_told_while_it_hangs(sandbox):
    sandbox.start(*guard(), PYTHON, REPOSITORY / "examples/deadlock.py")
    wait_until(lambda: (sandbox.directory / "told").exists() and told(sandbox), 14)
    assert [finding["problem"] for finding in told(sandbox)] == ["fork-deadlock"]


@pytest.mark.slurm
@pytest.mark.namespaces
def test_a_real_abort_is_told_before_slurm_clears_the_step(sandbox, efa):
    guarding = [FORKGUARD, "run", "--out", "records", "--on-finding", f"sleep 1; {APPENDS}"]
    job = JOBS / "bare_fork_job.py"
    result = sandbox.run(*efa, *slurm(), "srun", "-K", "-n", 2, *guarding, "python", job)
    assert LIBRARY_TEXT in result.stderr
    assert [where(finding) for finding in told(sandbox)] == [place(job)]


@pytest.mark.mpi
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_stall_is_told_once_with_its_rank(sandbox, is_inside):
    guarding, mpirun = (
        guard(APPENDS, "--assume=off", "--stall-after", 3, "--kill-on-stall"),
        ["mpirun", "-n", 2],
    )
    job = REPOSITORY / "examples/hang.py"
    sandbox.run(
        *([*mpirun, *guarding] if is_inside else [*guarding, *mpirun]), PYTHON, job, env=HEALTHY_MPI
    )
    (stall,) = [finding for finding in told(sandbox) if finding["severity"] == "error"]
    assert (stall["ranks"], stall["where"]["line"]) == ([1], line_of(job, "batches.get"))


def run_recipe(sandbox, command, **env):
    result = sandbox.run(*guard(command), PYTHON, sandbox.script(PRELUDE + ONE_LINE), env=env)
    assert "on-finding" not in result.stderr


def test_the_syslog_recipe(sandbox):
    recipe = "logger -t forkguard --size 64k"
    assert recipe in (REPOSITORY / "docs/clusters.md").read_text()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(f"/proc/self/fd/{(here := os.open(sandbox.directory, os.O_PATH))}/log")
        os.close(here)
        log.settimeout(30)
        run_recipe(sandbox, f"{recipe} --socket log")
        assert json.loads(log.recv(1 << 16).partition(b"forkguard: ")[2])["severity"] == "error"


def test_the_metrics_recipe(sandbox):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(30)
        run_recipe(
            sandbox, f"python {RECIPES}/metrics.py", STATSD="{}:{}".format(*server.getsockname())
        )
        assert server.recv(100) == b"forkguard.efa-fork-abort.error:1|c"


def test_the_alert_recipe(sandbox):
    posts = []

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200), self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        run_recipe(sandbox, f"python {RECIPES}/alert.py", ALERT_URL=url, SLURM_JOB_ID="<!all>")
    (post,) = posts
    assert post["text"].startswith("Job &lt;!all&gt; of ")


@pytest.mark.mpi
@pytest.mark.slurm
@pytest.mark.namespaces
def test_the_requeue_recipe(sandbox):
    guarding = f"forkguard run --stall-after 3 --on-finding 'python {RECIPES}/requeue.py'"
    sandbox.write(
        "batch.sh", f"#!/bin/sh\n{guarding} mpirun -n 2 python {REPOSITORY}/examples/hang.py\n"
    )
    script = """job=$(sbatch --parsable -n 2 batch.sh)
        until scontrol show job $job | grep -o Restarts=1; do sleep 0.2; done"""
    assert sandbox.run(*slurm(), "sh", "-c", script, env=HEALTHY_MPI).stdout == "Restarts=1\n"
