"""Compiles the shim and the command. Neither needs a Python header, so both fit any Python."""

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

sys.path.insert(0, str(Path(__file__).resolve().parent))  # The build reads the catalogue.

COMMAND, START_SCRIPT = Path("csrc/command/main.c"), Path("csrc/command/forkguard-start.py")
SOURCES = sorted(str(path) for path in Path("csrc").rglob("*.c") if path != COMMAND)


# -Os: every process maps this code, and none of it runs for long.
COMPILE_FLAGS = ["-std=gnu11", "-Os", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-fPIC"]
COMPILE_FLAGS += ["-fvisibility=hidden", "-fasynchronous-unwind-tables"]

LINK_FLAGS = [
    "-shared",
    # Lazy binding would enter the loader, on whatever small stack the fork came with.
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
    # Not Python's own flags, which would tie the result to this Python's directories.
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
        catalogue_source = runpy.run_path("csrc/catalogue_to_c.py")["write"](generated)
        includes = ["-iquotecsrc", f"-iquote{generated}"]
        compile_c(target, *includes, *SOURCES, str(catalogue_source), *LINK_FLAGS)


class InstallCommand(install_scripts):
    def run(self) -> None:
        super().run()
        script = Path(str(self.install_dir), START_SCRIPT.name)
        command = script.with_name("forkguard")
        if is_supported:
            compile_c(command, str(COMMAND))
            script.chmod(0o644)  # It is no command of its own.
        else:  # There it guards no job, and only reads records and logs.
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
