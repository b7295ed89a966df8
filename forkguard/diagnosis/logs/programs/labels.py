"""Which rank of the job wrote a message. A label or a message may hold some other number."""

from __future__ import annotations

from typing import Sequence

from forkguard.diagnosis.grouping import group_by
from forkguard.diagnosis.logs.matches import Match, Matches, ranks_named
from forkguard.diagnosis.logs.programs import launchers, outcome


def _are_labels_ranks(matches: Matches) -> bool:
    """Around an inner launcher, a label is a node's number or a local rank, but for one host."""
    entries = matches.of(launchers.TORCHRUN_ENTRY)
    own_lines = matches.of(launchers.TORCHRUN_PID, launchers.TORCHRUN_FAILED)
    is_labelled = any(match.rank is not None and not match.is_rank_global for match in own_lines)
    is_first_host = entries and all(str(e.named_ranks[0]) == e.fields[0] for e in entries)
    return not outcome.has_inner_launcher(matches) or bool(is_first_host and not is_labelled)


def _local_labels(matches: Matches) -> set[int]:
    """torchrun's --tee can write "[rank2]:" for the local rank 2."""
    entries = matches.of(launchers.TORCHRUN_ENTRY)
    pairs = [(entry.named_ranks[0], int(entry.fields[0])) for entry in entries if entry.fields[0]]
    lowest_rank = min((rank - local for rank, local in pairs), default=0)
    return {local for _, local in pairs if local < lowest_rank}


class Labels:
    def __init__(self, matches: Matches) -> None:
        self._are_ranks, self._local = _are_labels_ranks(matches), _local_labels(matches)
        by_kind = group_by(matches.where(lambda kind: kind.names_writer), lambda m: m.kind)
        self._naming_kinds = {kind for kind in by_kind if self._name_writers(by_kind[kind])}

    def _name_writers(self, messages: list[Match]) -> bool:
        """The rank in a text counts inside a group. A rank with two calls shows two groups."""
        has_label = any(self._label(match) is not None for match in messages)
        calls = {(match.named_ranks, match.fields[0]) for match in messages}
        return not has_label and len(calls) == len({ranks for ranks, _ in calls})

    def _label(self, match: Match) -> int | None:
        is_rank = (match.is_rank_global or self._are_ranks) and match.rank not in self._local
        return match.rank if is_rank else None

    def writer(self, match: Match) -> int | None:
        if match.named_ranks and match.kind in self._naming_kinds:
            return match.named_ranks[0]
        return self._label(match)


def writers(matches: Matches, messages: Sequence[Match]) -> tuple[int, ...]:
    ranks = set(map(Labels(matches).writer, messages))
    return tuple(sorted(rank for rank in ranks if rank is not None))


def failed_ranks(matches: Matches, messages: Sequence[Match], expected: str) -> tuple[int, ...]:
    """Return the ranks that wrote the messages, or else those whose death_type is `expected`."""
    if ranks := writers(matches, messages):
        return ranks
    deaths = outcome.rank_deaths(matches) if expected == "abort" else outcome.first_deaths(matches)
    dead = ranks_named(death for death in deaths if outcome.death_type(death) == expected)
    return tuple(sorted(dead))
