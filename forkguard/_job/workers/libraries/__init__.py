"""Finds what the rank has changed in its libraries, and makes the same changes in a worker.

    snapshot.py   numbers every object that a library's module refers to, and stores its contents
    matching.py   pairs the rank's objects with those of modules that the server imported itself
    detector.py   says quickly which of those objects may have changed since
    changes.py    compares them, and applies the differences in the worker

contents.py reads and writes one object. native_settings.py copies what no Python object holds.
"""
