"""Ranks lost contact with a peer. The signatures are PEER_LOST in programs/launchers.py."""

from __future__ import annotations

from typing import Iterator

from forkguard.catalogue.terms import fix, no_help, why
from forkguard.diagnosis.logs.candidates import Candidate, LogProblem
from forkguard.diagnosis.logs.matches import Matches, ranks_named, total
from forkguard.diagnosis.logs.programs import labels, launchers

_LINES = (
    why("Another process went away. The ranks that print this only noticed it."),
    why(
        "The log does not show why. It may have crashed, been killed, or finished early.",
        unless="cause-known survived",
    ),
    fix("fix what ended the job; it caused this too", "cause-known"),
    fix(
        "read the last lines of the ranks that do not print this, and dmesg on their hosts",
        unless="cause-known",
    ),
    no_help("longer timeouts, if the peer is dead"),
)


def _find(matches: Matches) -> Iterator[Candidate]:
    if messages := matches.of(*launchers.PEER_LOST):
        named = ranks_named(messages)
        yield Candidate(
            "mpi-peer-lost",
            messages,
            tuple(sorted(named - set(labels.writers(matches, messages)))),
            total(messages),
            is_fatal=False,
            is_secondary=True,
            next_step="forkguard run -- YOUR COMMAND    shows whether a fork ended the peer",
        )


PROBLEM = LogProblem((), _find, _LINES, is_recoverable=True)
