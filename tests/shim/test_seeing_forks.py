"""Every fork is seen and counted, however it is made."""

import errno
import re
import subprocess

import pytest
from support import LIBRARY_TEXT, PACKAGE, PYTHON, place, where

NATIVE_WAYS = [
    "by_fork",
    "by_alias",
    "by_forkpty",
    "by_signal_handler",
    "by_thread_with_small_stack",
    "by_libc_internals",
]
SETUPS = ["run", "install before the library", "install after the library"]


def native_job(sandbox, forker, setup, body):
    install = f"import forkguard; forkguard.install('raise', {str(sandbox.out)!r})"
    job = sandbox.script(
        f"{install if setup == SETUPS[1] else ''}\n"
        f"forker = ctypes.CDLL({str(forker)!r})\n"
        f"{install if setup == SETUPS[2] else ''}\n{body}"
    )
    return job, [*(sandbox.guarded("raise") if setup == "run" else []), PYTHON, job]


@pytest.mark.parametrize("setup", SETUPS)
def test_native_forks_are_counted_once_each(sandbox, forker, setup):
    body = "".join(f"assert forker.{way}() == 0\n" for way in NATIVE_WAYS)
    job, command = native_job(sandbox, forker, setup, body)
    result = sandbox.run(*command)
    assert (result.returncode, result.stderr) == (0, "")
    forks = [(where(fork), fork["count"]) for fork in sandbox.report()["forks"]]
    assert forks == [(place(job, f".{way}("), 1) for way in NATIVE_WAYS]
    assert "by_fork in libforker.so > fork" in [f["through"] for f in sandbox.report()["forks"]]


@pytest.mark.parametrize("setup", SETUPS)
def test_native_forks_are_refused_or_at_least_named_first(sandbox, efa, forker, setup):
    body = "start_fabric()\nprint(ctypes.CDLL(None).daemon(0, 0))\n"
    body += "".join(f"print(forker.{way}())\n" for way in NATIVE_WAYS)
    job, command = native_job(sandbox, forker, setup, body)
    result = sandbox.run(*efa, *command)
    assert result.stdout.split() == ["-1"] + [str(errno.EPERM)] * 5
    assert result.stderr.index("this fork will abort") < result.stderr.index(LIBRARY_TEXT)
    last = sandbox.report()["findings"][-1]
    assert (where(last), last["action"]) == (place(job, "by_libc_internals"), "logged")


@pytest.mark.parametrize("setup", SETUPS)
def test_handlers_are_listed_with_their_owner_while_it_is_loaded(sandbox, forker, setup):
    body = """\
for _ in range(60):  # libc's table moves to the heap at 48.
    forker.register_handlers()
reap(os.fork())
import _ctypes; _ctypes.dlclose(forker._handle)
reap(os.fork())
"""
    assert sandbox.run(*native_job(sandbox, forker, setup, body)[1]).returncode == 0
    loaded, unloaded = [fork["fabric"]["handlers"] for fork in sandbox.records("fork")]
    ours = {
        "owner": "libforker.so",
        "fabric": False,
        "prepare": True,
        "parent": False,
        "child": True,
    }
    assert ours in loaded
    assert ours not in unloaded


def test_a_late_install_finds_the_handler_among_many(sandbox, efa, forker):
    job = sandbox.script(f"""
        import forkguard
        start_fabric()
        for _ in range(60):
            ctypes.CDLL({str(forker)!r}).register_handlers()
        print(forkguard.check().verdict)
    """)
    assert sandbox.run(*efa, PYTHON, job).stdout == "will-abort\n"


def test_children_and_grandchildren_keep_their_own_records(sandbox):
    job = sandbox.script("""
        import subprocess
        if sys.argv[1:]:
            reap(os.fork())  # after exec
            sys.exit()
        for _ in range(3):
            child = os.fork()  # in the parent
            if child == 0:
                for _ in range(100):
                    reap(os.fork())  # in the child
            reap(child)
        subprocess.run([sys.executable, __file__, "again"])
    """)
    assert sandbox.guard(PYTHON, job).returncode == 0
    report = sandbox.report()
    assert {where(fork): (fork["count"], fork["count_is_exact"]) for fork in report["forks"]} == {
        place(job, "in the parent"): (3, True),
        place(job, "in the child"): (300, True),
        place(job, "after exec"): (1, True),
    }
    assert report["coverage"]["processes"] == 5


