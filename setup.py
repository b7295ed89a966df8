"""Compiles the shim and the command. They use no Python header, so any Python will do."""

from __future__ import annotations

import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.install_scripts import install_scripts
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent))  # csrc/*_to_c.py import the package.

COMMAND, START_SCRIPT = Path("csrc/command/main.c"), Path("csrc/command/forkguard-start.py")
SOURCES = sorted(str(path) for path in Path("csrc").rglob("*.c") if path != COMMAND)


# -Os: every process maps this code, and none of it runs for long.
COMPILE_FLAGS = ["-std=gnu11", "-Os", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-fPIC"]
COMPILE_FLAGS += ["-fvisibility=hidden", "-fasynchronous-unwind-tables"]
# These run at every call of MPI's, and -Os copies their structs with slow string instructions.
HOT_SOURCES = [name for name in SOURCES if "/calls/" in name or name.endswith("mpi/tracking.c")]

LINK_FLAGS = [
    "-shared",
    # -z now: lazy binding would run the loader on the forking thread's stack, which may be small.
    "-Wl,-z,now,-z,relro,-z,nodelete,-z,noseparate-code,-Bsymbolic-functions",
    "-Wl,--sort-section=name",  # for FG_WRITTEN_AT_FORK
    "-Wl,--version-script=csrc/hooks/versions.map",
    # Our own copy of the unwinder: see csrc/stacks/native/stack.c.
    "-static-libgcc",
    "-Wl,--exclude-libs,ALL",
    "-Wl,--wrap=_Unwind_Find_FDE,--wrap=pthread_once,--wrap=__pthread_key_create",
]


is_supported = runpy.run_path("forkguard/installation.py")["unsupported_system"]() is None


def compile_c(target: Path, *words: str) -> None:
    # Python's own compiler flags are left out: they would tie the result to its directories.
    compiler = shlex.split(os.environ.get("CC", "cc"))
    extra = shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    try:
        subprocess.run([*compiler, *COMPILE_FLAGS, *words, *extra, "-o", str(target)], check=True)
    except FileNotFoundError:
        message = f"forkguard needs a C compiler, and {compiler[0]} is not on PATH"
        raise CompileError(message) from None
    except subprocess.CalledProcessError:
        raise CompileError(f"{target.name} did not compile") from None


class BuildShim(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        generated = Path(self.build_temp)
        target = Path(self.get_ext_fullpath(ext.name))
        for directory in (generated, target.parent):
            directory.mkdir(parents=True, exist_ok=True)
        for generator in Path("csrc").glob("*_to_c.py"):
            runpy.run_path(str(generator))["write"](generated)
        includes = ["-iquotecsrc", f"-iquote{generated}"]
        hot, rest = generated / "hot.o", [name for name in SOURCES if name not in HOT_SOURCES]
        compile_c(hot, *includes, *HOT_SOURCES, "-O2", "-r", "-nostdlib")
        compile_c(target, *includes, *rest, str(hot), str(generated / "catalogue.c"), *LINK_FLAGS)


class InstallCommand(install_scripts):
    def run(self) -> None:
        super().run()
        script = Path(str(self.install_dir), START_SCRIPT.name)
        command = script.with_name("forkguard")
        if is_supported:
            compile_c(command, str(COMMAND))
            script.chmod(0o644)  # Only the compiled command runs it.
        else:  # On other systems forkguard cannot guard jobs; it only reads records and logs.
            script.rename(command)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("forkguard.libforkguard", SOURCES)] if is_supported else [],
    scripts=[START_SCRIPT.as_posix()],
    cmdclass={
        "build_ext": BuildShim,
        "install_scripts": InstallCommand,
        "bdist_wheel": WheelForAnyPython,
    },
)
