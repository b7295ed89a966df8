"""The settings of well-known libraries that a script changes at run time, and workers rely on."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import sys
import warnings
from importlib import import_module
from typing import Any, Callable, Iterator

from forkguard._job.workers import PACKAGES, stand_ins
from forkguard._job.workers.absent import Absent

_SETTABLE = {
    "tempfile": ("tempdir",),
    "PIL.Image": ("MAX_IMAGE_PIXELS",),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES",),
}

# This module is imported late, so the job may have added its own names already.
_STOCK_BUILTINS = {
    name
    for name, member in vars(builtins).items()
    if name.startswith("_")
    or name in ("True", "False", "None", "Ellipsis", "NotImplemented", "open")
    or getattr(member, "__module__", None) in ("builtins", "_sitebuiltins")
}


def _set_attributes(module: str, values: dict[str, object]) -> None:
    vars(import_module(module)).update(values)


def _set_streams(streams: dict[str, Any]) -> None:
    for name, stream in streams.items():
        setattr(sys, name, getattr(sys, f"__{name}__") if isinstance(stream, Absent) else stream)


def _set_signal_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        if not isinstance(handler, Absent) and _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


def _set_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(entry for entry in filters if isinstance(entry[2], type))  # type: ignore[attr-defined]


def _set_loggers(disabled_up_to: int, loggers: dict[str, dict[str, Any]]) -> None:
    import logging

    for name, settings in loggers.items():
        vars(logging.getLogger(name)).update(settings)
    logging.disable(disabled_up_to)


def _logger_settings(logging: Any) -> dict[str, dict[str, Any]]:
    names = ("level", "handlers", "filters", "propagate", "disabled")
    return {
        name: {setting: getattr(logger, setting) for setting in names}
        for name, logger in {**logging.root.manager.loggerDict, "": logging.root}.items()
        if isinstance(logger, logging.Logger) and (not name or _is_configured(logger))
    }


def _is_configured(logger: Any) -> bool:
    return bool(logger.level or logger.handlers or logger.disabled or not logger.propagate)


def _set_numpy(state: object, errors: dict[str, str]) -> None:
    numpy = import_module("numpy")
    numpy.seterr(**errors)
    if state:
        import_module("numpy.random").set_state(state)


def _set_torch(state: bytes, dtype: object, threads: int, has_grad: bool, sharing: str) -> None:
    torch = import_module("torch")
    torch.set_rng_state(torch.ByteTensor(list(state)))
    torch.set_default_dtype(dtype)
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    torch.set_grad_enabled(has_grad)
    torch.multiprocessing.set_sharing_strategy(sharing)


def _set_resource_tracker(package: str, descriptor: int | None) -> None:
    import_module(f"{package}.resource_tracker")._resource_tracker._fd = descriptor


def _set_authentication(package: str, key: bytes) -> None:
    import_module(package).current_process().authkey = key


def capture() -> Iterator[tuple[Callable[..., None], tuple[Any, ...]]]:
    """Yield calls to make in the worker."""
    loaded: dict[str, Any] = sys.modules
    yield stand_ins.restore, (stand_ins.capture(),)
    yield _set_streams, ({"stdout": sys.stdout, "stderr": sys.stderr},)
    handlers = {number: _signal.getsignal(number) for number in _signal.valid_signals()}
    yield _set_signal_handlers, ({n: h for n, h in handlers.items() if h is not None},)
    yield _set_warning_filters, (list(warnings.filters),)
    if logging := loaded.get("logging"):
        yield _set_loggers, (logging.root.manager.disable, _logger_settings(logging))
    for module, names in _SETTABLE.items():
        if module in loaded:
            members = vars(loaded[module])
            yield (
                _set_attributes,
                (module, {name: members[name] for name in names if name in members}),
            )
    added = {name: it for name, it in vars(builtins).items() if name not in _STOCK_BUILTINS}
    yield _set_attributes, ("builtins", added)
    if csv := loaded.get("_csv"):
        yield csv.field_size_limit, (csv.field_size_limit(),)
    if decimal := loaded.get("decimal"):
        yield decimal.setcontext, (decimal.getcontext(),)
    if hasattr(numpy := loaded.get("numpy"), "geterr") and numpy:
        state = "numpy.random" in loaded and numpy.random.get_state()
        yield _set_numpy, (state, numpy.geterr())
    if hasattr(torch := loaded.get("torch"), "multiprocessing") and torch:
        yield (
            _set_torch,
            (
                bytes(torch.get_rng_state().tolist()),
                torch.get_default_dtype(),
                torch.get_num_threads(),
                torch.is_grad_enabled(),
                torch.multiprocessing.get_sharing_strategy(),
            ),
        )
    for package in PACKAGES:
        if tracker := loaded.get(f"{package}.resource_tracker"):
            yield _set_resource_tracker, (package, tracker._resource_tracker._fd)
        if package in loaded:
            yield _set_authentication, (package, bytes(loaded[package].current_process().authkey))
