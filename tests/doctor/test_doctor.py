"""doctor on one host: its verdict against real forks, where it looks, and what it survives."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    JOBS,
    LIBRARY_TEXT,
    PACKAGE,
    PYTHON,
    is_alive,
    python,
    validate,
    wait_until,
)
from support.stacks import cached

from forkguard.catalogue import variables

CONDA_RELEASES = ["1.15.2", "1.22.0", "2.0.0", "2.3.1", "2.6.0"]

CHECK_THEN_FORK = """
    import forkguard
    start_fabric()
    print(forkguard.check().verdict)
    reap(os.fork())
"""

SCRIPTED_LIBFABRIC = r"""
    #include <stdio.h>
    #include <stdlib.h>
    #include <unistd.h>
    unsigned fi_version(void) { return 1 << 16 | 18; }
    int fi_getinfo(void) {
        FILE *file = fopen(getenv("PROBE_LOG"), "w");
        fprintf(file, "%d\n", getpid());
        for (char **entry = __environ; *entry; entry++) fprintf(file, "%s\n", *entry);
        fclose(file);
        fputs("last \033[2J words\n", stderr);
        ACTION;
        return 0;
    }
"""

SIGNALLED_DOCTOR = """
    import os, sys, tempfile
    from forkguard.cli.main import main

    number, (module, name), doctor = int(sys.argv[1]), sys.argv[2].split("."), os.getpid()
    real = getattr(sys.modules[module], name)

    def call_then_signal(*arguments, **options):
        result = real(*arguments, **options)
        if os.getpid() == doctor:
            os.kill(doctor, number)
        return result

    setattr(sys.modules[module], name, call_then_signal)
    try:
        sys.exit(main(["doctor"]))
    finally:
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("no child is left")
"""


def doctor(sandbox, *words, stack=(), env=None):
    result = sandbox.run(
        *stack, FORKGUARD, "doctor", "--format", "json", *words, env={**HEALTHY_MPI, **(env or {})}
    )
    document = json.loads(result.stdout)
    validate(document, "doctor")
    return {**document, "status": result.returncode}


def libraries(document, name):
    return [library for library in document["hosts"][0]["libraries"] if library["name"] == name]


def old_libfabric():
    (path,) = cached("efa-stack").glob("usr/lib/*/libfabric.so.1.14.0")
    return path


def on_library_path(sandbox, library):
    directory = sandbox.directory / "lib"
    directory.mkdir()
    (directory / "libfabric.so.1").symlink_to(library)
    return {"LD_LIBRARY_PATH": directory}


def scripted_libfabric(sandbox, action):
    """Build a libfabric whose fi_getinfo logs its pid and environment, then runs this C code."""
    source = sandbox.write("scripted.c", SCRIPTED_LIBFABRIC)
    library = sandbox.directory / "libfabric.so.1.21.0"
    command = ["cc", "-shared", "-fPIC", f"-DACTION={action}", source, "-o", library]
    subprocess.run(command, check=True)
    return {**on_library_path(sandbox, library), "PROBE_LOG": sandbox.directory / "probe.log"}


@pytest.mark.parametrize(
    "release",
    [
        pytest.param("1.11.0", marks=pytest.mark.efa),
        pytest.param("1.17.0", marks=pytest.mark.rdma),
        *(pytest.param(release, marks=pytest.mark.libfabrics) for release in CONDA_RELEASES),
    ],
)
@pytest.mark.parametrize("switch", [{}, {"RDMAV_FORK_SAFE": "1"}], ids=["unset", "fork-safe"])
def test_doctor_and_check_agree_with_a_real_fork(sandbox, release, switch):
    env = dict(switch)
    if release == "1.11.0":
        env.update(on_library_path(sandbox, old_libfabric()))
    elif release in CONDA_RELEASES:
        env["LD_LIBRARY_PATH"] = cached(f"libfabric-{release}/lib")

    job = sandbox.run(PYTHON, sandbox.script(CHECK_THEN_FORK), env=env)
    actual = "will-abort" if LIBRARY_TEXT in job.stderr else "safe"
    assert (job.returncode == 0) == (actual == "safe") == (release != "1.11.0" or bool(switch))
    assert job.stdout.strip() == actual

    document = doctor(sandbox, env=env)
    (libfabric,) = libraries(document, "libfabric")
    assert (libfabric["version"], libfabric["proved"]) == (release, True)
    assert document["verdict"] == libfabric["verdict"] == libfabric["foreseen"] == actual
    assert document["status"] == len(document["findings"]) == (actual != "safe")


@pytest.mark.mpi
@pytest.mark.rdma
def test_a_healthy_stack_gets_no_warning_and_doctor_leaves_nothing(sandbox):
    scratch = sandbox.directory / "tmp"
    scratch.mkdir()
    env = {**HEALTHY_MPI, "TMPDIR": scratch, "API_TOKEN": "hunter2"}
    result = sandbox.run(FORKGUARD, "doctor", "--fail-on", "warning", env=env)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("Verdict: safe. A fork does no harm on this host.\n")
    assert "Open MPI 4.1.4" in result.stdout and "btl/tcp" in result.stdout
    assert not any(word in result.stdout for word in ("warning", "useless", "harmful", "hunter2"))
    assert list(sandbox.directory.rglob("*")) == [scratch]


@pytest.mark.parametrize("selection", ["^uct,openib", "self,ofi,vader,tcp"])
def test_the_printed_lines_cure_the_real_job_and_doctor_then_says_so(sandbox, efa, selection):
    env = {"OMPI_MCA_btl": selection}
    job = ["mpirun", "-n", "2", PYTHON, JOBS / "pool_job.py"]
    assert LIBRARY_TEXT in sandbox.run(*efa, *job, env=env).stderr

    before = sandbox.run(*efa, FORKGUARD, "doctor", env=env)
    assert before.returncode == 1
    assert "forkguard run --mode fix" in before.stdout and "probe.py" not in before.stdout
    lines = before.stdout.partition("verdict is safe:\n")[2]
    assert "RDMAV_FORK_SAFE" not in lines

    cured = [*efa, "sh", "-c", f'{lines}exec "$@"', "sh"]
    assert sandbox.run(*cured, *job, env=env).stdout == "total 29700\n"
    after = doctor(sandbox, stack=cured, env=env)
    assert (after["verdict"], after["findings"], after["exports"]) == ("safe", [], [])
    assert "starts it by itself still aborts" in after["hosts"][0]["notes"][0]


@pytest.mark.efa
@pytest.mark.mpi
def test_a_job_without_mpi_gets_a_cure_that_needs_none(sandbox):
    env = {**on_library_path(sandbox, old_libfabric()), "OMPI_MCA_btl": "^uct,openib"}
    without_choice = ["env", "-u", "OMPI_MCA_btl"]  # Debian's Open MPI then leaves libfabric alone.
    document = doctor(sandbox, "--fail-on", "never", stack=without_choice, env=env)
    assert (document["verdict"], document["status"]) == ("will-abort", 0)
    assert document["exports"] == ["export RDMAV_FORK_SAFE=1"]
    script = f'{document["exports"][0]}; exec "$@"'
    job = sandbox.run("sh", "-c", script, "sh", PYTHON, JOBS / "bare_fork_job.py", env=env)
    assert job.stdout == "the child exited with 7\n"


def test_variables_that_do_not_help_are_named(sandbox, efa):
    useless = {
        "FI_EFA_FORK_SAFE": "1",
        "FI_EFA_USE_HUGE_PAGE": "0",
        "FI_PROVIDER": "tcp",
        "OMPI_MCA_mpi_warn_on_fork": "0",
        "OMPI_MCA_mtl": "^ofi",
        "RDMA_FORK_SAFE": "1",
    }
    document = doctor(sandbox, stack=efa, env=useless)
    assert document["verdict"] == "will-abort"
    named = {variable["name"]: variable["effect"] for variable in document["variables"]}
    assert named == dict.fromkeys(useless, "useless")

    (silenced,) = doctor(sandbox, stack=efa, env={"RDMAV_FORK_SAFE": "0"})["variables"]
    assert (silenced["name"], silenced["effect"]) == ("RDMAV_FORK_SAFE", "harmful")


@pytest.mark.parametrize(
    ("settings", "stack", "expected"),
    [
        ("RDMAV_FORK_SAFE", {"libfabrics": ((1, 12, 1),)}, ["abort at start"]),
        ("RDMAV_FORK_SAFE", {"libfabrics": ((1, 13, 0),)}, []),
        ("IBV_FORK_SAFE", {"copy_on_fork": True, "rdma_cores": ((50, 0),)}, ["takes pages"]),
        ("IBV_FORK_SAFE", {"copy_on_fork": True, "rdma_cores": ((51, 0),)}, ["by itself"]),
        ("FI_EFA_FORK_SAFE", {"libfabrics": ((1, 12, 1), (1, 13))}, []),
        ("FI_EFA_FORK_SAFE FI_EFA_USE_HUGE_PAGE", {"libfabrics": ((1, 19),)}, ["abort at start"]),
        ("FI_EFA_FORK_SAFE RDMAV_HUGEPAGES_SAFE", {"libfabrics": ((2, 0),)}, ["from using EFA"]),
    ],
)
def test_remarks_for_efa_hosts_follow_the_release(settings, stack, expected):
    on_efa = variables.Stack(dict.fromkeys(settings.split(), "1"), has_rdma=True, has_efa=True)
    remarks = variables.remarks(on_efa._replace(**stack))
    assert len(remarks) == len(expected)
    assert all(words in remark.why for words, remark in zip(expected, remarks))


def test_a_cure_that_does_not_work_is_not_printed(sandbox, fake_libfabric):
    document = doctor(sandbox, env=on_library_path(sandbox, fake_libfabric("1.14.0")))
    assert (document["verdict"], document["exports"]) == ("will-abort", [])


@pytest.mark.parametrize(
    ("place", "source"),
    [
        ("lib/libfabric.so.1", "python"),
        ("lib/python3.8/site-packages/trainer.libs/libfabric-1a2b3c4d.so.1.14.0", "wheel"),
    ],
)
@pytest.mark.efa
@pytest.mark.pythons
@pytest.mark.rdma
def test_it_finds_the_copy_of_a_python_without_forkguard(sandbox, place, source):
    environment = sandbox.directory / "my env"
    sandbox.run(python("3.8"), "-m", "venv", "--without-pip", environment)
    (environment / place).parent.mkdir(exist_ok=True)
    shutil.copy(old_libfabric(), environment / place)

    document = doctor(sandbox, "--python", environment / "bin/python")
    assert document["hosts"][0]["python"]["version"].startswith("3.8.")
    verdicts = {item["source"]: item["verdict"] for item in libraries(document, "libfabric")}
    assert verdicts == {source: "will-abort", "system": "safe"}
    assert document["verdict"] == "will-abort"


@pytest.mark.efa
@pytest.mark.rdma
def test_it_finds_the_copy_that_only_the_nccl_plugin_loads(sandbox):
    plugin = sandbox.directory / "libnccl-net.so"
    link = ["-Wl,--no-as-needed", old_libfabric(), f"-Wl,-rpath,{old_libfabric().parent}"]
    subprocess.run(["cc", "-shared", sandbox.write("empty.c", ""), *link, "-o", plugin], check=True)
    document = doctor(sandbox, env={"LD_LIBRARY_PATH": sandbox.directory})
    verdicts = {item["source"]: item["verdict"] for item in libraries(document, "libfabric")}
    assert verdicts == {"nccl-plugin": "will-abort", "system": "safe"}


@pytest.mark.parametrize(
    ("action", "timeout", "words"),
    [
        ("*(volatile int *)0 = 1", "60", "killed by SIGSEGV while starting"),
        ("abort()", "60", "killed by SIGABRT while starting"),
        ("exit(0)", "60", "exited with status 0"),
        pytest.param("for (;;) pause()", "5", "did not answer in 5 s", marks=pytest.mark.long),
    ],
)
def test_a_probe_that_crashes_or_hangs_is_unknown(sandbox, action, timeout, words):
    env = {**scripted_libfabric(sandbox, action), "OMPI_MCA_btl_tcp_if_include": "lo"}
    with_cores = ["sh", "-c", 'ulimit -c "$(ulimit -Hc)"; exec "$@"', "sh"]
    options = ["--timeout", timeout, "--fail-on", "warning"]
    result = sandbox.run(*with_cores, FORKGUARD, "doctor", *options, env=env)
    assert result.returncode == 1
    assert "Verdict: unknown. doctor cannot tell what a fork would do" in result.stdout
    assert words in result.stdout and r"last \x1b[2J words" in result.stdout
    assert not is_alive(int(env["PROBE_LOG"].read_text().split()[0]))
    assert not list(sandbox.directory.glob("core*"))


def test_a_damaged_library_is_unknown(sandbox):
    document = doctor(sandbox, env=on_library_path(sandbox, sandbox.write("damaged", "text")))
    assert (document["verdict"], document["status"]) == ("unknown", 0)
    assert "cannot be loaded" in libraries(document, "libfabric")[0]["basis"]


@pytest.mark.mpi
def test_a_probe_gets_none_of_the_launchers_variables(sandbox):
    env = {**scripted_libfabric(sandbox, ""), "OMPI_MCA_btl": "self"}
    launcher = ["mpirun", "-n", "1", "--mca", "mtl", "^ofi,psm"]
    assert doctor(sandbox, stack=launcher, env={**env, "SLURM_JOB_ID": "7"})["verdict"] == "safe"
    seen = env["PROBE_LOG"].read_text()
    assert "OMPI_MCA_mtl=^ofi,psm" in seen
    launcher_variables = ("PMIX_SERVER", "PMIX_NAMESPACE", "_RANK=", "SLURM_", "_uri=")
    assert [name for name in launcher_variables if name in seen] == []


def test_sigterm_to_doctor_kills_its_probes(sandbox):
    env = {**scripted_libfabric(sandbox, "for (;;) pause()"), "TMPDIR": sandbox.directory}
    process = sandbox.start(FORKGUARD, "doctor", env={**HEALTHY_MPI, **env})
    wait_until(lambda: env["PROBE_LOG"].exists() and env["PROBE_LOG"].read_text())
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM
    assert not is_alive(int(env["PROBE_LOG"].read_text().split()[0]))
    assert not list(sandbox.directory.glob("forkguard-*"))


def signalled_doctor(sandbox, number, function, action, *prefix):
    """Run a doctor that gets the signal whenever that function returns in it."""
    env = {**HEALTHY_MPI, **scripted_libfabric(sandbox, action), "TMPDIR": sandbox.directory}
    script = sandbox.write("signalled.py", SIGNALLED_DOCTOR)
    return sandbox.run(*prefix, PYTHON, script, int(number), function, env=env)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
@pytest.mark.parametrize("function", ["tempfile.mkdtemp", "os.fork", "os.waitid"])
def test_a_signal_at_any_moment_leaves_no_probe_and_no_directory(sandbox, number, function):
    result = signalled_doctor(sandbox, number, function, "for (;;) pause()")
    assert (result.returncode, result.stdout) == (128 + number, "no child is left\n")
    assert not list(sandbox.directory.glob("forkguard-*"))


def test_a_signal_that_doctor_ignores_does_not_cut_a_probe_short(sandbox):
    result = signalled_doctor(sandbox, signal.SIGHUP, "os.fork", "usleep(100000)", "nohup")
    assert "safe: a real fork succeeded" in result.stdout


def test_running_under_forkguard_does_not_change_the_verdict(sandbox, efa):
    guarded = doctor(sandbox, stack=[*efa, *sandbox.guarded("fix")])
    disabled = doctor(sandbox, stack=efa, env={"FORKGUARD_DISABLE": "1"})
    for document in (guarded, disabled):
        assert libraries(document, "libfabric")[0]["fork"] == "aborted"
        assert "--mode fix" in document["findings"][0]["fixes"][0]


def test_the_users_text_stays_text_in_an_export_line(sandbox, efa):
    odd = "it's $(touch ran) \x1b[2J é"
    result = sandbox.run(*efa, FORKGUARD, "doctor", env={"OMPI_MCA_btl": f"^uct,openib,{odd}"})
    assert "\x1b" not in result.stdout
    lines = result.stdout.partition("verdict is safe:\n")[2]
    shown = sandbox.run("sh", "-c", f'{lines}printf %s "$OMPI_MCA_btl"')
    assert shown.stdout == f"^ofi,openib,uct,{odd}"
    assert not (sandbox.directory / "ran").exists()


@pytest.mark.pythons
def test_it_runs_on_python_3_8(sandbox, efa):
    packages = sandbox.directory / "packages"
    packages.mkdir()
    (packages / "forkguard").symlink_to(PACKAGE)
    (packages / "psutil").symlink_to(os.path.dirname(psutil.__file__))  # It is built for abi3.
    env = {"PYTHONPATH": f"{packages}{os.pathsep}{cached('cffi-3.8')}"}
    result = sandbox.run(
        *efa, "mpirun", "-n", "2", python("3.8"), "-m", "forkguard", "doctor", env=env
    )
    assert "ranks 0, 1" in result.stdout
    assert result.stdout.endswith("  export OMPI_MCA_btl=^ofi,openib,uct\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--python", "/no/such/python"], "does not exist"),
        (["--python", "/usr"], "is a directory"),
        (["--python", "/etc/passwd"], "is not executable"),
        (["--python", "/bin/true"], "is not a working Python"),
        (["--python", ""], "is not on PATH"),
        (["--fail-on", "eror"], "did you mean error"),
        (["--format", "xml"], "invalid choice"),
        (["--timeout", "nan"], "is not a number"),
        (["extra"], "unrecognized"),
    ],
)
def test_bad_usage_gets_one_line(sandbox, words, cause):
    result = sandbox.run(FORKGUARD, "doctor", *words)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
