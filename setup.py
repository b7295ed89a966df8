"""Compiles the shim: a plain shared library, which needs no Python header and fits any Python."""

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
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent))  # The build reads the catalogue.

SOURCES = sorted(str(path) for path in Path("csrc").rglob("*.c"))
INCLUDES = sorted({f"-iquote{path.parent}" for path in Path("csrc").rglob("*.h")})

COMPILE_FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-fPIC"]
COMPILE_FLAGS += ["-fvisibility=hidden", "-fasynchronous-unwind-tables"]

LINK_FLAGS = [
    "-shared",
    # Lazy binding would enter the loader, on whatever small stack the fork came with.
    "-Wl,-z,now,-z,relro,-z,nodelete,-z,noseparate-code,-Bsymbolic-functions",
    "-Wl,--sort-section=name",  # for FG_WRITTEN_AT_FORK
    "-Wl,--version-script=csrc/hooks/versions.map",
    # Our own copy of the unwinder: see csrc/stacks/native_stack.c.
    "-static-libgcc",
    "-Wl,--exclude-libs,ALL",
    "-Wl,--wrap=_Unwind_Find_FDE,--wrap=pthread_once,--wrap=__pthread_key_create",
]


class BuildShim(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        generated = Path(self.build_temp)
        target = Path(self.get_ext_fullpath(ext.name))
        for directory in (generated, target.parent):
            directory.mkdir(parents=True, exist_ok=True)
        catalogue_source = runpy.run_path("csrc/catalogue_to_c.py")["write"](generated)

        # Not Python's own flags, which would tie the shim to this Python's directories.
        compiler = shlex.split(os.environ.get("CC", "cc"))
        extra = shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
        command = [
            *compiler,
            *COMPILE_FLAGS,
            *INCLUDES,
            f"-I{generated}",
            *SOURCES,
            str(catalogue_source),
        ]
        try:
            subprocess.run([*command, *LINK_FLAGS, *extra, "-o", str(target)], check=True)
        except FileNotFoundError:
            message = f"forkguard needs a C compiler, and {compiler[0]} is not on PATH"
            raise CompileError(message) from None
        except subprocess.CalledProcessError:
            raise CompileError("forkguard's shim did not compile") from None


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


is_supported = runpy.run_path("forkguard/installation.py")["unsupported_system"]() is None

setup(
    ext_modules=[Extension("forkguard.libforkguard", SOURCES)] if is_supported else [],
    cmdclass={"build_ext": BuildShim, "bdist_wheel": WheelForAnyPython},
)
