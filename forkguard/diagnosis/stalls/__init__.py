"""Finds the ranks that a job waits for.

dumps.py reads what the watchdogs wrote, episodes.py sorts it by stall, blame.py names the missing
ranks, states.py says what became of each, and wording.py makes the finding. live.py reaches a job
that is running.
"""
