"""The parcel for one worker: its Process, and the job's own modules, and its changes to libraries.

It is a series of pickles with one memo, so an object that is both a global and an argument stays
one object. Arrays lie in a file of their own, which the worker maps and does not read.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import contextlib
import ctypes
import pickle
import sys
import types
from importlib import import_module
from typing import IO, Any, Callable, Iterable, Iterator, NamedTuple

from forkguard._job.workers import (
    PACKAGES,
    caches,
    definitions,
    fork_hooks,
    identities,
    memory,
    stand_ins,
    swallowing,
)
from forkguard._job.workers.absent import Absent, explain
from forkguard._job.workers.libraries import changes, native_settings
from forkguard._job.workers.libraries.snapshot import Snapshot
from forkguard._job.workers.pickler import Pickler, Unpickler
from forkguard.errors import NotCarriedError

_MFD_CLOEXEC = 1
_DATA_LOADER = "torch.utils.data._utils.worker"
_UNREACHED = (
    "no code that the worker was given names it",
    "Name it in the worker's function, or pass it as an argument",
)

_never_finalized: list[object] = []  # The rank owns the files and the like behind these.
_last_steps: list[tuple[str, Callable[..., object], tuple[Any, ...]]] = []
_in_hand = "the worker's surroundings"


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
    # Pythons that were built on an old glibc, as conda's are, lack os.memfd_create().
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = create(b"forkguard-parcel", _MFD_CLOEXEC) if create else -1
    if descriptor >= 0:
        return open(descriptor, "w+b")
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


def _set_signal_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        if type(handler) is not Absent and _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


def _set_modules(modules: dict[str, Any]) -> None:
    sys.modules.update(modules)


def _do_last(function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    """Until all is unpacked, a name in a library must give what it gives in the server."""
    _last_steps.append((_in_hand, function, arguments))


class _Writer:
    def __init__(self, pickler: Pickler) -> None:
        self._pickler = pickler

    def call(self, what: str, function: object, *arguments: object) -> None:
        _take_in_hand(what)
        self._pickler.dump(what)
        self._pickler.dump((function, arguments))

    def last_call(self, what: str, function: object, *arguments: object) -> None:
        self.call(what, _do_last, function, arguments)

    def edits(self, edits: Iterable[changes.Edit]) -> None:
        self._pickler.is_lenient = True  # The job cannot mend a library, and may never use this.
        for edit in edits:
            self.last_call(edit.describe(), changes.apply, *edit)
        self._pickler.is_lenient = False

    def due_globals(self) -> None:
        while due := self._pickler.reach.take_due():
            for module, members in due.items():
                for name, value in members.items():
                    self.call(f"{module}.{name}", _set_global, module, name, value)


def _write(pickler: Pickler, snapshot: Snapshot, process: Any) -> None:
    reach, writer = pickler.reach, _Writer(pickler)
    edits = list(changes.find(snapshot))  # Before pickling fills any library's caches.
    writer.call("MPI's rank and size", stand_ins.restore, stand_ins.capture())
    reach.want_cheap()
    writer.due_globals()
    writer.call(f"the function or the arguments of {process.name}", None, process)
    writer.due_globals()
    hooks = fork_hooks.capture()
    handlers = {number: _signal.getsignal(number) for number in _signal.valid_signals()}
    handlers = {number: it for number, it in handlers.items() if it is not None}
    writer.edits(edit for edit in edits if not edit.has_weak_items())
    entries = {name: sys.modules[name] for name in snapshot.unimported if name in sys.modules}
    writer.last_call("sys.modules", _set_modules, entries)
    writer.last_call("a signal handler", _set_signal_handlers, handlers)
    writer.last_call(
        "a native setting", native_settings.restore, *native_settings.capture(snapshot.own)
    )
    writer.call("a fork hook", fork_hooks.receive, *hooks)
    writer.due_globals()
    # What arrives later through a queue may name any function or class. A DataLoader's cannot.
    if pickler.has_connection and not is_data_loaders(process):
        reach.want_values(_is_definition)
        if "dill" in sys.modules:
            reach.note_functions_sent_later()
        writer.due_globals()
    weak = filter(changes.Edit.has_weak_items, edits)
    writer.edits(changes.without_lost_weak_items(edit, pickler.is_in_worker) for edit in weak)
    keyed = [*pickler.keyed_by_id.values(), *changes.keyed_by_id(edits)]
    for container, moved in identities.entries_to_move(keyed, pickler.memo.copy):
        writer.last_call("a table of ids", identities.move, container, moved)
    # A result goes back under the name of its class.
    reach.want_values(lambda value: id(value) in pickler.copied)
    writer.due_globals()
    pickler.dump(None)


@contextlib.contextmanager
def pack(process: Any, snapshot: Snapshot, *, is_hash_shared: bool) -> Iterator[dict[str, Any]]:
    """Yield the parcel's label. Its files stay open meanwhile."""
    with _memory_file() as stream, _memory_file() as buffers:
        with fork_hooks.in_the_rank():
            pickler = Pickler(stream, snapshot, is_hash_shared=is_hash_shared)
            names = {module: list(values) for module, values in pickler.reach.left.items()}
            contexts = _loaded(".context")
            for context in contexts:
                context.set_spawning_popen(_Spawning())
            try:
                _write(pickler, snapshot, process)
            except (pickle.PicklingError, RecursionError) as error:
                remedy = "Create that object inside the worker"
                raise NotCarriedError(explain(in_hand(), str(error), remedy)) from error
            finally:
                for context in contexts:
                    context.set_spawning_popen(None)
            stream.flush()
            extents = pickler.memory.write(buffers)
        yield {
            "stream": stream.fileno(),
            "memory": (buffers.fileno(), extents),
            "globals": names,
            "is_hash_shared": is_hash_shared,
        }


def _holds_text(value: object) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return any(map(_holds_text, value))
    return isinstance(value, (str, bytes))


def _hash_unless_of_text(value: object) -> int:
    """Stands in for hash() where the rank would get another number. A __hash__ may use any."""
    if _holds_text(value) and sys._getframe(1).f_code.co_name != "__hash__":
        remedy = 'Set PYTHONHASHSEED, or call forkguard.install(workers="server") earlier'
        raise swallowing.refusal(
            explain("hash() of a string", "the server is a new Python", remedy)
        )
    return hash(value)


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


def unpack(label: dict[str, Any], snapshot: Snapshot) -> Any:
    """Return the Process."""
    _empty_own_modules(label["globals"])
    swallowing.own_modules.update(label["globals"])
    if not label["is_hash_shared"]:
        for name in label["globals"]:
            vars(sys.modules[name]).setdefault("hash", _hash_unless_of_text)
    memory.receive(*label["memory"])

    # A manager's proxy takes its reference as the process starts, and must not take two.
    inheritors = [module.current_process() for module in _loaded(".process")]
    for inheritor in inheritors:
        inheritor._inheriting = True
    with open(label["stream"], "rb") as stream:
        stream.seek(0)
        unpickler = Unpickler(stream, snapshot)
        _never_finalized.append(unpickler)  # Its memo holds every copy.
        while what := unpickler.load():
            _take_in_hand(what)
            function, arguments = unpickler.load()
            if function:
                function(*arguments)
            else:
                (process,) = arguments
    for inheritor in inheritors:
        del inheritor._inheriting
    definitions.finish_classes()
    fork_hooks.prepare_worker()
    for what, function, arguments in _last_steps:
        _take_in_hand(what)
        function(*arguments)
    changes.finish()
    caches.finish()
    _take_in_hand("a fork hook")
    fork_hooks.run_in_worker()
    return process
