import functools
import signal
import subprocess
import sysconfig

import pybind11
import pytest
from hypothesis import settings
from support import DATA, Sandbox, efa_stack
from support.stress import Rig

pytest_plugins = ["support.selection"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores it, and every job that we start would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def sandbox(tmp_path):
    box = Sandbox(tmp_path)
    yield box
    box.close()


@pytest.fixture
def rig(sandbox, build, fake_libfabric):
    return Rig(sandbox, build, fake_libfabric)


@pytest.fixture
def efa():
    """Put before a command, this runs it on the real libfabric 1.11.0 and Open MPI 4.1.0."""
    return efa_stack()


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def compile_native(source, name, *flags, compiler=None):
        target = tmp_path_factory.mktemp("native") / name
        compiler = compiler or ("c++" if source.endswith(".cpp") else "cc")
        command = [compiler, "-Wall", "-Wextra", "-Werror", DATA / "native" / source, *flags]
        subprocess.run([*command, "-o", target], check=True)
        return target

    return compile_native


@pytest.fixture
def forker(build):
    return build("forker.c", "libforker.so", "-shared", "-fPIC", "-pthread", "-Wl,-z,now")


@pytest.fixture
def thread_forker(build):
    includes = [f"-isystem{pybind11.get_include()}", f"-isystem{sysconfig.get_path('include')}"]
    return build("thread_forker.cpp", "thread_forker.so", "-shared", "-fPIC", *includes)


@pytest.fixture
def fake_libfabric(build):
    def of_release(release, *flags):
        major, minor, patch = map(int, release.split("."))
        name = f"libfabric.so.1.{minor + (3 if major == 1 else 26)}.{patch}"
        version = f"-DMAJOR={major}", f"-DMINOR={minor}"
        return build("fake_libfabric.c", name, "-shared", "-fPIC", "-pthread", *version, *flags)

    return of_release
