"""What one worker is sent: its Process, the user modules, and the rank's changes to libraries.

The payload is a series of pickled calls with one memo, so an object that is both a global and an
argument stays one object. Arrays go in a second file, which the worker maps and does not read.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import contextlib
import sys
import types
from importlib import import_module
from typing import IO, Any, Iterable, Iterator

from forkguard._job.workers.base import c_api, placeholder
from forkguard._job.workers.base.packages import multiprocessing_modules
from forkguard._job.workers.base.placeholder import Placeholder, explain
from forkguard._job.workers.libraries import changes, native_settings
from forkguard._job.workers.libraries.snapshot import Snapshot, gc_paused
from forkguard._job.workers.pickling import id_keys, memory, reduction
from forkguard._job.workers.pickling.pickler import Pickler, Unpickler
from forkguard._job.workers.process import attributes, cuda_tensors, fabric_stubs, fork_hooks
from forkguard.errors import NotCarriedError

_MFD_CLOEXEC = 1
_UNREACHED = (
    "it was not copied, because none of the worker's code names it",
    "Name it in the worker's function, or pass it as an argument",
)


class _SpawningPopen:
    """A stand-in Popen: multiprocessing pickles queues and keys only while one is set."""

    def duplicate_for_child(self, descriptor: int) -> int:
        return descriptor  # The worker has it under the same number.

    def DupFd(self, descriptor: int) -> object:
        return types.SimpleNamespace(detach=placeholder.Constant(descriptor))


def _open_memory_file() -> IO[bytes]:
    # Pythons that were built on an old glibc, as conda's are, lack os.memfd_create().
    create = getattr(c_api.libc, "memfd_create", None)
    descriptor = create(b"forkguard-payload", _MFD_CLOEXEC) if create else -1
    if descriptor >= 0:
        return open(descriptor, "w+b")
    import tempfile

    return tempfile.TemporaryFile()


def is_data_loader_worker(process: object) -> bool:
    target = getattr(process, "_target", None)
    return getattr(target, "__module__", None) == "torch.utils.data._utils.worker"


def _is_function_or_class(value: object) -> bool:
    return issubclass(type(value), (type, types.FunctionType)) or (
        callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
    )


def _set_global(module: str, name: str, value: object) -> None:
    vars(sys.modules[module])[name] = value


def _update_modules(entries: dict[str, Any], removed: list[str]) -> None:
    sys.modules.update(entries)
    for name in removed:
        sys.modules.pop(name, None)


def _set_signal_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        # None is a handler that native code has installed.
        if type(handler) not in (Placeholder, type(None)) and _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


class _Writer:
    def __init__(self, file: IO[bytes], snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._settings = native_settings.capture(snapshot.modules.user)  # Before gc is paused.
        self.pickler = Pickler(file, snapshot.modules, snapshot.numbers)

    def _call(self, what: str, function: object, *arguments: object) -> None:
        """`what` goes first, so that the worker can name what it fails to unpickle."""
        try:
            self.pickler.dump(what)
            self.pickler.dump((function, arguments))
        except Exception as error:  # Such as a RecursionError, which no placeholder can replace.
            raise NotCarriedError(explain(what, str(error))) from error

    def _deferred_call(self, what: str, function: object, *arguments: object) -> None:
        """Until everything is unpickled, a name in a library must have the server's value."""
        self._call(what, reduction.defer, what, function, *arguments)

    def _write_edits(self, edits: Iterable[changes.Edit]) -> None:
        # The job cannot repair a library's object, and the worker may never use it.
        self.pickler.tolerates_rebuild_errors = True
        for edit in edits:
            self._deferred_call(edit.describe(), changes.apply, *edit)
        self.pickler.tolerates_rebuild_errors = False

    def _write_reached_globals(self) -> None:
        while reached := self.pickler.globals.take():
            for module, members in reached.items():
                for name, value in members.items():
                    self._call(f"{module}.{name}", _set_global, module, name, value)

    def _write_process_state(self) -> None:
        entries = {it: sys.modules[it] for it in self._snapshot.unimportable if it in sys.modules}
        removed = self._snapshot.removed_modules()
        self._deferred_call("sys.modules", _update_modules, entries, removed)
        handlers = {number: _signal.getsignal(number) for number in _signal.valid_signals()}
        self._deferred_call("a signal handler", _set_signal_handlers, handlers)
        self._deferred_call("a native setting", native_settings.restore, *self._settings)
        if cuda_tensors.has_rank_started_cuda():
            self._deferred_call("the sending of GPU tensors", cuda_tensors.send_by_value)
        self._call("a fork hook", fork_hooks.restore, *fork_hooks.capture())

    def write(self, process: Any) -> None:
        pickler, reachable = self.pickler, self.pickler.globals
        edits = list(changes.find(self._snapshot))  # Before pickling fills any library's caches.
        self._call("MPI's rank and size", fabric_stubs.restore, fabric_stubs.capture())
        reachable.add_cheap_values()
        self._write_reached_globals()
        self._call(f"the function or the arguments of {process.name}", None, process)
        self._write_reached_globals()
        self._write_edits(edit for edit in edits if not edit.has_weak_items())
        self._write_process_state()
        self._write_reached_globals()
        # Later messages can name any function or class, so send all. A DataLoader's do not.
        if pickler.has_connection and not is_data_loader_worker(process):
            reachable.add_values(_is_function_or_class)
            if "dill" in sys.modules:
                reachable.add_all_functions()
            self._write_reached_globals()
        weak = filter(changes.Edit.has_weak_items, edits)
        self._write_edits(edit.without_weak_items_outside(pickler.is_in_worker) for edit in weak)
        keyed = [*pickler.keyed_by_id.values(), *(it.target for it in edits if it.has_id_keys())]
        memo = pickler.memo.copy() if keyed else {}
        for container in keyed:
            if entries := id_keys.find_entries(container, memo):
                self._deferred_call("a table of id()s", id_keys.rekey, container, entries)
        # The worker pickles a result by the name of its class, so that name must be set.
        reachable.add_values(lambda value: id(value) in pickler.copied)
        self._write_reached_globals()
        pickler.dump(None)


