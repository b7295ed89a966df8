"""Finds the ranks that a hung job is waiting for.

episodes.py groups the watchdogs' dumps by stall, blame.py finds the ranks to blame in
wait_graph.py, states.py says what happened to each, and wording.py builds the finding; idle.py does
if nobody waits. monitor.py and snapshot.py reach a running job through control_files.py.
"""
