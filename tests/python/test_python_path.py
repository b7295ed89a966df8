"""The job's Python gets our package and hooks, and the job keeps its own PYTHONPATH."""

import pytest
from support import FORKGUARD, PYTHON, python
from support.pythons import OLD_PYTHON_VERSIONS, PYTHON_VERSIONS, each_python
from support.stacks import cached

GUARDS = {
    "run": [FORKGUARD, "run", "--workers=server"],
    "env": ["sh", "-c", 'eval "$(forkguard env --workers=server)"; exec "$@"', "sh"],
}
both_guards = pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)

HAS_HOOKS = "import sys; print('forkguard._job.workers' in sys.modules)"


@both_guards
@pytest.mark.parametrize("setting", ["${PYTHONPATH:-$PWD}", "${PYTHONPATH-.}", "$PYTHONPATH:lib"])
def test_a_script_finds_pythonpath_unset(sandbox, guard, setting):
    sandbox.write("package/__init__.py", "")
    sandbox.write("tools/train.py", "import os, package; print(os.environ['PYTHONPATH'])")
    job = ["bash", "-c", f"PYTHONPATH={setting} python tools/train.py"]
    assert sandbox.run(*guard, *job).stdout == sandbox.run(*job).stdout != ""


@pytest.mark.parametrize("own", [{}, {"PYTHONPATH": ""}, {"PYTHONPATH": ":a b::/c"}])
def test_python_and_its_children_see_the_jobs_value(sandbox, own):
    probe = """if True:
        import ctypes, os, sys
        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        print(os.environ.get("PYTHONPATH"), getenv(b"PYTHONPATH"))
        print([entry for entry in sys.path if not entry.endswith("/_boot/importable")])
        os.system("printenv PYTHONPATH")"""
    job = [PYTHON, "-c", probe]
    assert sandbox.run(*GUARDS["run"], *job, env=own).stdout == sandbox.run(*job, env=own).stdout


@both_guards
@pytest.mark.parametrize("change", [["PYTHONPATH=/own"], ["-u", "PYTHONPATH"]])
@pytest.mark.pythons
def test_the_hooks_load_in_a_job_that_overwrites_pythonpath(sandbox, guard, change):
    assert sandbox.run(*guard, "env", *change, python("3.9"), "-c", HAS_HOOKS).stdout == "True\n"


@each_python(PYTHON_VERSIONS)
def test_every_python_can_import_forkguard(sandbox, version):
    job = [python(version), "-c", "import forkguard; print(forkguard.check().verdict)"]
    assert "No module named" in sandbox.run(job[0], "-S", *job[1:]).stderr
    assert sandbox.guard(job[0], "-S", *job[1:]).stdout == "safe\n"


@each_python(OLD_PYTHON_VERSIONS)
def test_an_old_python_keeps_its_path(sandbox, version):
    own = sandbox.write("own/mine.py", "print('found')").parent
    command = [*GUARDS["run"], python(version), "-c", "import mine"]
    assert sandbox.run(*command, env={"PYTHONPATH": own}).stdout == "found\n"


@pytest.mark.pythons
def test_a_disabled_command_can_still_import_forkguard(sandbox):
    job = [python("3.9"), "-c", f"import forkguard; {HAS_HOOKS}"]
    assert sandbox.run(*GUARDS["env"], "env", "FORKGUARD_DISABLE=1", *job).stdout == "False\n"


# coverage.py measures every file that runs, except Python's own and names that start with "<".
TRACED = """
    files = set()
    sys.settrace(lambda frame, *_, add=files.add: add(frame.f_code.co_filename))
    import colorsys, multiprocessing, subprocess
    start_fabric(sys.argv[1])
    subprocess.run("true")
    if os.environ["FORKGUARD_WORKERS"] == "server":
        worker = multiprocessing.Process(target=int)
        worker.start(), worker.join()
    sys.settrace(None)
    print([name for name in files if not name.startswith(("<", sys.prefix, __file__))])
    print(any(name.startswith("<forkguard>") for name in files))
"""


@pytest.mark.parametrize(
    "options", ["--mode=spawn", "--mode=fix --assume=efa", "--mode=spawn --workers=server"]
)
@pytest.mark.pythons
def test_our_files_stay_out_of_the_jobs_coverage(sandbox, fake_libfabric, options):
    job = [python("3.9"), sandbox.script(TRACED), fake_libfabric("1.13.0")]
    assert sandbox.run(*sandbox.guarded_with(*options.split()), *job).stdout == "[]\nTrue\n"


@pytest.mark.pythons
def test_a_traceback_through_our_files_has_their_source(sandbox):
    job = (
        "import forkguard, traceback\ntry: forkguard.install(mode=1)\nexcept: traceback.print_exc()"
    )
    assert "raise SettingError(" in sandbox.guard(python("3.9"), "-c", job).stderr


@pytest.mark.pythons
def test_a_python_that_is_loaded_later_can_import_forkguard(sandbox):
    source = """
        #include <dlfcn.h>
        int main(int count, char **words) {
            void *python = dlopen(words[1], RTLD_NOW | RTLD_GLOBAL);
            int (*run)(int, char **) = dlsym(python, "Py_BytesMain");
            return run(count - 1, words + 1);
        }"""
    sandbox.run("cc", sandbox.write("host.c", source), "-o", "host", "-ldl")
    home = cached("python-3.9")
    job = ["./host", home / "lib/libpython3.9.so", "-c", HAS_HOOKS]
    assert sandbox.run(*GUARDS["run"], *job, env={"PYTHONHOME": home}).stdout == "True\n"
