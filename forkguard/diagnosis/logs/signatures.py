"""The phrases that other programs print, and what each is a sign of.

Patterns are matched against text without white space, so the spaces in them are for the reader.
"""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple

from forkguard.diagnosis.logs.passage import Passage, squeezed
from forkguard.diagnosis.logs.sightings import Sighting, sight

_NEAR = 700
MOST_RANKS = 1 << 20
_WIDEST_SPAN = 1 << 17


class Sign(NamedTuple):
    kind: str
    phrases: str  # Split by "|". One must be there; several, since wrapping can cut any one.
    pattern: str = ""  # By default the phrases. The groups `ranks` and `detail` are kept.
    near: str = ""  # A pattern that the same rank must have written close by.


_SOME = r"[^\0]{0,200}?"
_RANK = r"(?P<ranks>\d{1,7})"
_IS_ON = r"""["']?(?:=|:|set to)["']?(?:1|true|yes|on)"""

MESSAGES = (
    Sign("efa-abort", "EFA provider is operating"),
    Sign("efa-abort-advice", "provider to work safely", r"EFA provider to work safely when fork"),
    Sign("efa-1.11.0", "is called, you will need", near="FORK_SAFE|EFA"),
    Sign("efa-1.11.1", "application must handle memory", near="FORK_SAFE|EFA"),
    Sign("efa-1.13.0", "is called please set", near="FORK_SAFE|EFA"),
    Sign("efa-1.13.1", "Linux Kernel 5.13+", near="FORK_SAFE|EFA"),
    Sign("efa-last-words", "Your job will now abort"),
    Sign(
        "efa-abort-stack",
        "__libc_fork|(fork+0x",
        rf"abort\+0x {_SOME} lib(?:fabric|efa-fi)\.so [^\0]{{0,300}}? (?:__libc_fork|\(fork\+)",
    ),
    Sign(
        "efa-domain-abort",
        "handled by the provider|fork support is not supported",
        "handled by the provider",
        near="FORK_SAFE|ibv_fork_init|[Ff]ork support",
    ),
    Sign("efa-huge-page-abort", "huge page is incompatible", near="EFA|[Ff]ork"),
    Sign("efa-too-late", "ibv_fork_init failed", near="efa|EFA"),
    Sign("efa-huge-pages-safe", "support and huge pages", near="efa|EFA"),
    Sign(
        "ompi-warning",
        "Open MPI is currently|your job may hang|An MPI process has",
        "Open MPI is currently",
        near=r"fork\(\)",
    ),
    Sign(
        "ompi-warning-rank",
        "that invoked fork",
        rf"that invoked fork was {_SOME} (?:MPI_COMM_WORLD rank: | \[\[\d+,\d+\],) {_RANK}",
    ),
    Sign(
        "ompi-warning-more",
        "warn-fork",
        r"\] (?P<detail>\d{1,7}) more process(?:es)? ha(?:s|ve) sent help [^\0]{0,60}? warn-fork",
    ),
    Sign(
        "stall-warning",
        "One or more tensors were submitted|waiting for remainder of ranks",
        rf"One or more tensors were submitted {_SOME} of ranks for | for remainder of ranks",
    ),
    Sign(
        "stall-shutdown", "is stalled for longer than|Will shutdown", "is stalled for longer than"
    ),
    Sign(
        "worker-segfault",
        "killed by signal: Seg|segmentation fault encountered|SIGSEGV(-11)|DataLoader worker",
        r"""(?P<detail>DataLoader) worker \(pid \d+\) is killed by signal: Segmentation
        | Unexpected segmentation fault encountered in worker
        | exit codes of the workers are \{ [^}]{0,80}? SIGSEGV""",
    ),
    Sign(
        "worker-exit",
        "exited unexpectedly|BrokenProcessPool",
        r"DataLoader worker \(pid\(s\) [\d,]+\) exited unexpectedly | BrokenProcessPool:",
    ),
    Sign(
        "fork-enomem",
        "allocate memory|ENOMEM",
        r"""(?i:fork (?:\(\))? (?:failed|error)? (?:with)? [:,(] (?:retry:)? (?:\[?errno=?12\]?,?)?)
        (?:Cannot allocate memory|ENOMEM)""",
    ),
    Sign(
        "init-failed",
        "failed for some reason|occurred in MPI_Init|Fatal error in|Local abort before",
        r"""It looks like (?:orte_init|opal_init|MPI_INIT|MPI_Init|MPI runtime init) failed
        | An error occurred in MPI_Init | Fatal error in (?:P?MPI|internal)_Init (?!ialized)
        | Local abort before MPI_INIT""",
    ),
    Sign("init-abort", "Local abort before", r":(?P<detail>\d+)\] Local abort before MPI_INIT"),
    Sign("init-again", "No permission", r"""Returned (?:value|") No permission"? \(-17\)"""),
    Sign(
        "peer-lost",
        "mca_btl_tcp_frag|unexpectedly disconnected|has lost communication|has been shut down"
        "|remote process exited|by remote peer|Communication error with|MPI_ERR_PROC_FAILED",
        rf"""(?:readv|writev) (?:failed|error) [^\0]{{0,40}}? (?:Connection reset|Broken pipe)
        | peer process has unexpectedly disconnected | (?:ORTE|PRTE) has lost communication
        | Horovod has been shut down | remote process exited or there was a network error
        | Connection (?:closed|reset) by remote peer | Communication error with rank {_RANK}
        | MPI_ERR_PROC_FAILED""",
    ),
    Sign(
        "peer-lost",
        "gloo/transport|MPID|MPIR_",
        r"(?:gloo/transport|MPID|MPIR_) [^\0]{0,120}? (?:(?:closed|reset) by peer|socket closed)",
    ),
    Sign(
        "death",
        "noticed that process rank|exited on signal",
        rf"noticed that process rank {_RANK} {_SOME} exited on (?P<detail>signal \d{{1,2}})",
    ),
    Sign(
        "death",
        "Process name:",
        rf"Process name: (?:\[\[\d+,\d+\], | \[[\w@.-]+,)? {_RANK} \]* Exit code: (?P<detail>\d)",
    ),
    Sign(
        "death",
        "srun: error:",
        r"""srun: error: [^\0]{0,80}? tasks? (?P<ranks>[\d,-]{1,2000}):
        (?P<detail>Exited|Aborted|Segmentation|Killed|Out Of Memory|Bus error)""",
    ),
    Sign(
        "death",
        "first observed failure",
        rf"first observed failure {_SOME} (?<!_)rank: {_RANK} {_SOME} exitcode: (?P<detail>-?\d+)",
    ),
    Sign(
        "death",
        "BAD TERMINATION",
        rf"""BAD TERMINATION OF [^\0]{{0,50}}? = (?:RANK {_RANK})? PID {_SOME}
        (?P<detail>(?:SIGNAL|CODE): \d+)""",
    ),
    Sign("out-of-memory", "oom-kill|oom_kill|OOMKilled", r"[1-9]\d* oom[-_]kill event | OOMKilled"),
    Sign("stopped", "DUE TO TIME LIMIT|DUE TO PREEMPTION|job killed: walltime|TERM_RUNLIMIT"),
    Sign(
        "exec",
        "execv|execl|re-exec|Re-exec|reexec|by exec|via exec",
        r"os\.exec[lv] | (?:via|by|with|calling) exec(?!u) | execv\( | [Rr]e-?exec(?!utor|ution)",
    ),
)

