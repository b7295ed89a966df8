"""--fail-on fails when the job ran without the shim, and passes when only a tool did."""

import platform

import pytest
from support import FORKGUARD, HEALTHY_MPI, PYTHON, line_of

MPIRUN = ["mpirun", "-n", 2]
JOB = "python -c pass"
NO_RANK = "A launcher ran, but no rank was seen"


def gate(sandbox, *command, **variables):
    guard = sandbox.guarded_with("--fail-on", "warning")
    return sandbox.run(*guard, *command, env={**HEALTHY_MPI, **variables})


def assert_blind(sandbox, result, *phrases):
    report = sandbox.run(FORKGUARD, "report", sandbox.out, "--fail-on", "error")
    assert (result.returncode, report.returncode) == (1, 1)
    for phrase in phrases:
        assert phrase in result.stderr and phrase in sandbox.report()["blind"]
    assert sandbox.records("unguarded") is not None, "each record fits the schema"


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (f"exec env -i {PYTHON} -c pass", "env removed LD_PRELOAD before its execvp of /"),
        (f"exec env -u FORKGUARD_OUT {JOB}", "env removed FORKGUARD_OUT"),
        (f"LD_PRELOAD=libm.so.6 exec {JOB}", "bash rank.sh replaced LD_PRELOAD before its execve"),
        (f"export LD_PRELOAD=libm.so.6; {JOB}; true", "bash rank.sh replaced LD_PRELOAD"),
        (f"{JOB}; env -u LD_PRELOAD timeout 60 {JOB}; true", "env removed LD_PRELOAD"),
    ],
    ids=["env -i", "env -u", "exec", "child", "after a guarded Python"],
)
def test_a_ranks_script_drops_the_shim(sandbox, wrapper, cause):
    sandbox.write("rank.sh", wrapper)
    assert_blind(sandbox, gate(sandbox, *MPIRUN, "bash", "rank.sh"), NO_RANK, cause)


@pytest.mark.mpi
def test_a_python_that_restarts_itself_is_named_with_its_line(sandbox):
    job = sandbox.script("""
        if os.environ["LD_PRELOAD"] != "libm.so.6":
            os.environ["LD_PRELOAD"] = "libm.so.6"
            os.execv(sys.executable, [sys.executable, *sys.argv])  # blame
    """)
    cause = f"at job.py:{line_of(job)} replaced LD_PRELOAD before its execv of"
    assert_blind(sandbox, gate(sandbox, *MPIRUN, PYTHON, job), NO_RANK, cause)


@pytest.mark.mpi
@pytest.mark.parametrize("call", ["posix_spawn", "posix_spawnp", "system", "popen"])
def test_a_rank_starts_its_program_with_no_exec_that_we_see(sandbox, build, call):
    result = gate(sandbox, *MPIRUN, build("starter.c", "starter"), call, "/bin/true")
    assert_blind(sandbox, result, NO_RANK, f"starter removed LD_PRELOAD before its {call} of")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there has glibc two versions")
def test_an_old_program_keeps_the_old_posix_spawn(sandbox, build):
    sandbox.write("script", "echo ran").chmod(0o755)
    for flags, output in ((["-DOLD_POSIX_SPAWN"], "ran\n"), ([], "")):
        command = [build("starter.c", "starter", *flags), "posix_spawn", "./script"]
        assert sandbox.run(*command).stdout == sandbox.guard(*command).stdout == output


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        (f"mpirun -n 2 -x LD_PRELOAD=libm.so.6 {JOB}; true", "orterun replaced LD_PRELOAD"),
        (f"unset LD_PRELOAD; timeout 60 mpirun -n 2 {JOB}; true", NO_RANK),
        ("python -c pass; env -u LD_PRELOAD bash inner.sh; true", NO_RANK),
        (f"mpirun -n 2 {JOB}; LD_PRELOAD= mpirun -n 2 {JOB}; true", "ranks ran unguarded"),
        (f"mpirun -n 2 {JOB}; mpirun -n 2 env -u LD_PRELOAD {JOB}", "env removed LD_PRELOAD"),
        (f"mpirun -n 1 {JOB} : -n 1 env -u LD_PRELOAD {JOB}", "rank 1 ran unguarded"),
        (f"mpirun -n 2 -x FORKGUARD_DISABLE=1 {JOB}", NO_RANK),
        (f"export LD_PRELOAD=libm.so.6; {JOB}; true", "The job's Python ran unguarded"),
    ],
)
def test_a_job_script_drops_the_shim(sandbox, script, phrase):
    sandbox.write("inner.sh", f"# starts the job\nmpirun -n 2 {JOB}\n")
    assert_blind(sandbox, gate(sandbox, "bash", "-c", script), phrase)