@pytest.mark.long
def test_10000_safe_forks_are_silent_counted_and_take_little_room(sandbox):
    job = sandbox.script("for _ in range(10_000):\n    reap(os.fork())")
    result = sandbox.guard(PYTHON, job)
    assert (result.returncode, result.stderr) == (0, "")
    assert [fork["count"] for fork in sandbox.report()["forks"]] == [10_000]
    (record_file,) = sandbox.process_files()
    assert record_file.stat().st_size < 20_000


def test_a_full_site_table_still_counts_forks_and_records_a_dangerous_one(sandbox, efa):
    job = sandbox.script("""
        for number in range(1200):
            reap(eval(compile("os.fork()", f"/generated/{number}.py", "eval")))
        start_fabric()
        os.fork()  # blame
    """)
    sandbox.guard(PYTHON, job, stack=efa)
    report = sandbox.report()
    assert sum(fork["count"] for fork in report["forks"]) == 1201
    assert len(report["forks"]) < 1100
    assert where(report["findings"][0]) == place(job)


def test_threads_fork_while_others_load_and_unload_libraries(sandbox, forker, fake_libfabric):
    job = sandbox.script(f"""
        import _ctypes, threading
        forker = ctypes.CDLL({str(forker)!r})
        is_done = threading.Event()
        def churn():
            while not is_done.is_set():
                _ctypes.dlclose(ctypes.CDLL({str(fake_libfabric("1.18.0"))!r})._handle)
        def fork_often():
            for _ in range(200):
                assert forker.by_fork() == 0
        threading.Thread(target=churn).start()
        threads = [threading.Thread(target=fork_often) for _ in range(6)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        is_done.set()
    """)
    result = sandbox.guard(PYTHON, job)
    assert (result.returncode, result.stderr) == (0, "")
    assert [fork["count"] for fork in sandbox.report()["forks"]] == [1200]


@pytest.mark.parametrize(
    ("outer", "inner", "rank"),
    [
        ({}, "OMPI_COMM_WORLD_RANK=2", 2),
        ({}, "HOROVOD_RANK=0", 0),
        ({}, "RANK=seven", None),
        ({"SLURM_PROCID": 0, "SLURM_JOB_ID": 9}, "A=b", None),
        ({"SLURM_PROCID": 1, "SLURM_JOB_ID": 9, "SLURM_STEP_ID": 0}, "RANK=11", 11),
        ({"OMPI_COMM_WORLD_RANK": 1, "PMIX_RANK": 1}, "RANK=11", 11),
        ({"RANK": 1}, "PMI_RANK=11", 11),
    ],
)
def test_the_innermost_launcher_gives_the_rank(sandbox, outer, inner, rank):
    job = sandbox.script("reap(os.fork())")
    sandbox.guard("env", inner, "env", PYTHON, job, env=outer)
    assert [fork["rank"] for fork in sandbox.records("fork")] == [rank]


@pytest.mark.parametrize("way", ["run", "install"])
def test_a_rank_that_the_worker_sets_itself_is_used(sandbox, way):
    job = sandbox.script(f"""
        import forkguard
        forkguard.install(out={str(sandbox.out)!r})
        os.environ.update(RANK="2", WORLD_SIZE="4")
        reap(os.fork())
    """)
    sandbox.run(*(sandbox.guarded() if way == "run" else []), PYTHON, job, env={"PMI_RANK": 0})
    assert [(fork["rank"], fork["world_size"]) for fork in sandbox.records("fork")] == [(2, 4)]