CLUES = (
    Sign("restart", "estarting|elaunching", "[Rr]e(?:start|launch)ing"),
    Sign("cancelled", "CANCELLED AT|KeyboardInterrupt|^C"),
    Sign(
        "efa",
        "rovider is efa|FI_PROVIDER|:efa:|provider: efa|libefa|rdmap",
        r"""rovider (?:is|:) efa | FI_PROVIDER ["']? [=:] ["']? efa | :efa: | rdmap\d+s\d""",
    ),
    Sign("verbs", "NET/IB|mlx5_|mlx4_|btl_openib", r"NET/IB: Using | mlx[45]_\d | btl_openib"),
    Sign("no-rdma", "Using network Socket|NET/IB : No device"),
    Sign(
        "verbs-fork-safe", "V_FORK_SAFE", rf"(?:RDMAV|IBV)_FORK_SAFE (?:environment var)? {_IS_ON}"
    ),
    Sign("efa-fork-safe", "FI_EFA_FORK_SAFE", rf"FI_EFA_FORK_SAFE (?:environment var)? {_IS_ON}"),
    Sign("cxi-fork-safe", "CXI_FORK_SAFE", r"""(?<!FI_) CXI_FORK_SAFE ["']? [=:]"""),
    Sign("nccl-verbs", "NET/IB", r"NET/IB \s* : Using"),
    Sign("no-huge-pages", "FI_EFA_USE_HUGE_PAGE=0"),
    Sign("open-mpi", "Process received signal|OMPI_|orte_init|Open MPI|Primary job|mpirun noticed"),
    Sign("mpi", "hvd.init|Horovod|horovod|MPI|mpi4py|mpirun|mpiexec"),
    Sign("torchrun", "torch.distributed.elastic|torch/distributed/elastic|torchrun"),
    Sign(
        "spawn",
        "spawn|forkserver",
        r"""(?:start[_-]?method|context) [(=:]? ["']? (?:spawn|forkserver)
        | popen_spawn | spawn_main""",
    ),
    Sign("python", "", r"/lib/(?:lib)?python(?P<detail>[23]\.\d{1,2})(?:/|\.so)"),
)

