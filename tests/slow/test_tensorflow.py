"""Horovod with TensorFlow, which is too large a download for every run of the tests."""

import shutil

import pytest
from support import JOBS, REPOSITORY, place, stall_guard, stall_of, where
from support.stacks import cached

STACK = [REPOSITORY / "scripts/horovod-stack", "--tensorflow", "--"]
JOB = """
    import threading, time
    import horovod.tensorflow as hvd, tensorflow as tf
    import stall_limit  # After Horovod, whose period between warnings follows the real limit.
    hvd.init()
    graph = tf.function if sys.argv[1] == "graph" else lambda function: function

    @graph
    def step(x):
        return hvd.allreduce(x) + 1  # eager

    for number in range(4):
        if number == 2:
            stall_limit.apply()
        if hvd.rank() == 1 and number == 2:
            threading.Event().wait() if sys.argv[2] == "hang" else time.sleep(9)  # blame
        step(tf.ones(2))  # graph
"""


def run(sandbox, guard, *words, **environment):
    cached("horovod-stack-tensorflow/.complete")
    shutil.copy(JOBS / "stall_limit.py", sandbox.directory)
    job = sandbox.script(JOB)
    environment["TF_CPP_MIN_LOG_LEVEL"] = "3"
    command = ["mpiexec", "-n", 2, "python", job, *words]
    return job, sandbox.run(*STACK, *guard, *command, env=environment)


@pytest.mark.parametrize("form", ["graph", "eager"])
def test_stall(sandbox, form):
    job, result = run(sandbox, stall_guard(sandbox, limit=3), form, "hang")
    assert result.returncode == 124
    stall = stall_of(sandbox.report()["findings"])
    assert (stall["ranks"], where(stall)) == ([1], place(job))
    assert [(entry["ranks"], where(entry)) for entry in stall["waiting"]] == [
        ([0], place(job, f"# {form}"))
    ]


def test_horovods_own_warning_dumps_every_rank_and_ends_nothing_before_the_limit(sandbox):
    guard = stall_guard(sandbox, limit=600)
    job, result = run(sandbox, guard, "graph", "sleep", HOROVOD_STALL_CHECK_TIME_SECONDS=1)
    assert result.returncode == 0
    (stall,) = sandbox.report()["findings"]
    assert (stall["cleared"], stall["ranks"], where(stall)) == (True, [1], place(job))
    assert {dump["rank"] for dump in sandbox.records("dump")} == {0, 1}
