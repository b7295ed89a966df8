"""Carries what an lru_cache holds: computing it again can give something else."""

from __future__ import annotations

import ctypes
import functools
import gc
from typing import Any, Callable, Tuple

from forkguard._job.workers.definitions import Reduction, with_state
from forkguard._job.workers.raw_memory import WORD, WORDS, first_word, word_holding

_SAMPLE: Any = functools.lru_cache(None)(dict)
_FUNCTION = word_holding(_SAMPLE, dict)
_TYPED = _FUNCTION - 3  # Python 3.8 has no cache_parameters().

CachedFunction: type = type(_SAMPLE)
Entries = Tuple[Tuple[Any, Any, Any], ...]  # Arguments, keywords and result.

_unfilled: list[tuple[Any, Entries]] = []


def _is_typed(cached: Any) -> bool:
    return bool(ctypes.c_int.from_address(id(cached) + _TYPED * WORD).value)


def table_of(cached: Any) -> dict[Any, Any]:
    """Only the collector's view of a cache shows what it holds."""
    tables = [it for it in gc.get_referents(cached) if type(it) is dict]
    return [it for it in tables if it is not vars(cached)][-1]


@functools.lru_cache(maxsize=None)
def _keyword_mark() -> object:
    _SAMPLE(keyword=1)
    return next(iter(table_of(_SAMPLE)))[0]


def _results(cached: Any) -> list[tuple[Any, Any]]:
    """Return keys and results, oldest first."""
    table = table_of(cached)
    if cached.cache_info().maxsize is None or not table:
        return list(table.items())
    link = type(next(iter(table.values())))
    seen = [it for it in gc.get_referents(cached) if it is not link and it is not CachedFunction]
    return list(zip(seen[::2], seen[1::2]))[: len(table)]


def entries_of(cached: Any) -> Entries:
    """A key has the arguments, a mark, the keywords with their values, and if typed, classes."""
    entries: list[Any] = []
    is_typed, mark = _is_typed(cached), _keyword_mark()
    for key, result in _results(cached):
        words: Any = key if type(key) is tuple else (key,)
        split = next((index for index, it in enumerate(words) if it is mark), None)
        if split is None:
            split = len(words) // 2 if is_typed else len(words)
            named = ()
        else:
            named = words[split + 1 :]
            named = named[: (len(named) - split) // 3 * 2] if is_typed else named
        entries.append((words[:split], tuple(zip(named[::2], named[1::2])), result))
    return tuple(entries)


def _fill(cached: Any, state: tuple[dict[str, Any], Entries]) -> None:
    vars(cached).update(state[0])
    refill(cached, state[1])


def _new_cached(function: Callable[..., Any], maxsize: int | None, is_typed: bool) -> object:
    return functools.lru_cache(maxsize, is_typed)(function)


def reduce_cached(cached: Any) -> Reduction:
    arguments = cached.__wrapped__, cached.cache_info().maxsize, _is_typed(cached)
    return with_state(_new_cached, arguments, _fill, (vars(cached), entries_of(cached)))


def finish() -> None:
    """Fill each cache by calling it, with a constant in place of its function."""
    while _unfilled:
        cached, entries = _unfilled.pop()
        cached.cache_clear()
        slot = first_word(cached) + _FUNCTION
        function = WORDS[slot]
        try:
            for arguments, keywords, result in entries:
                answer = _constant(result)
                WORDS[slot] = id(answer)
                cached(*arguments, **dict(keywords))
        finally:
            WORDS[slot] = function


def _constant(result: object) -> Callable[..., object]:
    return lambda *_arguments, **_keywords: result


def refill(cached: Any, entries: Entries) -> None:
    _unfilled.append((cached, entries))