@pytest.mark.parametrize(
    "start",
    ["os.waitpid(os.posix_spawn(words[0], words, env), 0)", "subprocess.run(words, env=env)"],
)
def test_a_launcher_of_the_users_own_gives_its_ranks_a_new_environment(sandbox, start):
    job = sandbox.script(f"""
        import subprocess
        words, env = [sys.executable, "-c", "pass"], dict(RANK="0", WORLD_SIZE="1")
        {start}
    """)
    assert_blind(sandbox, gate(sandbox, PYTHON, job), NO_RANK, "job.py", "removed LD_PRELOAD")


@pytest.mark.mpi
@pytest.mark.parametrize(
    "script",
    [
        "mpirun -n 2 python tools.py",
        "mpirun -n 2 sh -c 'env -i date; ./static; python -c pass'",
        "mpirun -n 2 sh -c 'env -i date; ./mpi_program; true'",
        "mpirun --version; LD_PRELOAD= mpirun --version; python -c pass",
        "env -i sh -c date; LD_PRELOAD= sh harmless.sh; true",
        "RANK=0 python -c pass; ./static",
        "python own_rank.py",
        "mpirun -n 1 sh -c 'RANK=0 WORLD_SIZE=8 python -c pass'",
    ],
)
def test_unguarded_tools_pass_the_gate(sandbox, script):
    sandbox.run("cc", "-static", sandbox.write("main.c", "int main(void) {}"), "-o", "static")
    source = "#include <mpi.h>\nint main(void) { int is; return MPI_Initialized(&is); }"
    sandbox.run("mpicc", sandbox.write("mpi.c", source), "-o", "mpi_program")
    sandbox.write("harmless.sh", "date  # before mpirun and python\nls /opt/python/.. 2>&-\n")
    sandbox.script("os.environ['RANK'] = '0'; os.system('exec ./static')", "own_rank.py")
    tools = """
        import subprocess, mpi4py.MPI
        subprocess.run([sys.executable, "-c", "pass"], env={**os.environ, "LD_PRELOAD": ""})
        os.system("env -i date; env -u LD_PRELOAD python -c pass; ./static")
    """
    sandbox.script(tools, "tools.py")
    result = gate(sandbox, "bash", "-c", script, OMPI_MCA_mpi_warn_on_fork=0)
    assert (result.returncode, sandbox.report()["blind"]) == (0, None)


STATIC_WRAPPER = """
    #include <sys/wait.h>
    #include <unistd.h>
    int main(int count, char **words) {
        if (words[1][0] == 'e' || fork() == 0) execvp(words[2], words + 2);
        wait(0);
    }
"""


@pytest.mark.mpi
@pytest.mark.parametrize(
    "script",
    [
        f"mpirun -n 2 ./static exec {JOB}",
        f"mpirun -n 2 ./static fork {JOB}",
        f"./static fork mpirun -n 2 {JOB}; true",
        f"./static fork echo install deepspeed; {JOB}",
        f"mpirun -n 2 env -u LD_PRELOAD forkguard run {JOB}",
    ],
)
def test_an_unguarded_wrapper_of_a_guarded_job_passes_the_gate(sandbox, script):
    sandbox.run("cc", "-static", sandbox.write("main.c", STATIC_WRAPPER), "-o", "static")
    result = gate(sandbox, "bash", "-c", script)
    assert (result.returncode, sandbox.report()["blind"]) == (0, None)
    assert sandbox.report()["coverage"]["unguarded"]


@pytest.mark.mpi
def test_a_quiet_gate_still_says_why_it_fails(sandbox):
    guard = sandbox.guarded_with("--quiet", "--fail-on", "error")
    result = sandbox.run(*guard, *MPIRUN, "env", "-i", "/bin/true", env=HEALTHY_MPI)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "env removed LD_PRELOAD" in line


def test_a_start_that_fails_leaves_no_record(sandbox, build):
    sandbox.write("broken", "\0").chmod(0o755)
    assert sandbox.guard(build("starter.c", "starter"), "posix_spawn", "./broken").returncode == 1
    assert sandbox.records("unguarded") == []
