"""cloudpickle replaces the file name of each function that it sends. The shim recovers it."""

import json
import shutil
from pathlib import Path

import cloudpickle
import pytest
from support import FORKGUARD, JOBS, PYTHON, line_of, place, python, wait_until, where
from support.pythons import OLD_PYTHON_VERSIONS, PYTHON_VERSIONS, each_python

WORKER = "import pickle\nfor function in pickle.load(open('pickle', 'rb')): function()"


@pytest.fixture
def sender(sandbox):
    """Return a job that pickles its functions, beside a cloudpickle that any Python can import."""
    (sandbox.directory / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    return Path(shutil.copy(JOBS / "pickled_functions.py", sandbox.directory))


def run_worker(sandbox, interpreter):
    """Return each fork's innermost frames: as the shim recorded them, and as expected."""
    expected_stacks = [
        json.loads(line) for line in sandbox.guard(interpreter, "-c", WORKER).stdout.splitlines()
    ]
    line = line_of(JOBS / "pickled_functions.py")
    stacks = [fork["python_stack"] for fork in sandbox.records("fork")]
    stacks = [stack for stack in stacks if stack[0]["line"] == line]
    assert len(stacks) == len(expected_stacks) == 10
    return [
        [[frame["file"], frame["function"]] for frame in stack[: len(expected)]]
        for stack, expected in zip(stacks, expected_stacks)
    ], expected_stacks


@each_python(PYTHON_VERSIONS)
def test_each_kind_of_code_gets_its_file_and_generated_code_none(sandbox, sender, version):
    sandbox.run(python(version), sender, "pickle")
    recorded, expected = run_worker(sandbox, python(version))
    assert recorded == expected


@pytest.mark.parametrize("newline", [b"\r", b"\r\n"])
def test_lines_are_counted_as_python_counts_them(sandbox, sender, newline):
    sender.write_bytes(b"\xef\xbb\xbf" + sender.read_bytes().replace(b"\n", newline))
    sandbox.run(PYTHON, sender, "pickle")
    recorded, expected = run_worker(sandbox, PYTHON)
    assert recorded == expected


def test_a_host_that_lacks_the_file_still_names_it(sandbox, sender):
    sandbox.run(PYTHON, sender, "pickle")
    sender.unlink()
    recorded, expected = run_worker(sandbox, PYTHON)
    assert recorded[:-2] == expected[:-2]  # The last two come from exec, which only the file shows.


def test_a_file_whose_lines_have_moved_is_not_named(sandbox, sender):
    sandbox.run(PYTHON, sender, "pickle")
    sender.write_text("\n" * 100 + sender.read_text())
    recorded, _ = run_worker(sandbox, PYTHON)
    assert {file for stack in recorded for file, _ in stack} == {"<dynamic-code>"}


@each_python([*OLD_PYTHON_VERSIONS, "3.10", "3.11", "3.14t"])
@pytest.mark.parametrize("others", ["{}", "dict.fromkeys(range(70_000))"])
def test_globals_of_any_size_and_keys(sandbox, version, others):
    job = sandbox.script(f"""
        def work():
            reap(os.fork())  # blame
        if __name__ == "__main__":
            names = dict(gone=1, __name__="sent", __file__=__file__)
            names.update({others})
            del names["gone"]
            exec(compile(open(__file__).read(), "<dynamic-code>", "exec"), names)
            names["work"]()
    """)
    sandbox.guard(python(version), job.name)
    assert where(sandbox.records("fork")[0]) == place(job)


@pytest.mark.long
def test_joblibs_worker_is_shown_at_the_users_line(sandbox):
    job = sandbox.script("""
        import joblib, time
        def work():
            reap(os.fork())  # blame
            open("ready", "w").close(); time.sleep(500)  # waits
        joblib.Parallel(2)([joblib.delayed(work)()])
    """)
    sandbox.start(*sandbox.guarded_with("--watch"), PYTHON, job)
    wait_until((sandbox.directory / "ready").exists)
    assert place(job) in map(where, sandbox.records("fork"))
    result = sandbox.run(FORKGUARD, "stacks", "--format", "json", sandbox.out)
    assert place(job, "waits") in map(where, json.loads(result.stdout)["stacks"])
