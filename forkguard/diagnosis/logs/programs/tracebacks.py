"""Reads Python's tracebacks and faulthandler's dumps."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from forkguard.catalogue.exception_phrases import COMMUNICATION_PHRASES
from forkguard.catalogue.frameworks import FRAMEWORKS
from forkguard.diagnosis.logs.matches import Kind, Match, match_at
from forkguard.diagnosis.logs.reader.rank_text import RankText, View, without_spaces
from forkguard.diagnosis.logs.signatures import Parser
from forkguard.records.sites import Frame

FORK_ENOMEM = Kind()  # OSError 12 from a call that forks
REFUSAL = Kind()  # forkguard's UnsafeForkError
WORKER_DEATH = Kind()  # A DataLoader reports that its worker died.
COMMUNICATION_ERROR = Kind(is_witness=True)
EXCEPTION = Kind()  # any other. Each has its type as the detail, and its function as the field.
FATAL_DUMP = Kind(is_final=True)  # faulthandler's. Its detail is the signal's name.
OWN_EXCEPTIONS = (EXCEPTION, FORK_ENOMEM, REFUSAL)
WITH_STACK = (*OWN_EXCEPTIONS, WORKER_DEATH, COMMUNICATION_ERROR, FATAL_DUMP)
HAS_SEQUEL = "has-sequel"  # the condition of an exception whose handler raised another

_TOKEN = re.compile(
    r"""(?P<end>\0) | (?P<start>Traceback\s\(most\srecent|Exception\s(?:ignored\sin|in\sthread))
    | Fatal\sPython\serror:\s(?P<fatal>[A-Za-z_]{1,60}) | (?P<thread>(?:Current\st|T)hread\s0x)
    | (?P<sequel>During\shandling\sof|The\sabove\sexception\swas)
    | File\s+"+(?P<file>[^"\0]{1,1000})"+,\s+line\s+(?P<line>\d{1,9}),?
      \s+in\s+(?P<function>[\w<>.]+)
    | (?<![\w.])(?P<error>(?:\w{1,40}\.){0,8}(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt|Pool))
      (?::(?=\s)|$)""",
    re.X | re.M,
)
_LIBRARY = re.compile(r"/(?:site|dist)-packages/")
_TEST = re.compile(r"/tests/|(?:_test|/conftest|/tests)\.py$")
# Generated code other than typed input, the standard library, forkguard, and PyTorch's source tree.
_NEVER_USERS = re.compile(
    r"^<(?!stdin|console|i?python-input)|/lib(?:64)?/python[\d.]+(?:t|zip)?/(?!(?:site|dist)-pack)"
    r"|forkguard/_job/|(?<!-packages)/torch/utils/data/"
)
_FORK_CALL = re.compile(
    r"\bfork(?:pty)?\(|fork_exec\(|in_execute_child|popen_fork\.py|inspawnv_passfds|os\.fork"
)
_NO_MEMORY = re.compile(r"\[Errno12\]|Cannotallocatememory")
# These exceptions only report that another process died, or that this one was told to stop.
_SECONDARY = re.compile(
    r"KeyboardInterrupt|SignalException|ChildFailedError|Process(?:Exited|Raised)Exception"
    r"|mpirunfailed|Horovoddetected|signal:Terminated"
)
_LAUNCHER_FILE = re.compile(r"(?:commands|distributed|launcher)/launch\.py")
_WORKER_DEATH = re.compile(r"DataLoaderworker\(pid|BrokenProcessPool|TerminatedWorkerError")
_COMMUNICATION = re.compile(
    "|".join(re.escape(without_spaces(phrase)) for phrase in COMMUNICATION_PHRASES)
    + r"|^[\w.]*(?:Dist(?:Backend|Network|Store)?|Rendezvous\w*|HorovodInternal|BrokenPipe)Error"
    r"|by(?:remote)?peer|(?:Jax|Xla)RuntimeError(?!:(?:RESOURCE|INVALID|FAILED|UNIMPL))"
    r"|^RuntimeError:?\[?(?:[./]|$)"  # gloo's message, cut short
)
_COLLECTIVE_FILE = re.compile(r"torch/distributed/(?:distributed_c10d|c10d_logger|rendezvous)\.py$")
_MAX_FRAMES = 200


def _is_framework(file: str) -> bool:
    return re.split(r"[/.]", _LIBRARY.split(file)[-1])[0] in FRAMEWORKS


def _is_test(file: str) -> bool:
    installed = "/" + _LIBRARY.split(file)[-1]
    has_test_name = installed.rpartition("/")[2].startswith("test_") and not _is_framework(file)
    return has_test_name or bool(_TEST.search(installed))


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """Choose among frames, innermost first, as csrc/stacks/python/authorship.c does."""
    outside = [frame for frame in frames if not _NEVER_USERS.search(frame.file)]
    own = [frame for frame in outside if not _LIBRARY.search(frame.file) or _is_test(frame.file)]
    # A console script lies outside site-packages, but is not the user's code.
    own = [frame for frame in own if not re.search(r"/bin/[\w-]+$", frame.file)]
    installed = [f for f in outside if _LIBRARY.search(f.file) and not _is_framework(f.file)]
    return next(iter(own + installed), None)


def _with_stack(match: Match, frames: Sequence[Frame]) -> Match:
    files, conditions = " ".join(frame.file for frame in frames), []
    if "data/dataloader.py" in files or "data/_utils/worker.py" in files:
        conditions = ["data-loader", "workers"]
    elif "/subprocess.py" in files or "popen_spawn" in files:
        conditions = ["subprocess"]
    elif re.search(r"/multiprocess(ing)?/", files):
        conditions = ["workers"]
    return match._replace(where=users_frame(frames), conditions=frozenset(conditions))


def kind_of(text: str, raised_in: str) -> Kind | None:
    """`text` is the exception's type and message. None if it only follows from another failure."""
    message = without_spaces(text)
    if "UnsafeForkError" in message:
        return REFUSAL
    if _SECONDARY.search(message):
        return None
    if _WORKER_DEATH.search(message):
        return WORKER_DEATH
    is_in_collective = message.startswith("RuntimeError") and _COLLECTIVE_FILE.search(raised_in)
    return COMMUNICATION_ERROR if is_in_collective or _COMMUNICATION.search(message) else EXCEPTION