@contextlib.contextmanager
def pack(process: Any, snapshot: Snapshot, is_server_forked: bool) -> Iterator[dict[str, Any]]:
    """Yield the argument for unpack(). The files that it names stay open meanwhile."""
    with _open_memory_file() as pickles, _open_memory_file() as arrays:
        with fork_hooks.run_in_rank(), contextlib.ExitStack() as stack:
            writer = _Writer(pickles, snapshot)
            writer.pickler.has_same_hash_seed = is_server_forked
            names = {module: list(it) for module, it in writer.pickler.globals.unreached.items()}
            for context in multiprocessing_modules("context"):
                context.set_spawning_popen(_SpawningPopen())
                stack.callback(context.set_spawning_popen, None)
            with gc_paused():
                writer.write(process)
            pickles.flush()
            extents = writer.pickler.memory.write(arrays)
        yield {
            "pickles": pickles.fileno(),
            "memory": (arrays.fileno(), extents),
            "globals": names,
            "string hash": hash("forkguard"),
            "attributes": attributes.capture(),
            "blocked signals": _signal.pthread_sigmask(_signal.SIG_BLOCK, []),
        }


def _holds_text(value: object) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return any(map(_holds_text, value))
    return isinstance(value, (str, bytes))


def _hash_refusing_text(value: object) -> int:
    """Replaces hash() if the worker's hash seed is not the rank's. A __hash__ may still call it."""
    if _holds_text(value) and sys._getframe(1).f_code.co_name != "__hash__":
        remedy = 'Set PYTHONHASHSEED, or call forkguard.install(workers="server") earlier'
        why = "the server is a new Python, with another hash seed"
        raise placeholder.StickyError(explain("hash() of a string", why, remedy))
    return hash(value)


def _reset_user_modules(payload: dict[str, Any], snapshot: Snapshot) -> None:
    """Replace the values from the time when the server started with placeholders."""
    names = payload["globals"]
    placeholder.user_modules.update(names)
    for name, members in names.items():
        if id(sys.modules.get(name)) in snapshot.numbers:  # The rank has imported it again since.
            del sys.modules[name]
        namespace = vars(sys.modules.setdefault(name, types.ModuleType(name)))
        c_api.keep_alive(dict(namespace))  # The rank owns the files and the like behind these.
        namespace.clear()
        if payload["string hash"] != hash("forkguard"):
            namespace["hash"] = _hash_refusing_text
        for member in members:
            if not member.startswith("__"):
                namespace[member] = Placeholder(explain(f"{name}.{member}", *_UNREACHED))
        namespace.update(__name__=name, __builtins__=builtins, __spec__=None, __loader__=None)
    for name in names:
        parent, _, last = name.rpartition(".")
        if parent and parent not in names:
            with contextlib.suppress(ImportError):
                setattr(import_module(parent), last, sys.modules[name])


def unpack(payload: dict[str, Any], snapshot: Snapshot) -> Any:
    """In the worker: take on the rank's state, and return the Process."""
    what = "the rank's directory, environment or user"
    try:
        attributes.restore(payload["attributes"])
        _reset_user_modules(payload, snapshot)
        memory.receive(*payload["memory"])
        with open(payload["pickles"], "rb") as file, gc_paused(), contextlib.ExitStack() as stack:
            # A manager's proxy takes its reference as the process starts, and must not take two.
            for module in multiprocessing_modules("process"):
                module.current_process()._inheriting = True
                stack.callback(delattr, module.current_process(), "_inheriting")
            file.seek(0)
            unpickler = Unpickler(file, snapshot.objects)
            c_api.keep_alive(unpickler)  # Its memo holds every copy, so none is finalized.
            while name := unpickler.load():
                what = name
                function, arguments = unpickler.load()
                if function:
                    function(*arguments)
                else:
                    (process,) = arguments
        fork_hooks.run_before_hooks_in_worker()
        for what, function, arguments in reduction.deferred:  # noqa: B007
            function(*arguments)
        changes.finish()
        what = "a fork hook"
        fork_hooks.run_child_hooks_in_worker()
    except BaseException as error:
        raise NotCarriedError(
            f"{what} could not be rebuilt in the worker ({error!r}). Create it inside the worker, "
            "or give its class a working __reduce__."
        ) from error
    _signal.pthread_sigmask(_signal.SIG_SETMASK, payload["blocked signals"])
    return process