def dynamic_symbols(which):
    command = ["nm", "-D", which, PACKAGE / "libforkguard.so"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {line.split()[-1] for line in lines if line.split()[-2] != "w"}


# A preloaded name hides the same name in every library of the job, so each needs a reason.
EXPORTS = {
    "fork": "is what we guard",
    "__fork": "is libc's public alias of fork",
    "forkpty": "forks inside libc, bypassing our fork",
    "daemon": "forks inside libc, bypassing our fork",
    "__register_atfork": "shows which library registers a handler, and lets us skip it",
    "pthread_atfork": "does the same for binaries linked against an old glibc",
    "pthread_create": "shows whose each thread is, and which line started it",
    "__cxa_finalize": "shows that a library, and so its handler, is unloaded",
    "__gmon_start__": "shows that a library is loaded, without wrapping dlopen",
    "__asan_default_options": "keeps ASan from refusing to start behind a preloaded library",
    "_exit": "ends workers with no destructors, which would lose their last counts",
    "_Exit": "is libc's public alias of _exit",
    **dict.fromkeys(["wait", "waitpid", "wait3", "wait4", "waitid"], "shows how a child ended"),
    **dict.fromkeys(["kill", "killpg"], "tells a launcher's kill from the kernel's"),
    "sigaction": "keeps our crash handler in front of a child's own, and sees SIGTERM's change",
    "signal": "sets a handler inside libc, bypassing our sigaction",
    "execve": "may restart MPI, or start a program that drops the shim",
    **dict.fromkeys(
        ("execv", "execvp", "execvpe", "execl", "execle", "execlp", "fexecve"),
        "execs inside libc, bypassing our execve",
    ),
    **dict.fromkeys(
        ("posix_spawn", "posix_spawnp", "system", "popen"),
        "may start a program that drops the shim, bypassing our execve",
    ),
    **dict.fromkeys(
        ("setuid", "seteuid", "setreuid", "setresuid"), "takes away the right to write records"
    ),
    "forkguard_interface": "lets the package find the shim, and refuse another release's",
    "forkguard_settings": "gives the package the current settings",
    "forkguard_configure": "is behind install(), uninstall() and guard()",
    "forkguard_allow": "is behind allow()",
    "forkguard_check": "is behind check()",
    "forkguard_sites": "is behind events() and UnsafeForkError",
    "forkguard_assume": "takes the profile of install(assume=...)",
    "forkguard_begin_hazard": "is behind mark_hazard()",
    "forkguard_flush": "writes the counts before the pytest plugin reads them",
    "forkguard_say": "prints the package's lines as the shim prints its own",
    "forkguard_spawn": "starts subprocess's child without a fork",
    "forkguard_needs_efa_fork_safe": "tells install() whether to set FI_EFA_FORK_SAFE",
    "forkguard_note_efa_fork_safe": "records that it did",
    "forkguard_note_served": "records a worker that the fork server made",
    "forkguard_adopt_worker": "puts that worker into this rank's dump",
    "forkguard_changed_words": "finds the library objects that have changed, for the fork server",
    "forkguard_watch": "is behind install(stall_after=...)",
    "forkguard_learn_rank": "takes a rank that only the framework knows",
    "forkguard_join_group": "takes a framework's process group",
    "forkguard_leave_group": "says that it is gone",
    "forkguard_set_framework": "says whose advice fits",
    "forkguard_follow_recorder": "says whether torch's flight recorder can be read",
    "forkguard_call_method": "gives the built-in functions that log a framework's calls",
    "forkguard_expect_wait": "is behind expect_wait()",
    "forkguard_dump_threads": "is behind `forkguard stacks`",
    "forkguard_look_for_deadlocks": "is how `forkguard run` finds deadlocked children",
    "forkguard_signal_deadlocks": "lets the pytest plugin stop a test that waits for one",
    "forkguard_inheritance": "is data, by which another process reads what this child lacks",
    "forkguard_python": "is data, by which another process reads this one's Python stacks",
}


def test_the_shim_exports_only_its_wrappers_and_its_interface():
    names = {name.partition("@")[0] for name in dynamic_symbols("--defined-only")}
    assert names - {"GLIBC_2.15"} == set(EXPORTS)


def test_the_shim_takes_nothing_from_libc_that_allocates_locks_or_is_new():
    imported = dict(name.split("@") for name in dynamic_symbols("--undefined-only"))
    assert {name for name in imported if not re.match("mem|str[^dt]", name)} <= {
        *("__environ", "environ", "__errno_location", "_r_debug", "__stack_chk_fail"),
        *(
            "abort",
            "clone",
            "getauxval",
            "__getauxval",
            "getenv",
            "pthread_self",
            "syscall",
            "vfork",
        ),
        *("setenv", "on_exit"),  # only as a program, a library or MPI starts
    }
    assert max(int(version.split(".")[1]) for version in imported.values()) <= 17