# These depend on the bounds of words, so they are matched against the text as written.
_WORLD_SIZE = re.compile(
    r"""(?:mpirun|mpiexec|horovodrun|srun)\b[^\n]{0,200}?\s(?:-np?|--np|--ntasks)[ =](\d{1,7})\b
    | (?:world|horovod|hvd|comm|mpi)[ _.]?size(?:\(\))?["']?[ =:]{1,3}(\d{1,7})\b
    | \brank[ ]\d+[ ]?(?:of|/)[ ]?(\d{1,7})\b | (?<!of[ ])\b(\d{1,7})[ ]ranks\b(?!:)""",
    re.X | re.I,
)
SIZE_PHRASES = ("orld size", "orld_size", "WORLD_SIZE", "orovod size", " -np ")
_OWN_PID = re.compile(r"\b(?:pid|PID)[ =:]{1,2}(\d+)")
_PROGRESS = re.compile(
    r"(?:(?<![Jj]ob )[Ss]tep|[Ee]poch|[Ii]ter(?:ation)?|[Bb]atch)[\"']?[ :=#\[]{1,3}\d[^\n]{0,100}"
)
_FINISH = re.compile(
    r"""(?<!not[ ])\b(?:exit(?:ed)?(?:[ ]with)?[ _]?(?:code|status)?[ =:]{1,2}0(?![\d.])
    | (?:job|training|run)[ ](?:has[ ]|is[ ])?(?:finished|completed?|done|succe(?:ss|eded))\b
      (?![^\n]{0,30}(?:error|fail|[ ](?:code|status)[ =:]+[1-9]))
    | (?:finished|completed)[ ]normally | finished[ ](?:successfully|training) | ^done[.!]?$)""",
    re.X | re.I | re.M,
)
_FINISH_WORDS = ("exit", "finished", "complete", "done", "succe")


def phrases_of(signs: tuple[Sign, ...]) -> list[str]:
    return [phrase for sign in signs for phrase in sign.phrases.split("|") if phrase]


def rank_list(text: str) -> tuple[int, ...]:
    """Read "0-3,7"."""
    spans = re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text)
    ranks: list[int] = []
    for first, last in sorted((int(first), int(last or first)) for first, last in spans):
        # A few bytes must not cost megabytes.
        is_believable = last - first < _WIDEST_SPAN and len(ranks) < _WIDEST_SPAN
        start = max(first, ranks[-1] + 1) if ranks else first
        ranks += range(start, min(last if is_believable else first, MOST_RANKS) + 1)
    return tuple(ranks)


def _prepared(sign: Sign) -> tuple[Sign, list[str], str]:
    gates = [squeezed(phrase) for phrase in sign.phrases.split("|")]
    return sign, gates, squeezed(sign.pattern) or "|".join(map(re.escape, gates))


_PREPARED = [_prepared(sign) for sign in MESSAGES + CLUES]


def _by_table(passage: Passage, file: str) -> Iterator[Sighting]:
    view = passage.tight
    for sign, gates, pattern in _PREPARED:
        if not any(gate in view.text for gate in gates):
            continue
        for match in re.finditer(pattern, view.text):
            if sign.near and not re.search(squeezed(sign.near), view.around(*match.span(), _NEAR)):
                continue
            groups = match.groupdict()
            seen = sight(sign.kind, view, match.start("ranks" if groups.get("ranks") else 0), file)
            if groups:
                named = rank_list(groups.get("ranks") or "")
                seen = seen._replace(named=named, detail=groups.get("detail") or "")
            yield seen


def _by_words(passage: Passage, file: str, is_start: bool) -> Iterator[Sighting]:
    view = passage.spaced
    for match in _PROGRESS.finditer(view.text):
        yield sight("progress", view, match.start(), file)
    lowered = view.text.lower()
    if any(word in lowered for word in _FINISH_WORDS):
        for match in _FINISH.finditer(view.text):
            yield sight("finish", view, match.start(), file)
    has_size = any(phrase in view.text for phrase in SIZE_PHRASES)
    for kind, pattern in (("world-size", _WORLD_SIZE), ("pid", _OWN_PID)):
        if is_start or (has_size and kind == "world-size"):
            for match in pattern.finditer(view.text):
                yield sight(kind, view, match.start(), file)._replace(
                    detail=match[match.lastindex or 0]
                )


def find(passage: Passage, file: str, is_start: bool) -> Iterator[Sighting]:
    yield from _by_table(passage, file)
    yield from _by_words(passage, file, is_start)
