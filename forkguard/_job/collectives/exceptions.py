"""Records the exception that ends a rank, which may then wait for the others as it shuts down."""

from __future__ import annotations

import sys
import traceback

from forkguard._job.collectives.recorder import shim
from forkguard._util.masking.logs import masked

_LONGEST_SUMMARY = 200


def record(error: BaseException) -> None:
    first_line = str(error).partition("\n")[0]
    summary = f"{type(error).__name__}: {masked(first_line, 0, _LONGEST_SUMMARY)}".rstrip(": ")
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    encoding = sys.getfilesystemencoding(), "backslashreplace"
    for takes_any_file in (False, True):  # The user's innermost line, or else the innermost.
        for frame, line in frames:
            texts = summary, frame.f_code.co_filename, frame.f_code.co_name
            text, file, function = (each.encode(*encoding) for each in texts)
            if shim.forkguard_note_exception(text, file, line or 0, function, takes_any_file):
                return
