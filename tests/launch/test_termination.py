"""--kill-on-stall terminates every process of the job, and no other."""

import pytest
from support import PYTHON

# The job has a child without the marker, and an orphan that has it and ignores SIGTERM.
SUPERVISOR = """
    import os, psutil, subprocess, sys, time
    from forkguard._util.process_table import is_running
    from forkguard.launch import termination
    if sys.argv[1:]:
        os.setuid(int(sys.argv[1]))
    script = "(trap '' TERM; sleep 600 & echo $!); env -i sleep 600 & echo $!; wait"
    marked = {"PATH": "/usr/bin:/bin", **termination.JOB_MARKER}
    job = subprocess.Popen(["sh", "-c", script], env=marked, stdout=subprocess.PIPE, cwd="/")
    children = [psutil.Process(int(job.stdout.readline())) for _ in range(2)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    other = subprocess.Popen(["sleep", "600"], env={**marked, "FORKGUARD_SUPERVISOR": "1"}, **quiet)
    termination.terminate_job(job.pid, are_ranks_exiting=False)
    while any(map(is_running, children)):
        time.sleep(0.02)
    print(job.wait(), other.poll())
"""


def test_descendants_and_orphans_are_terminated(sandbox):
    result = sandbox.run(PYTHON, sandbox.write("supervisor.py", SUPERVISOR))
    assert result.stdout == "-15 None\n"


@pytest.mark.root
@pytest.mark.namespaces
def test_other_users_processes_may_be_unreadable(sandbox):
    # A new PID namespace, so that the option applies to no other mount of /proc.
    host = [*sandbox.in_mount_namespace(":"), "unshare", "--pid", "--fork", "--mount-proc"]
    host += ["sh", "-ec", 'mount -o remount,hidepid=1 /proc; "$@"; exit', "sh"]
    result = sandbox.run(*host, PYTHON, sandbox.write("supervisor.py", SUPERVISOR), 61001)
    assert result.stdout == "-15 None\n"
