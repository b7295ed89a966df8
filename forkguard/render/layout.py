"""The pieces that every command's text is laid out with."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from forkguard.catalogue import Advice
from forkguard.phrases import printable


def join(lines: Iterable[str]) -> str:
    """Every line passes through here, so that no text of the user's can steer the terminal."""
    return "".join(f"{printable(line)}\n" for line in lines)


def labelled(label: str, texts: Sequence[str]) -> Iterator[str]:
    for position, text in enumerate(texts):
        yield f"  {'' if position else label:<9}{text}"


def advice_lines(advice: Advice, fix_label: str = "fix") -> Iterator[str]:
    yield from labelled("why", advice.why)
    yield from labelled(fix_label, advice.fixes)
    yield from labelled("risky", advice.risky)
    yield from labelled("no help", advice.no_help)
