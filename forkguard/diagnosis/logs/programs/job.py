"""What training scripts commonly print: progress, a normal end, a restart, their size and pid."""

from __future__ import annotations

import re
from typing import Iterator

from forkguard.diagnosis.logs.matches import Kind, Match, match_at
from forkguard.diagnosis.logs.reader.rank_text import RankText
from forkguard.diagnosis.logs.signatures import Parser, Signature, parse_ranks

PROGRESS, FINISH, WORLD_SIZE, PID = Kind(), Kind(), Kind(), Kind()
WRITER = Kind()  # any line of a rank's, which shows that the log has that rank's output

PROGRESS_PATTERN = (
    r"(?:(?<![Jj]ob )[Ss]tep|[Ee]poch|[Ii]ter(?:ation)?|[Bb]atch|[Uu]pdate)[\"']?[ :=#\[]{1,3}\d"
    r"|\| [1-9]\d{0,8}/\d{1,9} \["  # tqdm
    r'|throughput: [1-9]|" 200 OK'  # a server
)
_PROGRESS = re.compile(rf"(?:{PROGRESS_PATTERN})[^\n]{{0,100}}")
_FINISH_WORDS = ("exit", "finished", "complete", "done", "succe")
_FINISH = re.compile(
    r"""(?<!not[ ])\b(?:exit(?:ed)?(?:[ ]with)?[ _]?(?:code|status)?[ =:]{1,2}0(?![\d.])
    | (?:job|training|run)[ ](?:has[ ]|is[ ])?(?:finished|completed?|done|succe(?:ss|eded))\b
      (?![^\n]{0,30}(?:error|fail|[ ](?:code|status)[ =:]+[1-9]))
    | (?:finished|completed)[ ]normally | finished[ ](?:successfully|training) | ^done[.!]?$)""",
    re.X | re.I | re.M,
)
_SIZE_PHRASES = ("orld size", "orld_size", "WORLD_SIZE", "orovod size", "MEMBER: ", " -np ")
_WORLD_SIZE = re.compile(
    r"""(?:mpirun|mpiexec|horovodrun|srun)\b[^\n]{0,200}?\s(?:-np?|--np|--ntasks)[ =](\d{1,7})\b
    | (?<!local[ _])(?:world|horovod|hvd|comm|mpi)[ _.]?size(?:\(\))?["']?[ =:]{1,3}(\d{1,7})\b
    | (?:\b|_)rank:?[ ](?P<rank>\d{1,7})(?:,[ ]member:[ ]\d+)?[ ]?(?:of|/)[ ]?(\d{1,7})\b
    | (?<!of[ ])\b(\d{1,7})[ ]ranks\b(?!:)""",
    re.X | re.I,
)
_PID = re.compile(r"\b(?:pid|PID)[ =:]{1,2}(\d+)")


def _find(text: RankText) -> Iterator[Match]:
    """These patterns need word boundaries. Each is slow, so it runs only where it can match."""
    view, lowered = text.spaced, text.spaced.text.lower()
    for found in re.finditer("\n\0", view.text):
        yield match_at(WRITER, view, found.start())
    for kind, pattern, can_match in (
        (PROGRESS, _PROGRESS, True),
        (FINISH, _FINISH, any(word in lowered for word in _FINISH_WORDS)),
        (WORLD_SIZE, _WORLD_SIZE, text.is_log_start or any(p in view.text for p in _SIZE_PHRASES)),
        (PID, _PID, text.is_log_start),
    ):
        for found in pattern.finditer(view.text) if can_match else ():
            match = match_at(kind, view, found.start())
            if found.lastindex:
                named = parse_ranks(found.groupdict().get("rank") or "")
                match = match._replace(detail=found[found.lastindex], named_ranks=named)
            yield match


SIGNATURES = (
    Parser(_SIZE_PHRASES, _find, is_clue=True),
    EXEC := Signature(
        "execv|execl|re-exec|Re-exec|reexec|by exec|via exec",
        r"os\.exec[lv] | (?:via|by|with|calling) exec(?!u) | execv\( | [Rr]e-?exec(?!utor|ution)",
    ),
    # Its detail is the communicator's size, and its field the host.
    NCCL_RANK := Signature(
        " nranks ",
        r"(?<![\w.-])([\w.-]{1,255}):\d+:\d+ \[\d+\] NCCL INFO [^\n]{0,80}?"
        r"rank (?P<ranks>\d{1,7}) nranks (?P<detail>\d{1,7}) ",
        is_clue=True,
        keeps_spaces=True,
    ),
    RESTARTING := Signature("estarting|elaunching", "[Rr]e(?:start|launch)ing", is_clue=True),
)
