"""Runs CPython's test_subprocess where every fork would abort, so that each one is redirected."""

import ctypes
import json
import subprocess
import sys
import unittest

import forkguard

forkguard.install(mode="fix")
providers = ctypes.byref(ctypes.c_void_p())
ctypes.CDLL("libfabric.so.1").fi_getinfo(0x10005, None, None, ctypes.c_uint64(0), None, providers)
subprocess._USE_VFORK = False  # From 3.10 Python would not fork by itself.

suite = unittest.defaultTestLoader.loadTestsFromName("test.test_subprocess")
result = unittest.TextTestRunner(stream=sys.stderr).run(suite)
with open(sys.argv[1], "w") as summary:
    outcome = {
        "ran": result.testsRun - len(result.skipped),
        "failed": sorted(
            test.id().rpartition(".")[2] for test, _ in result.failures + result.errors
        ),
        "spawned": sum(event.count for event in forkguard.events() if event.action == "spawned"),
    }
    json.dump(outcome, summary)
