"""A command that escapes the shim is recorded as a launcher, a Python or a tool."""

import pytest

LONG = "x" * 300


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("#!/bin/sh\nexit\nmpirun a", "launcher"),
        ("#!/bin/sh -e\nexit\npython3 a.py", "python"),
        ("#!/bin/sh\nexit\npython -m torch.distributed.run a.py", "launcher"),
        ("#!/bin/sh\nexit\nls /opt/mpirun/ # python", "tool"),
        ("#!/bin/true\nmpirun a", "tool"),
        (f"#!/bin/sh\n# {LONG} mpirun\n", "tool"),
        ("#!/bin/sh\n# A shell's comment does not end here:\rmpirun\n", "tool"),
        (f"#!/bin/sh\nexit\nA={LONG[:250]} mpirun a", "launcher"),
    ],
    ids=[
        "launcher",
        "python",
        "module",
        "directory",
        "no shell",
        "long comment",
        "CR",
        "long line",
    ],
)
def test_a_script_is_classified_by_its_words(sandbox, script, kind):
    path = sandbox.write("start", script)
    path.chmod(0o755)
    assert sandbox.guard("env", "-u", "LD_PRELOAD", path).returncode == 0
    assert [record["kind"] for record in sandbox.records("unguarded")] == [kind]
