"""Which ranks died and how, by the launcher's word, and whether a job went on after an event."""

from __future__ import annotations

import re
from typing import Collection, Sequence

from forkguard.diagnosis.logs.sightings import Sighting, Sightings

_MANNERS = {
    "abort": r"signal6|Aborted|-6|SIGNAL:6|CODE:(?:6|134)",
    "segfault": r"signal11|Segmentation|-11|SIGNAL:11|CODE:(?:11|139)",
    "kill": r"signal9|Killed|OutOfMemory|-9|SIGNAL:9|CODE:(?:9|137)",
    "told to stop": r"signal(?:2|15)|-15|-2|SIGNAL:(?:2|15)|CODE:(?:15|143)",
    "signal": r"signal\d+|Buserror|-\d+|SIGNAL:\d+",
}


def manner(death: Sighting) -> str:
    return next((name for name, how in _MANNERS.items() if re.fullmatch(how, death.detail)), "exit")


def _reported(seen: Sightings) -> list[Sighting]:
    """Around torchrun, srun counts nodes and not ranks. It alone words a death without a number."""
    is_nested = seen.has("torchrun")
    return [death for death in seen.of("death") if not (is_nested and death.detail.isalpha())]


def first_deaths(seen: Sightings) -> list[Sighting]:
    """Return the first death that each log's launcher reports. It kills the rest itself."""
    firsts: dict[str, Sighting] = {}
    bereaved = {sign.rank for sign in seen.of("peer-lost")}
    for death in sorted(_reported(seen), key=lambda death: death.quote.line):
        is_victim = death.named and bereaved.issuperset(death.named)
        if manner(death) != "told to stop" and not is_victim:
            firsts.setdefault(death.quote.file, death)
    return list(firsts.values())


def writers(seen: Sightings, signs: Sequence[Sighting]) -> tuple[int, ...]:
    sure = {sign.rank for sign in signs if sign.is_rank_global}
    ranks = sure if sure and seen.has("torchrun") else {sign.rank for sign in signs}
    return tuple(sorted(rank for rank in ranks if rank is not None))


def blamed(seen: Sightings, signs: Sequence[Sighting], expected_manner: str) -> tuple[int, ...]:
    """Return the ranks that wrote the signs; failing that, those that died as they would have."""
    ranks = writers(seen, signs)
    if ranks and (any(sign.is_rank_global for sign in signs) or not seen.has("torchrun")):
        return ranks
    deaths = _reported(seen) if expected_manner == "abort" else first_deaths(seen)
    alike = [death for death in deaths if manner(death) == expected_manner]
    return tuple(sorted({rank for death in alike for rank in death.named})) or ranks


def _has_advanced(progress: Sighting, event: Sighting) -> bool:
    """Output that was buffered can appear late, so a lone line right after proves nothing."""
    if progress.quote.line > event.last_line:
        return progress.times > 1
    return progress.last_line > event.last_line + 1


def went_on(
    seen: Sightings,
    signs: Sequence[Sighting],
    witnesses: Collection[int | None] | None,
    absent: Collection[int] = (),
) -> bool:
    """Whether after the signs a witness (None: any rank) made progress, or the job finished.

    That an absent rank finished is no good news: the others may be waiting for it.
    """
    last = max(signs, key=lambda sign: sign.last_line)
    has_finished = any(finish.rank not in absent for finish in seen.after(last, "finish"))
    if has_finished and not seen.after(last, "death", "stopped", "out-of-memory", "peer-lost"):
        return True
    return any(
        _has_advanced(line, last) and (witnesses is None or line.rank in witnesses)
        for line in seen.after(last, "progress")
    )
