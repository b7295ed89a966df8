"""Reads Python's tracebacks and faulthandler's dumps."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from forkguard.diagnosis.logs.passage import Passage, View, squeezed
from forkguard.diagnosis.logs.sightings import Sighting, sight
from forkguard.records.sites import Frame

PHRASES = (
    "most recent call",
    ", line ",
    "Fatal Python error",
    "Errno 12",
    "os.fork(",
    "fork_exec(",
)

_TOKEN = re.compile(
    r"""(?P<end>\0) | (?P<start>Traceback\s\(most\srecent|Exception\signored\sin)
    | Fatal\sPython\serror:\s(?P<fatal>\w+) | (?P<thread>(?:Current\st|T)hread\s0x)
    | File\s+"(?P<file>[^"\0]{1,1000})",\s+line\s+(?P<line>\d{1,9}),?\s+in\s+(?P<function>[\w<>.]+)
    | (?<![\w.])(?P<error>(?:\w{1,40}\.){0,8}(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt))
      (?::(?=\s)|$)""",
    re.X | re.M,
)
_LIBRARY = re.compile(r"/(?:site|dist)-packages/")
_TEST = re.compile(r"/tests/|(?:_test|/conftest|/tests)\.py$")
_STANDARD = re.compile(r"^<|/lib(?:64)?/python[\d.]+t?/(?!(?:site|dist)-packages/)|forkguard/_job/")
_FRAMEWORK = re.compile(
    r"-packages/(?:torch\w*|horovod|mpi4py|tensorflow\w*|keras|(?:pytorch_)?lightning\w*|joblib"
    r"|loky|multiprocess|pathos|billiard|datasets|transformers|accelerate|deepspeed|tqdm|numpy"
    r"|pandas|ray|dask|distributed|hydra|click|forkguard)/"
)
_FORK_CALL = re.compile(
    r"\bfork(?:pty)?\(|fork_exec\(|in_execute_child|popen_fork\.py|inspawnv_passfds|os\.fork"
)
_NO_MEMORY = re.compile(r"\[Errno12\]|Cannotallocatememory")
# These repeat another process's end, or say that this one was told to stop.
_ECHO = re.compile(
    r"KeyboardInterrupt|SignalException|ChildFailedError|ProcessExitedException|BrokenPipe"
    r"|HorovodInternalError|Horovod(?:detected|hasbeenshut)|mpirunfailed|by(?:remote)?peer"
    r"|remoteprocessexited|signal:(?:Terminated|Segmentation)|exitedunexpectedly|BrokenProcessPool"
)
_MOST_FRAMES = 200


def _is_test(file: str) -> bool:
    """As in csrc/stacks/python/authorship.c."""
    installed = "/" + _LIBRARY.split(file)[-1]
    is_named_so = installed.rpartition("/")[2].startswith("test_") and not _FRAMEWORK.search(file)
    return is_named_so or bool(_TEST.search(installed))


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """Choose among frames that are listed innermost first."""
    candidates = [frame for frame in frames if not _STANDARD.search(frame.file)]
    own = [frame for frame in candidates if not _LIBRARY.search(frame.file) or _is_test(frame.file)]
    # A console script is no code of the user's, though it lies outside site-packages.
    own = [frame for frame in own if not re.search(r"/bin/[\w-]+$", frame.file)]
    installed = [
        frame
        for frame in candidates
        if _LIBRARY.search(frame.file) and not _FRAMEWORK.search(frame.file)
    ]
    return next(iter(own + installed), None)


def _route(frames: Sequence[Frame]) -> frozenset[str]:
    files = " ".join(frame.file for frame in frames)
    if "data/dataloader.py" in files:
        return frozenset({"data-loader", "workers"})
    if "/subprocess.py" in files or "popen_spawn" in files:
        return frozenset({"subprocess"})
    return frozenset({"workers"} if re.search(r"/multiprocess(ing)?/", files) else ())


def _kind(call: str, message: str) -> str:
    if _NO_MEMORY.search(message) and message.startswith("OSError") and _FORK_CALL.search(call):
        return "fork-enomem"
    if "UnsafeForkError" in message:
        return "refusal"
    if "DataLoaderworker" in message and _ECHO.search(message):
        return "worker-traceback"
    return "echo" if _ECHO.search(message) else "exception"


def _with_stack(seen: Sighting, frames: Sequence[Frame]) -> Sighting:
    return seen._replace(where=users_frame(frames), conditions=_route(frames))


def _kind_at(view: View, error: re.Match[str], call_start: int) -> str:
    message = view.text[error.start() : error.end() + 300].partition("\0")[0]
    call = squeezed(view.text[max(call_start, error.start() - 2000) : error.start()])
    return _kind(call, squeezed("".join(message.split("\n")[:2])))


def find(passage: Passage, file: str) -> Iterator[Sighting]:
    view = passage.spaced
    if "Error" not in view.text and "File " not in view.text:
        return
    frames: list[Frame] = []
    dump: Sighting | None = None
    call_start, is_ignored, is_other_thread = 0, False, False
    for token in _TOKEN.finditer(view.text):
        if token["file"]:
            if not is_other_thread:
                frames.append(Frame(token["file"], int(token["line"]), token["function"]))
                del frames[:-_MOST_FRAMES]
            call_start = token.start()
        elif token["thread"]:
            is_other_thread = not token["thread"].startswith("Current")
        elif token["error"] and not dump:
            kind = _kind_at(view, token, call_start)
            if (frames or kind == "fork-enomem") and not is_ignored:
                seen = sight(kind, view, token.start(), file)._replace(detail=token["error"])
                yield _with_stack(seen, frames[::-1])
            frames, call_start, is_ignored = [], token.end(), False
        elif not token["error"]:
            if dump:
                yield _with_stack(dump, frames)
            dump = None
            if token["fatal"]:
                dump = sight("dump", view, token.start(), file)._replace(detail=token["fatal"])
            is_ignored = "ignored" in token[0] or (is_ignored and not frames and not token["end"])
            frames, call_start, is_other_thread = [], token.end(), False
