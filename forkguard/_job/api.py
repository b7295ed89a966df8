"""The Python API."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, TypeVar, cast, overload

from forkguard import installation
from forkguard._util.text import printable
from forkguard.catalogue import Advice
from forkguard.config import hook, profiles, settings
from forkguard.errors import ForkguardError
from forkguard.records import runs
from forkguard.records.sites import Assessment, ForkEvent

if TYPE_CHECKING:
    from forkguard._job.shim import Shim, State

_Function = TypeVar("_Function", bound=Callable[..., Any])
_COROUTINE_FLAG, _GENERATOR_FLAG = 0x80, 0x20


@functools.lru_cache(maxsize=None)
def _warn_once(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # The job must go on even under -W error.
        print(message, file=sys.stderr)


def _load_shim() -> Shim | str:
    """Return the shim, or the reason why it is unavailable: empty under FORKGUARD_DISABLE."""
    if settings.is_disabled():
        return ""
    obstacle = installation.obstacle()
    if obstacle:
        return obstacle
    try:
        from forkguard._job import shim

        return shim.load()
    except (ForkguardError, ImportError) as error:
        return str(error)


def _loaded_shim() -> Shim | None:
    if installation.obstacle():
        return None
    try:
        from forkguard._job import shim

        return shim.loaded()
    except (ForkguardError, ImportError):
        return None


def _begin_run(run_id: str | None, chosen: settings.Settings) -> runs.Run:
    run, refusal = runs.place(run_id or runs.inherited_id(), chosen.out, chosen.out_pattern)
    if refusal:
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"forkguard: {printable(refusal)}\n"))
    runs.begin(run, chosen)  # If this fails, the shim's first message reports it.
    # A spawned worker runs the script's install() again, and belongs to the same run.
    os.environ["FORKGUARD_RUN"] = run.id
    return run


def _is_fork_server_enabled() -> bool:
    workers = sys.modules.get("forkguard._job.workers")
    return bool(workers and workers.is_enabled())


def _set_fork_server(is_wanted: bool) -> None:
    if is_wanted != _is_fork_server_enabled():
        from forkguard._job import workers

        (workers.enable if is_wanted else workers.disable)()


@functools.lru_cache(maxsize=None)
def _set_efa_fork_safe(shim: Shim) -> None:
    if not any(library["name"] == "libfabric" for library in shim.check().fabric["libraries"]):
        os.environ["FI_EFA_FORK_SAFE"] = "1"
        shim.note_efa_fork_safe()
        return
    from forkguard._job import late_install

    shim.say(
        "install() came too late to set FI_EFA_FORK_SAFE=1, which libfabric reads as it starts: "
        f"move it above {late_install.line_to_move_above()}"
    )


def _configure_watchdog(shim: Shim, changes: dict[str, Any]) -> None:
    before = shim.watching()
    wanted = before._replace(**changes)
    if wanted != before:
        shim.watch(wanted)
    if wanted.stall_after:
        import_module("forkguard._job.collectives").enable()


def _assume(shim: Shim, profile: profiles.Profile | None) -> None:
    assumed = profiles.for_the_shim(profile) if profile else ""
    shim.assume(assumed)
    if assumed:
        import_module("forkguard._job.assume").enable(assumed)


def install(
    mode: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: str | None = None,
    verbose: bool | None = None,
    stall_after: float | str | None = None,
    kill_on_stall: bool | None = None,
    watch: bool | None = None,
    assume: str | os.PathLike[str] | None = None,
    on_finding: str | None = None,
) -> None:
    """Guard this process and the children that it forks.

    Calling it again changes only the settings that are given. Where forkguard cannot work, it
    warns once and does nothing.
    """
    forking = {"mode": mode, "out": out, "workers": workers, "verbose": verbose, "assume": assume}
    watchdog = {"stall_after": stall_after, "kill_on_stall": kill_on_stall, "watch": watch}
    options = {**forking, **watchdog, "on_finding": on_finding}
    chosen = settings.resolve(options)
    shim = _load_shim()
    if isinstance(shim, str):
        if shim:
            _warn_once(f"forkguard is off: {shim}")
        return

    state = shim.state()
    # The first call sets every option, and a later one only those that it is given.
    changed = {name for name, value in options.items() if value is not None or not state.enabled}
    profile = profiles.load(chosen.assume) if "assume" in changed and chosen.assume else None
    if "out" in changed:
        run = _begin_run(state.run, chosen)
        state = state._replace(out=run.directory, run=run.id)
    if "on_finding" in changed and (chosen.on_finding or on_finding):
        os.environ[hook.VARIABLE] = chosen.on_finding.encoded() if chosen.on_finding else hook.OFF
    if "mode" in changed:
        state = state._replace(mode=chosen.mode)
    if "verbose" in changed:
        state = state._replace(verbose=chosen.verbose)

    if state.mode != "log":
        import_module("forkguard._job.hooks")  # At the fork, no descriptor may be free.
    if state.mode != "log" and not state.interposed:
        _warn_once("forkguard cannot patch libc here: forks are logged, but cannot be stopped")
    shim.configure(state._replace(enabled=True))
    if state.mode == "fix" and shim.needs_efa_fork_safe():
        _set_efa_fork_safe(shim)
    if "workers" in changed:
        _set_fork_server(chosen.workers == "server")
    if "assume" in changed:
        _assume(shim, profile)
    _configure_watchdog(shim, {name: getattr(chosen, name) for name in watchdog if name in changed})


def uninstall() -> None:
    """Stop guarding this process. Its records and events() stay."""
    shim = _loaded_shim()
    if shim:
        _set_fork_server(False)
        _configure_watchdog(shim, {"stall_after": 0.0, "kill_on_stall": False, "watch": False})
        shim.configure(shim.state()._replace(enabled=False))


class Scope:
    """A context manager that can be entered again, and that decorates functions."""

    def __init__(self, factory: Callable[[], ContextManager[None]]) -> None:
        self._factory = factory
        self._open: list[ContextManager[None]] = []

    def __enter__(self) -> None:
        block = self._factory()
        block.__enter__()
        self._open.append(block)

    def __exit__(self, *_exception: object) -> None:
        self._open.pop().__exit__(None, None, None)

    def __call__(self, function: _Function) -> _Function:
        def plain(*arguments: Any, **keywords: Any) -> Any:
            with self._factory():
                return function(*arguments, **keywords)

        async def coroutine(*arguments: Any, **keywords: Any) -> Any:
            with self._factory():
                return await function(*arguments, **keywords)

        def generator(*arguments: Any, **keywords: Any) -> Any:
            with self._factory():
                return (yield from function(*arguments, **keywords))

        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        wrappers = {_COROUTINE_FLAG: coroutine, _GENERATOR_FLAG: generator}
        wrapper = wrappers.get(flags & (_COROUTINE_FLAG | _GENERATOR_FLAG), plain)
        return cast(_Function, functools.wraps(function)(wrapper))


class _Guards:
    """The open guard() blocks. Threads and coroutines may close them in any order."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[object, dict[str, Any]] = {}
        self._base: State | None = None
        self._base_has_fork_server = False

    def reset_lock(self) -> None:
        self._lock = threading.RLock()

    def _close(self, key: object) -> None:
        del self._open[key]
        shim = _loaded_shim()
        if not shim:
            return
        base = self._base if self._base and self._base.enabled else None
        if not self._open and not base:
            uninstall()
            return
        # Go directly to the new settings, with no unguarded gap: other threads may be forking.
        outer = {
            **(base._asdict() if base else {}),
            "workers": "server" if self._base_has_fork_server else None,
        }
        defaults = settings.resolve({})
        merged = {name: getattr(defaults, name) for name in ("mode", "out", "workers", "verbose")}
        for options in (outer, *self._open.values()):
            merged.update({name: options[name] for name in merged if options.get(name) is not None})
        install(**merged)

    @contextlib.contextmanager
    def block(self, options: dict[str, Any]) -> Iterator[None]:
        key = object()
        with self._lock:
            if not self._open:
                shim = _loaded_shim()
                self._base = shim.state() if shim else None
                self._base_has_fork_server = _is_fork_server_enabled()
            install(**options)
            self._open[key] = options
        try:
            yield
        finally:
            with self._lock:
                self._close(key)


