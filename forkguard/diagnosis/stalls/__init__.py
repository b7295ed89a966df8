"""Finds the ranks that a hung job is waiting for.

episodes.py groups the watchdogs' dumps by stall, blame.py finds the missing ranks, states.py says
what happened to each, and wording.py builds the finding. monitor.py and snapshot.py do that for a
running job, which they reach through control_files.py.
"""
