"""Reads a run's records while they are being written, as `tail -f` does."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time

from forkguard.records import reader
from forkguard.records.reader import RecordFile, bounded_lines, is_untrusted, open_nonblocking
from forkguard.records.runs import Run, names, user_directories

# Bound now, because the pytest plugin calls this module while a test may have them mocked.
_open, _stat, _loads, _monotonic = open, os.stat, json.loads, time.monotonic


def _regular_size(path: str) -> int | None:
    """Return None unless the path is a regular file."""
    try:
        status = _stat(path)
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


class FileFollower:
    def __init__(self, path: str, *, from_end: bool = False) -> None:
        self.file = RecordFile(path)
        self._offset = (_regular_size(path) or 0) if from_end else 0

    def has_grown(self) -> bool:
        """Cheaper than read(), but may be out of date: NFS refreshes its cached size on open."""
        return (_regular_size(self.file.path) or 0) > self._offset

    def read(self) -> None:
        """Add the new lines to `file`. Damaged lines are skipped; the final report counts them."""
        with contextlib.suppress(OSError), _open(
            self.file.path, "rb", opener=open_nonblocking
        ) as file:
            file.seek(self._offset)
            for line in bounded_lines(file):
                if not line.endswith(b"\n") and len(line) < reader.LONGEST_LINE:
                    break  # It is still being written.
                with contextlib.suppress(ValueError, RecursionError):
                    self.file.add(_loads(line))
                self._offset = file.tell()


class DirectoryFollower:
    """Finds a run's new files.

    The directory may hold very many old files, so it is listed only when its mtime changes.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._seen: set[str] = set()
        self._user_directories: list[DirectoryFollower] = []
        self._mtime_ns = 0
        # An mtime has limited resolution, so until this time a change may leave it the same.
        self._settles_at = 0.0
        self._is_settled = False

    def is_unchanged(self) -> bool:
        """A quick check that new_files() would find nothing."""
        try:
            is_same = self._is_settled and _stat(self._run.directory).st_mtime_ns == self._mtime_ns
        except OSError:
            return False
        return is_same and not self._user_directories

    def _may_have_changed(self) -> bool:
        mtime_ns, now = _stat(self._run.directory).st_mtime_ns, _monotonic()
        if mtime_ns != self._mtime_ns:
            has_fine_clock = mtime_ns % 1_000_000_000
            self._mtime_ns, self._settles_at = mtime_ns, now + (0.05 if has_fine_clock else 2.5)
        elif self._is_settled:
            return False
        self._is_settled = now >= self._settles_at
        return True

    def _list(self) -> list[FileFollower]:
        run, found = self._run, []
        for name in sorted(names.of_run(run.directory, run.id, run.joined), key=lambda n: n.text):
            if name.text in self._seen:
                continue
            self._seen.add(name.text)
            path = f"{run.directory}/{name.text}"
            if is_untrusted(path):
                continue
            is_records = name.extension == "jsonl" and name.pid is not None
            if is_records and _regular_size(path) is not None:
                found.append(FileFollower(path))
            elif name.user is not None and user_directories.is_here(name):
                user_directory = user_directories.path_of(name)
                if user_directory != run.directory:
                    self._user_directories.append(
                        DirectoryFollower(run._replace(directory=user_directory))
                    )
        return found

    def new_files(self) -> list[FileFollower]:
        """Raise OSError if the run's directory cannot be read."""
        found = self._list() if self._may_have_changed() else []
        for follower in self._user_directories:
            with contextlib.suppress(OSError):
                found += follower.new_files()
        return found
