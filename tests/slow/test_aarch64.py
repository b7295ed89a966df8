"""The aarch64 wheel in C programs, Debian's Python and MPICH.

qemu-user has no raw clone and no exec of its own programs, and its /proc shows the emulator's
registers. What needs those runs under an arm64 kernel.
"""

import functools
import itertools
import json
import os
import shutil
import signal
import subprocess
import zipfile

import pytest
from support import DATA, JOBS, LIBRARY_TEXT, REPOSITORY, package, place, stall_of, where
from support.stacks import CACHE

STACK = [REPOSITORY / "scripts/aarch64-stack", "--"]
ROOT = CACHE / "aarch64-stack"
ARM_PYTHON = ROOT / "usr/bin/python3.11"
COMPILER = "aarch64-linux-gnu-gcc"
LIBRARY = ["-shared", "-fPIC", "-pthread"]
SIGNED_RETURNS = "-mbranch-protection=standard"
MPICH = [
    f"-I{ROOT}/usr/include/aarch64-linux-gnu/mpich",
    f"{ROOT}/usr/lib/aarch64-linux-gnu/libmpich.so",
    "-Wl,--allow-shlib-undefined",
]
EXECS = ["execl", "execlp", "execle", "fexecve"]
NO_NETWORK = {"UCX_TLS": "self", "UCX_LOG_LEVEL": "error"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel."""
    subprocess.run([*STACK, "-version"], check=True)  # It installs the compiler.
    directory = tmp_path_factory.mktemp("aarch64")
    with zipfile.ZipFile(package(directory / "dist", "aarch64").wheel) as wheel:
        wheel.extractall(directory)
    return directory


@pytest.fixture
def cross(site, build):
    return lambda *words: build(*words, compiler=COMPILER)


@pytest.fixture
def fabric(cross):
    return cross("fake_libfabric.c", "libfabric.so.1.14.0", *LIBRARY, "-DMAJOR=1", "-DMINOR=11")


@pytest.fixture
def restarter(cross):
    return cross("restarter.c", "restarter", "-g", *MPICH)


@pytest.fixture
def emulate(sandbox, site):
    """Run a program under qemu-user: guarded, if a mode is given."""

    def run(*words, mode=None, shim=site / "forkguard/libforkguard.so", **variables):
        variables.update(PYTHONPATH=site)
        if mode:
            sandbox.out.mkdir(exist_ok=True)
            variables.update(LD_PRELOAD=shim, FORKGUARD_OUT=sandbox.out, FORKGUARD_MODE=mode)
        options = [word for name, value in variables.items() for word in ("-E", f"{name}={value}")]
        return sandbox.run("prlimit", "--core=0", *STACK, *options, *words)

    return run


def symbols(record):
    return [frame["symbol"] for frame in record["native_stack"]]


def test_without_forkguard_the_fork_aborts(emulate, cross, fabric):
    result = emulate(cross("plain_program.c", "program", fabric))
    assert result.returncode == -signal.SIGABRT
    assert LIBRARY_TEXT in result.stderr


@pytest.mark.parametrize("flags", [["-O0"], ["-O2", "-fno-inline"], [SIGNED_RETURNS], ["-no-pie"]])
def test_a_fork_is_named_by_its_line_and_stack(sandbox, emulate, cross, fabric, flags):
    result = emulate(cross("plain_program.c", "program", fabric, "-g", *flags), mode="log")
    assert result.returncode == -signal.SIGABRT
    assert result.stderr.index("efa-fork-abort") < result.stderr.index(LIBRARY_TEXT)
    assert where(sandbox.finding()) == place(DATA / "native/plain_program.c")
    (fork,) = sandbox.records("fork")
    assert (symbols(fork)[0], symbols(fork)[-1]) == ("start_helper", "_start")


@pytest.mark.parametrize(("mode", "status"), [("raise", 3), ("fix", 0)])
def test_a_fork_is_refused_or_its_handler_skipped(emulate, cross, fabric, mode, status):
    result = emulate(cross("plain_program.c", "program", fabric), mode=mode)
    assert result.returncode == status
    assert LIBRARY_TEXT not in result.stderr


def test_the_wheel_works_on_glibc_2_17(sandbox, emulate, build):
    tools = CACHE / "compiler-aarch64"
    old = functools.partial(build, compiler=tools / "bin/aarch64-conda-linux-gnu-gcc")
    fabric = old("fake_libfabric.c", "libfabric.so.1.14.0", *LIBRARY, "-DMAJOR=1", "-DMINOR=11")
    program = (
        "-L",
        tools / "aarch64-conda-linux-gnu/sysroot",
        old("plain_program.c", "old", fabric, "-g"),
    )
    assert emulate(*program).returncode == -signal.SIGABRT
    assert emulate(*program, mode="fix").returncode == 0
    assert where(sandbox.finding()) == place(DATA / "native/plain_program.c")
    (fork,) = sandbox.records("fork")
    assert any(
        str(frame["library"]).endswith(("/lib64/libc.so.6", "libc-2.17.so"))
        for frame in fork["native_stack"]
    )


def test_a_shim_built_by_debians_compiler_works_too(sandbox, emulate, cross, fabric):
    command = [
        "python",
        "setup.py",
        "-q",
        "build_ext",
        "-b",
        sandbox.directory,
        "-t",
        sandbox.directory,
    ]
    variables = {"CC": COMPILER, "CFLAGS": f"-Werror {SIGNED_RETURNS}"}
    assert sandbox.run(*command, cwd=REPOSITORY, env=variables).returncode == 0
    shim = sandbox.directory / "forkguard/libforkguard.so"
    program = cross("plain_program.c", "program", fabric, "-g", SIGNED_RETURNS)
    assert emulate(program, mode="fix", shim=shim).returncode == 0
    assert where(sandbox.finding()) == place(DATA / "native/plain_program.c")


def test_each_way_to_fork_is_seen_and_refused(sandbox, emulate, cross, fabric):
    job = sandbox.script("""
        forker = ctypes.CDLL(sys.argv[1])
        ways = "fork", "alias", "forkpty", "signal_handler", "thread_with_small_stack"
        print([getattr(forker, "by_" + way)() for way in ways])
        start_fabric(sys.argv[2])
        print([getattr(forker, "by_" + way)() for way in ways])
    """)
    result = emulate(
        ARM_PYTHON, job, cross("forker.c", "libforker.so", *LIBRARY), fabric, mode="raise"
    )
    assert result.stdout == "[0, 0, 0, 0, 0]\n[1, 1, 1, 1, 1]\n"
    forks = sandbox.report()["forks"]
    counts = {fork["verdict"]: fork["count"] for fork in forks}
    assert counts == {"safe": 4, "child-may-hang": 1, "will-abort": 5}  # One loses the main thread.


# With large pages qemu takes libc's table of handlers for unmapped, so "install late" cannot run.
@pytest.mark.parametrize(
    ("way", "page_size"),
    [*itertools.product(["preloaded", "install first"], [4096, 65536]), ("install late", 4096)],
)
def test_python_gets_its_error_and_its_line(sandbox, emulate, fabric, way, page_size):
    job = sandbox.script(f"""
        import forkguard
        install = lambda: forkguard.install(mode="raise", out={str(sandbox.out)!r})
        install() if {way == "install first"} else None
        start_fabric(sys.argv[1])
        install() if {way == "install late"} else None
        try:
            reap(os.fork())  # blame
        except forkguard.UnsafeForkError:
            print("refused", os.sysconf("SC_PAGE_SIZE"))
    """)
    # It does the same to the loader's list of libraries, which a long path moves elsewhere.
    emulator = "-p", page_size, "-E", f"LD_LIBRARY_PATH={':'.join(['/lib'] * 9000)}"
    mode = "raise" if way == "preloaded" else None
    result = emulate(*emulator, ARM_PYTHON, job, fabric, mode=mode)
    assert result.stdout == f"refused {page_size}\n"
    assert where(sandbox.finding()) == place(job)


@pytest.mark.parametrize("call", EXECS)
def test_an_exec_after_mpi_init_is_refused(sandbox, emulate, restarter, call):
    one_of_two = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}
    result = emulate(restarter, call, mode="raise", **NO_NETWORK, **one_of_two)
    assert (result.returncode, result.stdout) == (0, f"{call}: {os.strerror(1)}\n")
    assert where(sandbox.finding()) == place(DATA / "native/restarter.c", f"by {call};")


def test_the_watchdog_names_a_call_of_mpi_that_never_returns(sandbox, emulate, cross):
    program = cross("mpi_self_stall.c", "program", "-g", *MPICH)
    limits = {"FORKGUARD_STALL_AFTER": 1, "FORKGUARD_KILL_ON_STALL": 1}
    result = emulate(program, mode="log", **limits, **NO_NETWORK)
    assert result.returncode == 124
    stall = stall_of(sandbox.report()["findings"])
    assert where(stall) == place(DATA / "native/mpi_self_stall.c")


@pytest.mark.parametrize("flags", [["-O2"], ["-O2", SIGNED_RETURNS]])
def test_a_running_thread_is_unwound(sandbox, emulate, cross, flags):
    job = sandbox.script("""
        native = ctypes.PyDLL(sys.argv[1])
        native.report_spin(ctypes.CDLL(None).forkguard_dump_threads)
        native.spin()  # blame
    """)
    result = emulate(
        ARM_PYTHON, job, cross("portrayed.c", "libportrayed.so", *LIBRARY, *flags), mode="log"
    )
    main = json.loads(result.stdout)["threads"][0]
    assert where(main) == place(job)
    assert (symbols(main)[0], symbols(main)[-1]) == ("spin", "_start")


def test_a_thread_caught_in_the_linkage_table_is_unwound(emulate, cross):
    result = emulate(cross("in_stubs.c", "program", "-fno-builtin", "-Wl,-z,now"), mode="log")
    seen = [json.loads(line)["threads"][0] for line in result.stdout.splitlines() if line]
    stacks = [symbols(thread) for thread in seen if thread["native_stack"]]
    assert any(stack[0] is None for stack in stacks)
    assert all(stack[-1] == "_start" for stack in stacks)


@pytest.fixture
def boot(sandbox, site):
    """Run guarded shell code under the arm64 kernel, with these files beside it."""

    def run(code, *files):
        shutil.copytree(site / "forkguard", sandbox.directory / "forkguard")
        for file in files:
            shutil.copy(file, sandbox.directory)
        sandbox.out.mkdir()
        guard = f"export LD_PRELOAD=$PWD/forkguard/libforkguard.so FORKGUARD_OUT={sandbox.out}"
        result = sandbox.run(STACK[0], "--vm", "sh", "-ec", f"{guard}; {code}", timeout=900)
        assert result.returncode == 0
        return result.stdout

    return run


def test_under_a_kernel_blocked_threads_are_unwound(sandbox, boot, cross):
    builds = {
        "plain": ["-O0"],
        "fast": ["-O2"],
        "fixed": ["-O2", "-no-pie"],
        "signed": ["-O2", SIGNED_RETURNS],
    }
    programs = [cross("portrayed.c", name, "-pthread", *flags) for name, flags in builds.items()]
    library = cross("portrayed.c", "libportrayed.so", "-O2", *LIBRARY)
    job = JOBS / "look_at_waits.py"
    code = f"python3.11 {job.name} ./{library.name} ./{' ./'.join(builds)}"
    seen = json.loads(boot(code, job, library, *programs))
    for name in builds:
        main, other = seen[name]
        assert symbols(other)[1:4] == ["with_alloca", "over_litter", "stay"]
        assert symbols(main)[-1] == "_start"

    waits = {thread["wait"]["kind"]: thread for thread in seen["python"] if thread["wait"]}
    assert where(waits["sleep"]) == place(sandbox.directory / job.name)
    for kind in ("sleep", "poll"):
        assert 200_000 < waits[kind]["wait"]["timeout_ms"] <= 500_001
    for thread in seen["python"]:
        assert "_PyEval_EvalFrameDefault" in symbols(thread)
    names = symbols(waits["other"])
    assert names.index("stuck_handler") < names.index("in_handler")


def test_under_a_kernel_handlers_are_tried_and_programs_started(sandbox, boot, cross, restarter):
    library = cross("fake_libfabric.c", "libfabric.so.1.13.1", *LIBRARY, "-DMAJOR=1", "-DMINOR=10")
    forker = cross("forker.c", "libforker.so", *LIBRARY)
    sandbox.script(f"""
        import forkguard, subprocess
        ctypes.CDLL("./{library.name}").arm_hanging_handler()
        print(forkguard.check().verdict)
        ctypes.CDLL("./{forker.name}").by_signal_handler()
        start_fabric("./{library.name}")
        print(forkguard.check().verdict)
        subprocess._USE_VFORK = False
        print(subprocess.check_output(["echo", "spawned"], text=True), end="")
    """)
    restarts = "".join(f"; UCX_TLS=self ./restarter {call}" for call in EXECS)
    said = boot(f"FORKGUARD_MODE=spawn python3.11 job.py{restarts}", library, forker, restarter)
    restarted = ["restarted with two words and 3"] * len(EXECS)
    assert said.splitlines() == ["safe", "will-abort", "spawned", *restarted]
    assert {"on_signal", "by_signal_handler"} <= set(symbols(sandbox.records("fork")[0]))
