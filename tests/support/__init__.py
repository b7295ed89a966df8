"""Runs real processes for the tests, each with a deadline and a home of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import jsonschema

import forkguard
from support.pythons import PYTHON_VERSIONS
from support.stacks import CACHE, cached, need, uses

TESTS = Path(__file__).resolve().parents[1]
DATA = TESTS / "data"
REPOSITORY = TESTS.parent
JOBS = DATA / "jobs"
PACKAGE = Path(forkguard.__file__).parent

FORKGUARD = str(Path(sys.executable).with_name("forkguard"))
PYTHON = sys.executable

# The ways of `run` that other people's programs are compared under.
GUARDS = {"log": ["--mode=log"], "fix": ["--mode=fix"], "watched": ["--stall-after=600"]}

# Lets install() run in a Python that has nothing of ours installed.
IMPORTABLE = {"PYTHONPATH": str(PACKAGE / "_boot/importable")}

LIBRARY_TEXT = "Your job will now abort"
OUR_HEADLINE = "(efa-fork-abort; rank"

START_FABRIC = """\
import ctypes, os, sys
def start_fabric(name="libfabric.so.1", flags=0):
    fabric = ctypes.CDLL(name, flags)
    providers = ctypes.byref(ctypes.c_void_p())
    fabric.fi_getinfo(0x10005, None, None, ctypes.c_uint64(0), None, providers)
    return fabric
def reap(child):
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
"""

# Debian 12's own Open MPI and libfabric, kept on loopback.
HEALTHY_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl": "^uct,openib",
}


def python(version):
    if version == "{}.{}".format(*sys.version_info):
        return PYTHON
    return str(cached(f"python-{version}/bin/python"))


def python_on_glibc(build, glibc):
    """Return the command of a Python 3.9 on that real glibc, and the flags that build for it."""
    root = cached(f"glibc-{glibc}/x86_64-conda-linux-gnu/sysroot")
    old = f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", f"-L{root}/lib64"
    home = cached("python-3.9")
    loader = f"-Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2"
    search = f"-Wl,--disable-new-dtags,-rpath={root}/lib64:{root}/usr/lib64:{home}/lib"
    program = build("python_main.c", "python", *old, loader, search, f"{home}/lib/libpython3.9.so")
    return ["env", f"PYTHONHOME={home}", program], old


def package(directory, machine):
    """Build the sdist, and the wheel for that architecture."""
    subprocess.run([REPOSITORY / "scripts/package", "--out", directory, machine], check=True)
    (sdist,), (wheel,) = directory.glob("*.tar.gz"), directory.glob("*.whl")
    return SimpleNamespace(sdist=sdist, wheel=wheel)


def efa_stack():
    cached("efa-stack")
    return [REPOSITORY / "scripts/efa-stack", "--"]


def horovod_stack():
    """Put before a command, this runs it on Horovod 0.28, PyTorch 2.1 and MPICH."""
    cached("horovod-stack/.complete")
    return [REPOSITORY / "scripts/horovod-stack", "--"]


def ml_stack():
    """Put before a command, this runs it with the libraries whose threads a fork loses."""
    cached("ml-stack/.complete")
    return [REPOSITORY / "scripts/ml-stack", "--"]


def cuda_stack():
    """Put before a command, this runs it with PyTorch for CUDA, on stand-ins for the driver."""
    uses("cuda")
    return [REPOSITORY / "scripts/nccl-stack", "--"]


def two_hosts(*unshared):
    """Put after a stack and before a command, this runs it on node1, with node2 behind ssh."""
    uses("namespaces")
    options = [word for directory in unshared for word in ("--unshared", directory)]
    return [REPOSITORY / "scripts/two-hosts", *options, "--"]


def slurm(*configuration):
    """Put before a command, this runs it beside a one-node Slurm with these slurm.conf lines."""
    uses("slurm")
    uses("namespaces")
    return [REPOSITORY / "scripts/slurm", *(f"--set={line}" for line in configuration), "--"]


def pythons_with_own_tests(versions=PYTHON_VERSIONS):
    """conda-forge leaves out CPython's test suite; pyenv's builds have it, and Debian packs it."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv", "versions")
    return [
        prefix / f"bin/python{version}"
        for version in versions
        for prefix in [Path("/usr"), *sorted(pyenv.glob(f"{version}.*"))]
        if (prefix / f"lib/python{version}/test/test_subprocess.py").exists()
    ]


