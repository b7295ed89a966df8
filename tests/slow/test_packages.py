"""What scripts/package builds, installed in each way that a user would."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest
from packaging.requirements import Requirement
from support import (
    DATA,
    JOBS,
    LIBRARY_TEXT,
    PYTHON,
    PYTHON_VERSIONS,
    REPOSITORY,
    line_of,
    package,
    place,
    python,
    python_on_glibc,
    where,
)
from support.stacks import CACHE, cached

MAIN_JOB = ["mpirun", "-n", "2", PYTHON]


def install(*words, **variables):
    """Run it in the test's own environment, which has pip's configuration."""
    environment = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1", **variables}
    command = [str(word) for word in words]
    return subprocess.check_output(command, env=environment, cwd="/", text=True, timeout=600)


def install_in_venv(directory, source, interpreter=PYTHON, **variables):
    install(interpreter, "-m", "venv", "--without-pip", directory)
    pip = [PYTHON, "-m", "pip", "--python", directory / "bin/python"]
    install(*pip, "install", "-q", "--no-compile", source, **variables)
    return directory


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("my packages")


@pytest.fixture(scope="module")
def built(home):
    return package(home / "dist", "x86_64")


@pytest.fixture(scope="module")
def from_wheel(home, built):
    return install_in_venv(home / "from wheel", built.wheel, PATH="/nonexistent")


@pytest.fixture
def from_sdist(home, built):
    return install_in_venv(home / "from sdist", built.sdist)


@pytest.fixture
def from_git(home):
    clone = home / "a clone"
    install("git", "clone", "-q", REPOSITORY, clone)
    return install_in_venv(home / "from git", f"git+{clone.as_uri()}")


@pytest.fixture
def by_pipx(home, built):
    root = home / "by pipx"
    places = {f"PIPX_{name}": str(root / name) for name in ("HOME", "MAN_DIR", "SHARED_LIBS")}
    places.update(PIPX_BIN_DIR=str(root / "bin"), PIPX_HOME_ALLOW_SPACE="1")
    install(cached("package-tools/bin/pipx"), "install", built.wheel, **places)
    return root


def files_under(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)) for path in files if path.suffix != ".pyc"}


def test_without_forkguard_the_main_job_aborts(sandbox, efa):
    result = sandbox.run(*efa, *MAIN_JOB, JOBS / "loader_job.py")
    assert result.returncode != 0
    assert LIBRARY_TEXT in result.stderr


@pytest.mark.parametrize("way", ["from_wheel", "from_sdist", "from_git", "by_pipx"])
def test_each_installation_is_complete_and_reports_and_fixes_the_abort(sandbox, efa, request, way):
    root = request.getfixturevalue(way)
    (installed,) = root.glob("**/lib/python*/site-packages/forkguard")
    tracked = subprocess.check_output(["git", "ls-files"], cwd=REPOSITORY / "forkguard", text=True)
    assert files_under(installed) == {*tracked.splitlines(), "libforkguard.so"}

    forkguard = root / "bin/forkguard"
    example = shutil.copy(REPOSITORY / "examples/deadlock.py", sandbox.directory)
    first = sandbox.run(forkguard, "run", PYTHON, example)  # the README's first command
    assert (first.returncode, "(fork-deadlock; 1 fork)" in first.stderr) == (0, True)

    job = shutil.copy(JOBS / "loader_job.py", sandbox.write("my job/train.py", ""))
    died = sandbox.run(*efa, forkguard, "run", "--out", sandbox.out, *MAIN_JOB, job)
    assert died.returncode != 0
    assert f"train.py:{line_of(job)} in " in died.stderr
    report = sandbox.run(forkguard, "report", "--format", "json", sandbox.out)
    (finding,) = json.loads(report.stdout)["findings"]
    assert (finding["problem"], where(finding)) == ("efa-fork-abort", place(job))
    assert "train.py" in sandbox.run(forkguard, "report", "--format", "html", sandbox.out).stdout

    cured = sandbox.run(*efa, forkguard, "run", "--mode", "fix", *MAIN_JOB, job)
    assert cured.returncode == 0
    assert LIBRARY_TEXT not in cured.stderr


def test_the_wheel_holds_no_path_of_the_build_machine(built):
    assert "-py3-none-manylinux2014_x86_64" in built.wheel.name
    with zipfile.ZipFile(built.wheel) as wheel:
        for name in wheel.namelist():
            for path in (REPOSITORY, CACHE, "/tmp/tmp.", "/home/conda"):
                assert os.fsencode(path) not in wheel.read(name), name


FORKING_JOB = """
    import forkguard
    start_fabric(sys.argv[1])
    try:
        reap(os.fork())  # blame
    except forkguard.UnsafeForkError:
        print("refused under", os.confstr("CS_GNU_LIBC_VERSION"))
