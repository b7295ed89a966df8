"""Copies settings that native code holds, and that only a getter function shows.

A native function `set_x` with a `get_x` or `is_x` beside it counts as a setting. A getter can start
a runtime, so it is called only in known modules, or if the job's source names the setter.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
import types
from importlib import import_module
from typing import Any, Callable, NamedTuple

from forkguard._job.workers.base import c_api, cpython
from forkguard._job.workers.base.packages import MULTIPROCESSING
from forkguard._job.workers.base.placeholder import Placeholder
from forkguard._job.workers.process import modules, per_process
from forkguard._util import files

_KNOWN_MODULES = ("sys", "gc", "_socket", "_decimal", "torch._C", "cv2", "pyarrow.lib")
_SETTER = re.compile(r"\b_?set(\w+)")
# These belong to the process, or their getters warn or start a GPU runtime.
_EXCLUDED_SETTERS = re.compile(
    "trac|profile|hook|wakeup|_state|_group|thread_name|interop|preferred|onednn_allow_tf32|autocast|"
    "(?i:device|stream)|dlopen"
)
_EXCLUDED_MODULES = ("posix", "os")


class _Setting(NamedTuple):
    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _set_authkey(package: Any, key: bytes) -> None:
    package.current_process().authkey = key


def _set_jax_options(jax: Any, options: dict[str, object]) -> None:
    present = jax.config.values
    for name, value in options.items():
        if present.get(name, value) != value:
            jax.config.update(name, value)


def _set_torch_modes(torch: Any, modes: list[object]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _set_inference_mode(torch: Any, is_enabled: bool) -> None:
    c_api.keep_alive(mode := torch.inference_mode(is_enabled))
    mode.__enter__()


def _set_cpu_autocast(torch: Any, state: tuple[bool, object]) -> None:
    torch.set_autocast_enabled("cpu", state[0])
    torch.set_autocast_dtype("cpu", state[1])


def _set_codecs(_codecs: object, registered: tuple[list[Any], dict[str, Any]]) -> None:
    _, searches, handlers = cpython.find_registries()
    searches[:] = registered[0]
    handlers.update(registered[1])


def _get_codecs(_codecs: object) -> tuple[list[object], dict[str, object]]:
    _, searches, handlers = cpython.find_registries()
    return searches[:], {name: it for name, it in handlers.items() if not _is_native(it)}


def _fp32_precisions(torch: Any) -> dict[tuple[str, str], object]:
    parts = [("generic", "all")]
    parts += itertools.product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))
    return {part: torch._C._get_fp32_precision_getter(*part) for part in parts}


def _set_fp32_precisions(torch: Any, precisions: dict[tuple[str, str], object]) -> None:
    for part, precision in precisions.items():
        if torch._C._get_fp32_precision_getter(*part) != precision:
            torch._C._set_fp32_precision_setter(*part, precision)


# Settings that do not follow the naming rule. Each function takes the module.
_IRREGULAR = (
    _Setting("_locale", lambda m: m.setlocale(m.LC_ALL), lambda m, it: m.setlocale(m.LC_ALL, it)),
    _Setting("codecs", _get_codecs, _set_codecs),
    _Setting("_csv", lambda m: m.field_size_limit(), lambda m, it: m.field_size_limit(it)),
    _Setting("gc", lambda m: m.isenabled(), lambda m, it: m.enable() if it else m.disable()),
    _Setting("numpy", lambda m: m.geterr(), lambda m, it: m.seterr(**it)),
    _Setting("numpy", lambda m: m.geterrcall(), lambda m, it: m.seterrcall(it)),
    _Setting(
        "torch",
        lambda m: bytes(m.get_rng_state().tolist()),
        lambda m, it: m.set_rng_state(m.ByteTensor(list(it))),
    ),
    _Setting("jax", lambda m: dict(m.config.values), _set_jax_options),
    _Setting("torch", _fp32_precisions, _set_fp32_precisions),
    _Setting("torch", lambda m: m.is_inference_mode_enabled(), _set_inference_mode),
    _Setting(
        "torch",
        lambda m: (m.is_autocast_enabled("cpu"), m.get_autocast_dtype("cpu")),
        _set_cpu_autocast,
    ),
    _Setting(
        "torch",
        lambda m: m.get_deterministic_debug_mode(),
        lambda m, it: m.set_deterministic_debug_mode(it),
    ),
    _Setting("torch", lambda m: m.overrides._get_current_function_mode_stack(), _set_torch_modes),
    *(
        setting
        for package in MULTIPROCESSING
        for setting in (
            _Setting(package, lambda m: bytes(m.current_process().authkey), _set_authkey),
            _Setting(
                f"{package}.resource_tracker",
                lambda m: m._resource_tracker._fd,
                lambda m, it: setattr(m._resource_tracker, "_fd", it),
            ),
        )
    ),
)


@functools.lru_cache(maxsize=None)
def _setters_in_source(path: str) -> frozenset[str]:
    source = files.read(path).decode(errors="replace")
    return frozenset(match[0] for match in _SETTER.finditer(source))


def _is_native(function: object) -> bool:
    kind = type(function)
    return kind is types.BuiltinFunctionType or kind.__name__ == "cython_function_or_method"


def _getter_for(setter: str, members: dict[str, Any]) -> str | None:
    match = _SETTER.fullmatch(setter)
    if not match or _EXCLUDED_SETTERS.search(setter) or not _is_native(members[setter]):
        return None
    names = [f"{start}{match[1]}" for start in ("get", "_get", "is", "_is")]
    return next((name for name in names if _is_native(members.get(name))), None)


_pairs: dict[str, list[tuple[str, str]]] = {}  # The names of getters and setters, by module.


def discover(new_modules: dict[str, Any]) -> None:
    for name, module in new_modules.items():
        members = modules.namespace(module)
        is_skipped = modules.is_python_file(members.get("__file__")) or per_process.includes(name)
        if name in _KNOWN_MODULES or not (is_skipped or name in _EXCLUDED_MODULES):
            setters = [it for it in list(members) if type(it) is str and "set" in it[:4]]
            _pairs[name] = [(getter, it) for it in setters if (getter := _getter_for(it, members))]


def capture(user_modules: dict[str, Any]) -> tuple[dict[int, object], list[tuple[Any, ...]]]:
    """Return the arguments for restore()."""
    irregular, paired = {}, []
    for index, setting in enumerate(_IRREGULAR):
        with contextlib.suppress(Exception):  # The module is not imported, or is too old.
            irregular[index] = setting.get(sys.modules[setting.module])
    paths = (members.get("__file__") for members in user_modules.values())
    named = frozenset().union(*(_setters_in_source(it) for it in paths if type(it) is str))
    for module, pairs in _pairs.items():
        for getter, setter in pairs:
            if module in _KNOWN_MODULES or setter in named:
                with contextlib.suppress(Exception):  # The getter takes arguments.
                    paired.append((module, getter, setter, vars(sys.modules[module])[getter]()))
    return irregular, paired


def restore(irregular: dict[int, object], paired: list[tuple[Any, ...]]) -> None:
    for name, getter, setter, value in paired:
        members = vars(import_module(name))
        if type(value) is not Placeholder and members[getter]() != value:
            try:
                members[setter](value)
            except TypeError:  # The getter returns a tuple of the setter's arguments.
                members[setter](*value)
    for index, value in irregular.items():
        setting = _IRREGULAR[index]
        if setting.get(module := import_module(setting.module)) != value:
            setting.set(module, value)
