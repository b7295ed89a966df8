"""The parcel for one worker: its Process, and the job's own modules as they are now.

It is a series of pickles with one memo, so an object that is both a global and an argument stays
one object. Big buffers lie in a file of their own, which the worker maps and does not read.
"""

from __future__ import annotations

import builtins
import contextlib
import mmap
import os
import pickle
import sys
import types
from importlib import import_module
from typing import IO, Any, Iterator, NamedTuple

from forkguard._job.workers import PACKAGES, definitions, library_state, ownership
from forkguard._job.workers.absent import Absent, explain
from forkguard._job.workers.pickler import Pickler
from forkguard.errors import NotCarriedError

_BIG_BUFFER = 1 << 16
_DATA_LOADER = "torch.utils.data._utils.worker"
_UNREACHED = (
    "no code that the worker was given names it",
    "Name it in the worker's function, or pass it as an argument",
)

_never_finalized: list[object] = []  # The rank owns the files and the like behind these.
_in_hand = "the worker's surroundings"


class Parcel(NamedTuple):
    label: dict[str, Any]
    packages: set[str]  # The libraries that unpacking it imports.


class _SameDescriptor(NamedTuple):
    number: int

    def detach(self) -> int:
        return self.number


class _Spawning:
    """multiprocessing lets its queues and keys be pickled only for a Popen such as this."""

    DupFd = _SameDescriptor

    def duplicate_for_child(self, descriptor: int) -> int:
        return descriptor


def _loaded(part: str) -> list[Any]:
    return [sys.modules[name] for package in PACKAGES if (name := package + part) in sys.modules]


def _memory_file() -> IO[bytes]:
    try:
        return open(os.memfd_create("forkguard-parcel"), "w+b")
    except (AttributeError, OSError):
        import tempfile

        return tempfile.TemporaryFile()


def _set_global(module: str, name: str, value: object) -> None:
    vars(sys.modules[module])[name] = value


def _take_in_hand(what: str) -> None:
    global _in_hand
    _in_hand = what


def in_hand() -> str:
    """Return what is being packed or unpacked, for an error to name."""
    return _in_hand


def _is_definition(value: object) -> bool:
    return issubclass(type(value), (type, types.FunctionType)) or (
        callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
    )


def is_data_loaders(process: object) -> bool:
    return getattr(getattr(process, "_target", None), "__module__", None) == _DATA_LOADER


def _write(pickler: Pickler, process: Any) -> None:
    reach = pickler.reach

    def write(what: str, call: tuple[object, object]) -> None:
        _take_in_hand(what)
        pickler.dump((_take_in_hand, (what,)))
        pickler.dump(call)

    def write_due_globals() -> None:
        while due := reach.take_due():
            for module, members in due.items():
                for name, value in members.items():
                    write(f"{module}.{name}", (_set_global, (module, name, value)))

    reach.want_cheap()
    write_due_globals()
    write(f"the function or the arguments of {process.name}", (None, process))
    write_due_globals()
    for call in library_state.capture():
        write("the settings of a library", call)
    write_due_globals()
    # What arrives later through a queue may name any function or class. A DataLoader's cannot.
    if pickler.has_connection and not is_data_loaders(process):
        reach.want_values(_is_definition)
        write_due_globals()
    # A result goes back under the name of its class.
    reach.want_values(lambda value: id(value) in pickler.copied)
    write_due_globals()
    pickler.dump(None)


@contextlib.contextmanager
def pack(process: Any) -> Iterator[Parcel]:
    with _memory_file() as stream, _memory_file() as buffers:
        spans = []

        def take_buffer(buffer: pickle.PickleBuffer) -> bool:
            with buffer.raw() as contents:
                if contents.nbytes < _BIG_BUFFER:
                    return True
                start = buffers.seek(-buffers.tell() % mmap.PAGESIZE, os.SEEK_CUR)
                spans.append((start, start + buffers.write(contents)))
            return False

        own = ownership.own_modules()
        pickler = Pickler(stream, own, take_buffer)
        names = {module: list(values) for module, values in pickler.reach.left.items()}
        contexts = _loaded(".context")
        for context in contexts:
            context.set_spawning_popen(_Spawning())
        try:
            _write(pickler, process)
        except (pickle.PicklingError, RecursionError) as error:
            remedy = "Create that object inside the worker"
            raise NotCarriedError(explain(in_hand(), str(error), remedy)) from error
        finally:
            for context in contexts:
                context.set_spawning_popen(None)
        stream.flush()
        buffers.flush()
        label = {
            "stream": stream.fileno(),
            "buffers": buffers.fileno(),
            "spans": spans,
            "globals": names,
        }
        packages = {module.partition(".")[0] for module in pickler.modules}
        yield Parcel(label, packages - {module.partition(".")[0] for module in own})


def _empty_own_modules(names: dict[str, list[str]]) -> None:
    """Leave no value from the time when the server started."""
    for name, members in names.items():
        namespace = vars(sys.modules.setdefault(name, types.ModuleType(name)))
        _never_finalized.append(dict(namespace))
        namespace.clear()
        for member in members:
            if not member.startswith("__"):
                namespace[member] = Absent(explain(f"{name}.{member}", *_UNREACHED))
        namespace.update(__name__=name, __builtins__=builtins, __spec__=None, __loader__=None)
    for name in names:
        parent, _, last = name.rpartition(".")
        if parent and parent not in names:
            with contextlib.suppress(ImportError):
                setattr(import_module(parent), last, sys.modules[name])


def unpack(label: dict[str, Any]) -> Any:
    """Return the Process."""
    _empty_own_modules(label["globals"])
    buffers = []
    if label["spans"]:
        memory = memoryview(mmap.mmap(label["buffers"], 0, access=mmap.ACCESS_COPY))
        buffers = [memory[start:end] for start, end in label["spans"]]
    os.close(label["buffers"])

    # A manager's proxy takes its reference as the process starts, and must not take two.
    inheritors = [module.current_process() for module in _loaded(".process")]
    for inheritor in inheritors:
        inheritor._inheriting = True
    with open(label["stream"], "rb") as stream:
        stream.seek(0)
        unpickler = pickle.Unpickler(stream, buffers=buffers)
        _never_finalized.append(unpickler)  # Its memo holds every copy.
        for function, arguments in iter(unpickler.load, None):
            if function:
                function(*arguments)
            else:
                process = arguments
    for inheritor in inheritors:
        del inheritor._inheriting
    definitions.finish_classes()
    return process