"""


def refusal_under(sandbox, guard, *interpreter, library):
    job = sandbox.script(FORKING_JOB)
    result = sandbox.run(*guard, "--out", sandbox.out, "--mode=raise", *interpreter, job, library)
    assert where(sandbox.finding()) == place(job)
    return result.stdout


@pytest.mark.parametrize("version", PYTHON_VERSIONS)
def test_one_wheel_guards_every_python(sandbox, from_wheel, fake_libfabric, version):
    guard = [from_wheel / "bin/forkguard", "run"]
    output = refusal_under(sandbox, guard, python(version), library=fake_libfabric("1.13.0"))
    assert output.startswith("refused")


def test_the_wheel_works_on_glibc_2_17(sandbox, from_wheel, build, fake_libfabric):
    interpreter, flags = python_on_glibc(build, "2.17")
    guard = [from_wheel / "bin/forkguard", "run"]
    output = refusal_under(sandbox, guard, *interpreter, library=fake_libfabric("1.13.0", *flags))
    assert output == "refused under glibc 2.17\n"


def test_the_wheel_makes_a_bundle(sandbox, from_wheel, fake_libfabric):
    assert sandbox.run(from_wheel / "bin/forkguard", "bundle", "bundle").returncode == 0
    guard = [sandbox.directory / "bundle/bin/forkguard", "run"]
    assert "refused" in refusal_under(sandbox, guard, PYTHON, library=fake_libfabric("1.13.0"))


def test_pytest_finds_the_plugin_of_the_wheel(sandbox, home, built, fake_libfabric):
    root = install_in_venv(home / "with pytest", built.wheel, python("3.8"), PATH="/nonexistent")
    body = f"""
        def test_forks():
            start_fabric({str(fake_libfabric("1.13.0"))!r})
            reap(os.fork())  # blame
    """
    test = sandbox.script(body, "test_job.py")
    command = [root / "bin/python", "-m", "pytest", "--forkguard", test]
    result = sandbox.run(*command, env={"PYTHONPATH": cached("pytest-7")})
    assert result.returncode == 1
    assert "efa-fork-abort" in result.stdout


def test_explain_works_in_the_oldest_python(sandbox, home, built):
    root = install_in_venv(home / "oldest", built.wheel, python("3.8"), PATH="/nonexistent")
    log = DATA / "logs/efa-abort-mpirun-tagged.log"
    result = sandbox.run(root / "bin/forkguard", "explain", log)
    assert (result.returncode, result.stderr) == (1, "")
    assert "efa-fork-abort" in result.stdout


@pytest.mark.parametrize("version", [v for v in PYTHON_VERSIONS if v != "3.13t"])
def test_no_dependency_needs_a_compiler_on_glibc_2_17(built, tmp_path, version):
    pip = [python(version), "-m", "pip", "install", "-q", "--dry-run", "-I", "--report", "-"]
    # pip takes the newest release even if that has only source, so those releases are checked.
    ours, *chosen = json.loads(install(*pip, built.wheel))["install"]
    ours = [Requirement(line) for line in ours["metadata"]["requires_dist"]]
    compiled = {
        item["metadata"]["name"].lower(): item["metadata"]["version"]
        for item in chosen
        if not item["download_info"]["url"].endswith("-any.whl")
    }
    assert "cffi" in compiled
    for machine in ("x86_64", "aarch64"):
        # pip's --platform does not affect environment markers, so evaluate them here.
        there = {"platform_machine": machine, "python_version": version.rstrip("t"), "extra": ""}
        unwanted = {one.name for one in ours if one.marker and not one.marker.evaluate(there)}
        pins = [f"{name}=={release}" for name, release in compiled.items() if name not in unwanted]
        tags = [f"--platform={tag}_{machine}" for tag in ("manylinux2014", "manylinux_2_17")]
        options = ["--only-binary=:all:", "--no-deps", "--target", tmp_path, *tags]
        assert len(json.loads(install(*pip, *options, *pins))["install"]) == len(pins)