_guards = _Guards()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guards.reset_lock)


@overload
def guard(mode: _Function, /) -> _Function: ...
@overload
def guard(
    mode: str | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: str | None = None,
    verbose: bool | None = None,
) -> Scope: ...
def guard(
    mode: Any = None, out: Any = None, *, workers: str | None = None, verbose: bool | None = None
) -> Any:
    """install() for one block or function. It holds for all threads while it lasts."""
    if callable(mode):
        return guard()(mode)
    options = {"mode": mode, "out": out, "workers": workers, "verbose": verbose}
    return Scope(functools.partial(_guards.block, options))


@contextlib.contextmanager
def _allowing() -> Iterator[None]:
    shim = _load_shim()
    if isinstance(shim, str):
        yield
        return
    shim.allow(+1)
    try:
        yield
    finally:
        shim.allow(-1)


def allow() -> Scope:
    """Accept this thread's forks in one block or function: they are recorded, and go ahead."""
    return Scope(_allowing)


@contextlib.contextmanager
def _expecting_wait() -> Iterator[None]:
    shim = _loaded_shim()
    if not shim:
        yield
        return
    shim.expect_wait(+1)
    try:
        yield
    finally:
        shim.expect_wait(-1)


def expect_wait() -> Scope:
    """Lift --stall-after on every rank, for as long as any rank is in this block or function."""
    return Scope(_expecting_wait)


def mark_hazard() -> None:
    """Under --assume, apply the profile to this process's forks from here on. Else do nothing.

    Call it where the job would start its fabric on the cluster, if CI skips that line or if it
    does not use MPI, Horovod or torch.distributed.
    """
    shim = _loaded_shim()
    if shim:
        if _is_fork_server_enabled():  # On the cluster, importing the fabric starts the server.
            sys.modules["forkguard._job.workers"].start_server()
        shim.begin_hazard("mark_hazard()")


def check() -> Assessment:
    """Say what a fork would do now, without forking the job. It needs no install()."""
    shim = _load_shim()
    if not isinstance(shim, str):
        return shim.check()
    reason = f"forkguard is off: {shim or 'FORKGUARD_DISABLE is set'}"
    return Assessment("unknown", None, Advice("cannot tell", (reason,), (), (), ()), {}, (), {})


def events() -> list[ForkEvent]:
    """Return this process's forks so far: one event for each place and outcome, with a count."""
    shim = _loaded_shim()
    return shim.events() if shim else []
