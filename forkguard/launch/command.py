"""Finds the user's command, checks whether the shim can be loaded into it, and execs it."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import stat
import struct
import sys
from typing import Mapping, NamedTuple, NoReturn

from forkguard._util import files
from forkguard.errors import CommandError

CANNOT_EXECUTE, NOT_FOUND = 126, 127

_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_PT_INTERP = 3
_MAX_INTERPRETER_DEPTH = 4  # as in the kernel


class Command(NamedTuple):
    path: str
    words: list[str]


def read_head(path: str) -> bytes:
    return files.read(path, 1 << 14)  # A program may be executable and yet unreadable.


def _interpreter(head: bytes) -> str | None:
    # The kernel treats a carriage return as part of the name, so do not strip it.
    words = head[2:].partition(b"\n")[0].replace(b"\t", b" ").strip(b" ").split(b" ")
    return os.fsdecode(words[0]) if head.startswith(b"#!") else None


def _candidates(name: str) -> list[str]:
    directories = [""] if "/" in name else os.get_exec_path() if name else []
    return [os.path.join(directory, name) for directory in directories]


def which(name: str) -> str | None:
    """As shutil.which, which is too slow to import in every rank."""
    return next((p for p in _candidates(name) if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def find(words: list[str]) -> Command:
    """Raises CommandError if the command cannot be started."""
    name, path = words[0], which(words[0])
    if path:
        interpreter = _interpreter(read_head(path))
        if interpreter and not os.path.exists(interpreter):
            raise CommandError(f"{name!r}: its interpreter {interpreter!r} is missing", NOT_FOUND)
        return Command(path, words)
    existing = list(filter(os.path.exists, _candidates(name)))
    if not existing:
        raise CommandError(f"{name!r}: command not found", NOT_FOUND)
    cause = "is a directory" if os.path.isdir(existing[0]) else "is not executable"
    hint = "; put python before it" if name.endswith(".py") else ""
    raise CommandError(f"{name!r} {cause}{hint}", CANNOT_EXECUTE)


def _privilege_reason(path: str) -> str | None:
    """The loader ignores LD_PRELOAD when a program gains a privilege."""
    status = os.stat(path)
    if status.st_mode & stat.S_ISUID and status.st_uid != os.getuid():
        return "is setuid"
    if status.st_mode & stat.S_ISGID and status.st_gid != os.getgid():
        return "is setgid"
    with contextlib.suppress(OSError):
        if os.getuid() != 0 and os.getxattr(path, "security.capability"):
            return "has file capabilities"
    return None


def _linking_reason(path: str, head: bytes) -> str | None:
    (machine,) = struct.unpack_from("<H", head, 18)
    if head[4] != 2 or machine != _ELF_MACHINES.get(os.uname().machine):
        return "is built for another architecture"
    table, entry_size, count = struct.unpack_from("<Q14xHH", head, 32)
    for index in range(count):
        kind, start, size = struct.unpack_from("<I4xQ16xQ", head, table + index * entry_size)
        if kind == _PT_INTERP:
            return "is linked to musl" if b"ld-musl" in head[start : start + size] else None
    is_loader = os.path.basename(os.path.realpath(path)).startswith("ld-")
    return None if is_loader else "is statically linked"  # A value of record format 1.


def unguardable_reason(path: str, depth: int = 0) -> str | None:
    """Return why the shim cannot be loaded into this program, if its file shows a reason."""
    try:
        head = read_head(path)
        interpreter = _interpreter(head)
        if interpreter:
            is_followed = depth < _MAX_INTERPRETER_DEPTH and os.path.isfile(interpreter)
            reason = unguardable_reason(interpreter, depth + 1) if is_followed else None
            return reason and f"is run by {interpreter}, which {reason}"
        is_elf = head.startswith(b"\x7fELF")
        return _privilege_reason(path) or (_linking_reason(path, head) if is_elf else None)
    except (OSError, OverflowError, struct.error):
        return None  # exec will say what is wrong with it.


def _inherited_signals(kind: str) -> set[int]:
    """Read a signal mask that the `forkguard` executable or a bundle's wrapper passed by -X."""
    mask = int(sys._xoptions.get(f"{kind}_signals") or "0", 16)
    return {number for number in range(1, signal.NSIG) if mask >> (number - 1) & 1}


def _restore_signals() -> None:
    ignored = _inherited_signals("ignored")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these as it starts.
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _inherited_signals("blocked"))


def execute(command: Command, environment: Mapping[str, str]) -> NoReturn:
    """Replace this process. Raises CommandError if that fails."""
    _restore_signals()
    try:
        try:
            os.execve(command.path, command.words, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # A script without "#!" goes to the shell, as with execvp.
        os.execve("/bin/sh", ["/bin/sh", command.path, *command.words[1:]], environment)
    except FileNotFoundError:
        raise CommandError(
            f"{command.words[0]!r}: its dynamic loader is missing", NOT_FOUND
        ) from None
    except OSError as error:
        raise CommandError(f"{command.words[0]!r}: {error.strerror}", CANNOT_EXECUTE) from None