def _classify(
    view: View, error: re.Match[str], call_start: int, frames: Sequence[Frame]
) -> Kind | None:
    lines = view.text[error.start() : error.end() + 300].partition("\0")[0].split("\n")
    message = without_spaces("".join(lines[:2]))
    call = without_spaces(view.text[max(call_start, error.start() - 2000) : error.start()])
    if _NO_MEMORY.search(message) and message.startswith("OSError") and _FORK_CALL.search(call):
        return FORK_ENOMEM
    if any(frame.function == "_run_finalizers" for frame in frames):  # It only prints the error.
        return None
    if "CalledProcessError" in error[0] and any(_LAUNCHER_FILE.search(f.file) for f in frames):
        return None
    return kind_of(message, frames[-1].file) if frames else None


def _find(text: RankText) -> Iterator[Match]:
    view = text.spaced
    if not any(word in view.text for word in ("Error", "File ", "Fatal Python")):
        return
    frames: list[Frame] = []
    dump: Match | None = None
    raised: Match | None = None  # It is held back until the next token shows if it has a sequel.
    call_start, is_ignored, is_other_thread = 0, False, False
    for token in _TOKEN.finditer(view.text):
        if raised:
            conditions = raised.conditions | {HAS_SEQUEL} if token["sequel"] else raised.conditions
            yield raised._replace(conditions=conditions)
            raised = None
        if token["file"]:
            if not is_other_thread:
                frames.append(Frame(token["file"], int(token["line"]), token["function"]))
                del frames[:-_MAX_FRAMES]
            call_start = token.start()
        elif token["thread"]:
            is_other_thread = not token["thread"].startswith("Current")
        elif token["error"] and not dump:
            kind = _classify(view, token, call_start, frames)
            if kind and not is_ignored:
                function = tuple(frame.function for frame in frames[-1:])
                match = match_at(kind, view, token.start())
                match = match._replace(detail=token["error"], fields=function)
                raised = _with_stack(match, frames[::-1])
            frames, call_start, is_ignored = [], token.end(), False
        elif not token["error"]:
            if dump:
                yield _with_stack(dump, frames)
            dump = None
            if token["fatal"]:
                dump = match_at(FATAL_DUMP, view, token.start())._replace(detail=token["fatal"])
            is_ignored = token[0].startswith("Exception") or (
                is_ignored and not frames and not token["end"]
            )
            frames, call_start, is_other_thread = [], token.end(), False


_PHRASES = "most recent call|, line |Fatal Python error|Errno 12|os.fork(|fork_exec("
SIGNATURES = (Parser(_PHRASES.split("|"), _find),)
