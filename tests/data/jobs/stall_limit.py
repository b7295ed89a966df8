"""Applies a job's short --stall-after limit only to the part of the job that a test is about.

On a loaded machine a healthy start-up, set-up collective or shutdown can take longer than the
limit. Importing this module lifts the limit. Call apply() on every rank, right after a collective.
"""

import ctypes
import os

_LIMIT = os.environ.get("FORKGUARD_STALL_AFTER", "off")


def _set_limit(seconds):
    if _LIMIT != "off":
        kills = os.environ.get("FORKGUARD_KILL_ON_STALL") == "1"
        ctypes.CDLL(None).forkguard_watch(1, ctypes.c_int64(int(float(seconds) * 1000)), kills)


def lift():
    _set_limit(3600)


def apply():
    _set_limit(_LIMIT)


lift()
