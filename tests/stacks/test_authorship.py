"""`report` and `explain` choose the user's frame by two copies of one rule, which must agree."""

import itertools

import pytest
from support import PYTHON

from forkguard.diagnosis.logs.programs.tracebacks import users_frame
from forkguard.records.sites import Frame

ROOTS = [
    "/env/lib/python3.11/site-packages",
    "/usr/lib/python3/dist-packages",
    "/tests/env/lib64/python3.13t/site-packages",
]
PACKAGES = ["torch", "_pytest", "wandb", "torch_geometric", "trainer", "tests"]
MODULES = ["run.py", "test_a.py", "a_test.py", "conftest.py", "tests.py", "tests/a.py", "latest.py"]
PATHS = [
    *map("/".join, itertools.product(ROOTS, PACKAGES, MODULES)),
    *(
        f"{ROOTS[0]}/{name}"
        for name in ("six.py", "sixty.py", "test_a.py", "a/site-packages/sh.py")
    ),
    *("/job/torch/a.py", "/env/lib/python3.11/subprocess.py", "/env/lib/python3-tools/a.py"),
    *("/env/lib/python311.zip/os.py", "/opt/pytorch/torch/utils/data/dataloader.py"),
    *("<frozen os>", "<string>", "<stdin>", "<ipython-input-1-0a>", "<python-input-0>"),
]
# Each file's caller. The user's wins over any installed file, and a package's over a framework.
CALLERS = ["/job/train.py", f"{ROOTS[0]}/caller/a.py"]

# A thread started by _thread has no frame of this script's under those that it is given.
JOB = """
    import _thread, queue
    children = queue.SimpleQueue()
    for number, (inner, outer) in enumerate({stacks}):
        names = dict(os=os, children=children)
        padding = "\\n" * number  # Each place is recorded once, so each stack gets its own line.
        exec(compile(padding + "def fork(): return os.fork() or os._exit(0)", inner, "exec"), names)
        exec(compile(padding + "def outer(): children.put(fork())", outer, "exec"), names)
        _thread.start_new_thread(names["outer"], ())
        reap(children.get())
"""


@pytest.mark.long
def test_the_shim_and_explain_choose_the_same_frame(sandbox):
    stacks = list(itertools.product(PATHS, CALLERS))
    sandbox.guard(PYTHON, "-S", "-Wignore", sandbox.script(JOB.format(stacks=stacks)))
    by_shim = [fork["where"]["file"] for fork in sandbox.records("fork")]
    by_explain = [users_frame([Frame(file, 1, "f") for file in stack]).file for stack in stacks]
    assert len(by_shim) == len(stacks)
    assert [row for row in zip(stacks, by_shim, by_explain) if row[1] != row[2]] == []
    assert {*CALLERS, f"{ROOTS[0]}/trainer/run.py", f"{ROOTS[0]}/torch/tests/a.py"} <= {*by_shim}
