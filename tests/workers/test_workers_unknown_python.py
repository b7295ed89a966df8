"""The fork server reads CPython's objects by address, so an unknown layout turns it off."""

import re
import shutil

import pytest
from support import LIBRARY_TEXT, PACKAGE, PYTHON
from test_workers import FIRST_USE, RUN

JOB = (
    RUN
    + """
    import forkguard
    forkguard.install(workers="server", out="records")
    if "fabric" in sys.argv:
        start_fabric()
    rank = os.getpid()
    for _ in range(2):
        run(lambda: print(os.getppid() == rank))
    """
)

# Each makes this Python differ from what cpython.py expects, by changing the expectation.
MISMATCHES = {
    "release": (r"NEWEST = .*", "NEWEST = (3, 7)", "it supports CPython up to 3.7, not 3."),
    "symbol": ("_PySet_Dummy", "_PySet_Gone", "undefined symbol: _PySet_Gone"),
    "set": ('"fill used', '"new fill used', "layout for sets"),
    "list": (r"_, size, items = ", "_, items, size = ", "layout for objects"),
    "class": (r"_HEADER_SIZE - WORD", "_HEADER_SIZE", "layout for objects"),
    "cache": ('"cache hits', '"new cache hits', "layout for caches"),
    "buffer": ('"pos raw_pos', '"new pos raw_pos', "layout for files"),
    "text": ('"decoded_chars decoded', '"new decoded_chars decoded', "layout for files"),
}


def install_mismatched_copy(sandbox, mismatch):
    """The copy lies beside the job, so it hides the installed package."""
    pattern, replacement, reason = MISMATCHES[mismatch]
    copy = shutil.copytree(PACKAGE, sandbox.directory / "forkguard")
    layouts = copy / "_job/workers/base/cpython.py"
    changed, count = re.subn(pattern, replacement, layouts.read_text())
    assert count == 1
    layouts.write_text(changed)
    return reason


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_workers_are_forked_where_that_is_safe(sandbox, mismatch):
    reason = install_mismatched_copy(sandbox, mismatch)
    result = sandbox.run(PYTHON, sandbox.script(JOB))

    assert (result.returncode, result.stdout) == (0, "True\nTrue\n")
    (message,) = result.stderr.splitlines()
    assert reason in message
    assert message.endswith("so workers are forked as usual")


def test_a_dangerous_fork_is_refused(sandbox, efa):
    job = sandbox.script(JOB)
    served = sandbox.run(*efa, PYTHON, job, "fabric")
    assert (served.stdout, FIRST_USE in served.stderr) == ("False\nFalse\n", True)

    install_mismatched_copy(sandbox, "release")
    result = sandbox.run(*efa, PYTHON, job, "fabric")

    assert (result.returncode, result.stdout) == (1, "")
    assert "NotCarriedError: the fork server cannot run on this Python" in result.stderr
    assert LIBRARY_TEXT not in result.stderr