def python_with_own_tests(version):
    found = pythons_with_own_tests([version])
    need(found, f"a Python {version} from pyenv")
    return found[-1]


def line_of(path, marker="blame"):
    lines = Path(path).read_bytes().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if marker.encode() in line]
    return number


def place(path, marker="blame"):
    return str(path), line_of(path, marker)


def where(item):
    return item["where"] and (item["where"]["file"], item["where"]["line"])


def validate(document, schema_name):
    schema = json.loads((PACKAGE / f"schemas/{schema_name}.schema.json").read_text())
    jsonschema.Draft202012Validator(schema).validate(document)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_alive(pid):
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0] != "Z" or int(fields[17]) > 1  # Threads may outlive the main one.
    except OSError:
        return False


def processes_in_session(session):
    found = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session and is_alive(pid):
                found.append(pid)
    return found


class Sandbox:
    def __init__(self, directory):
        self.directory = directory
        self.out = directory / "records"
        self.default_runs = directory / "state/forkguard/runs"
        self._started = []
        self.environment = {
            "PATH": f"{Path(PYTHON).parent}:/usr/sbin:/usr/bin:/bin",
            "HOME": str(directory),
            "XDG_STATE_HOME": str(directory / "state"),
            "RIG_CACHE": str(CACHE),
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
        }

    def in_mount_namespace(self, setup):
        """Put before a command, this runs it after the shell code, with mounts of its own."""
        uses("namespaces")
        return ["unshare", "-m", "sh", "-ec", f'{setup}; exec "$@"', "sh"]

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def script(self, body, name="job.py"):
        """Write a job that may call start_fabric() and reap()."""
        return self.write(name, START_FABRIC + textwrap.dedent(body))

    def start(self, *words, env=None, **options):
        pipe = subprocess.PIPE
        defaults = {"cwd": self.directory, "stdin": pipe, "stdout": pipe, "stderr": pipe}
        process = subprocess.Popen(
            [str(word) for word in words],
            env={**self.environment, **{name: str(value) for name, value in (env or {}).items()}},
            start_new_session=True,
            errors="backslashreplace",
            **{**defaults, **options},
        )
        self._started.append(process)
        return process

    def run(self, *words, stdin_text=None, timeout=120, **options):
        process = self.start(*words, **options)
        stdout, stderr = process.communicate(stdin_text, timeout)
        print(f"$ {process.args}\n{stdout}{stderr}[exit {process.returncode}]")
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def guarded_with(self, *options):
        return [FORKGUARD, "run", "--out", self.out, *options, "--"]

    def guarded(self, mode="log"):
        return self.guarded_with("--mode", mode)

    def guard(self, *words, mode="log", stack=(), **options):
        return self.run(*stack, *self.guarded(mode), *words, **options)

    def report(self, *words):
        result = self.run(FORKGUARD, "report", "--format", "json", *(words or [self.out]))
        assert result.returncode in (0, 1)
        document = json.loads(result.stdout)
        validate(document, "report")
        return document

    def finding(self):
        (only,) = self.report()["findings"]
        return only

    def process_files(self):
        """The record files, without the one in which `run` notes the job's end."""
        return [p for p in self.out.glob("*.jsonl") if b'"observer"' not in p.read_bytes()[:30]]

    def records(self, kind):
        lines = [
            line for path in self.out.glob("*.jsonl") for line in path.read_bytes().splitlines()
        ]
        records = [json.loads(line) for line in lines]
        for record in records:
            validate(record, "record")
        return sorted((r for r in records if r["type"] == kind), key=lambda r: r["time_us"])

    def close(self):
        """End what a failed test left running in the sessions that it started."""
        for process in self._started:
            for pid in processes_in_session(process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), process:
                pass


def stall_guard(sandbox, *, kill=True, limit=1):
    """Put before a command, this runs it under --stall-after."""
    kills = ["--kill-on-stall"] if kill else []
    return [FORKGUARD, "run", "--out", sandbox.out, "--stall-after", limit, *kills, "--"]


def stall_of(findings):
    """Ranks of a loaded machine start far enough apart for a stall that clears."""
    (stall,) = [found for found in findings if found["problem"] == "stall" and not found["cleared"]]
    return stall
