"""What the tests of Ray, Lightning and the like share."""

from support import FORKGUARD, JOBS, ml_stack, place, where
from support.stacks import uses
from support.stall_jobs import ENVIRONMENT

JOB = JOBS / "frameworks.py"
ASSUMING = [FORKGUARD, "run", "--out", "records", "--assume", "efa"]


def run_alone(sandbox, *command, env=None):
    """Run it with only loopback, and end every process that it leaves."""
    uses("namespaces")
    alone = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
    script = 'ip link set lo up; mount -t tmpfs none /mnt; RAY_TMPDIR=/mnt "$@"; exit'
    variables = {**ENVIRONMENT, **(env or {})}
    return sandbox.run(*alone, script, "sh", *ml_stack(), *command, env=variables, timeout=300)


def assert_rank_1_forked(sandbox, size=2):
    report = sandbox.report()
    # Lightning starts MPI if it finds mpi4py, so the start of its workers is a finding too.
    (finding,) = [found for found in report["findings"] if where(found) == place(JOB)]
    assert (finding["ranks"], report["ended_by"]) == ([1], None)
    coverage = report["coverage"]
    assert (coverage["ranks_seen"], coverage["world_size"]) == (list(range(size)), size)
    assert len({record["run"] for record in sandbox.records("process")}) == 1
