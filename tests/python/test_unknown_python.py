"""A Python whose frames the shim cannot read keeps the modes, and the message says so."""

import json
import subprocess
from pathlib import Path

import pytest
from support import FORKGUARD, LIBRARY_TEXT, python, wait_until
from support.pythons import PYTHON_VERSIONS

pytestmark = pytest.mark.pythons

NEWEST = [version for version in PYTHON_VERSIONS if not version.endswith("t")][-1]
FORKING_CALL = "subprocess.run(['echo', 'ran'], user=os.getuid(), check=True)"


def patched_copy(source, target, old, new):
    content = Path(source).read_bytes()
    assert old in content
    assert len(old) == len(new)
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(content.replace(old, new))
    target.chmod(0o755)
    return target


def ask_newest(code):
    return subprocess.check_output([python(NEWEST), "-c", code], text=True).strip()


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    """A copy of the newest real interpreter, patched to call itself 3.99."""
    prefix, real = tmp_path_factory.mktemp("python"), Path(python(NEWEST))
    (prefix / "lib").symlink_to(real.parents[1] / "lib")
    version = ask_newest("import platform; print(platform.python_version())").encode() + b"\0"
    return patched_copy(real, prefix / "bin/python", version, b"3.99" + version[4:])


@pytest.fixture
def job(sandbox):
    return lambda call: sandbox.script(f"import subprocess\nstart_fabric()\n{call}")


@pytest.mark.parametrize("mode", ["spawn", "fix"])
def test_a_subprocess_is_spawned(sandbox, efa, unknown, job, mode):
    assert LIBRARY_TEXT in sandbox.run(*efa, unknown, job(FORKING_CALL)).stderr
    result = sandbox.guard(unknown, job(FORKING_CALL), mode=mode, stack=efa)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert [fork["action"] for fork in sandbox.records("fork")] == ["spawned"]


def test_the_message_explains_the_missing_stack_and_recognises_a_subprocess(
    sandbox, efa, unknown, job
):
    result = sandbox.guard(unknown, job(FORKING_CALL), stack=efa)
    assert "no Python stack: this forkguard does not know Python 3.99" in result.stderr
    assert sandbox.finding()["through"] == "fork + exec"


def test_fix_cures_a_bare_fork(sandbox, efa, unknown, job):
    assert LIBRARY_TEXT in sandbox.run(*efa, unknown, job("reap(os.fork())")).stderr
    assert sandbox.guard(unknown, job("reap(os.fork())"), mode="fix", stack=efa).returncode == 0


@pytest.mark.parametrize("call", [FORKING_CALL, "reap(os.fork())"])
def test_raise_raises_our_error_and_names_no_line_of_cpython(sandbox, efa, unknown, job, call):
    result = sandbox.guard(unknown, job(call), mode="raise", stack=efa)
    assert "UnsafeForkError" in result.stderr
    assert sandbox.finding()["where"] is None


def test_fork_exec_with_other_parameters_is_refused_but_never_spawned(sandbox, efa, unknown, job):
    module = Path(ask_newest("import _posixsubprocess as module; print(module.__file__)"))
    other = patched_copy(
        module, sandbox.directory / "new" / module.name, b"gid, extra", b"xyz, extra"
    )
    options = {"stack": efa, "env": {"PYTHONPATH": other.parent}}
    spawning = sandbox.guard(unknown, job(FORKING_CALL), mode="spawn", **options)
    assert LIBRARY_TEXT in spawning.stderr
    assert "no spawning of subprocesses" in spawning.stderr
    raising = sandbox.guard(unknown, job(FORKING_CALL), mode="raise", **options)
    assert "UnsafeForkError" in raising.stderr


def test_allow_covers_only_its_own_thread(sandbox, efa, unknown):
    job = sandbox.script("""
        import threading, forkguard
        start_fabric()
        with forkguard.allow():
            thread = threading.Thread(target=os.fork)
            thread.start()
            thread.join()
    """)
    assert "UnsafeForkError" in sandbox.guard(unknown, job, mode="raise", stack=efa).stderr


def test_a_dump_says_why_it_has_no_python_stack(sandbox, unknown):
    job = sandbox.script("open('ready', 'w').close()\nsys.stdin.read()")
    sandbox.start(*sandbox.guarded_with("--watch"), unknown, job)
    wait_until((sandbox.directory / "ready").exists)
    result = sandbox.run(FORKGUARD, "stacks", "--format", "json", sandbox.out)
    (stack,) = json.loads(result.stdout)["stacks"]
    assert "does not know Python 3.99" in stack["obstacle"]
    assert stack["native_stack"]
