"""Compares the ranks' logs of calls, in time linear in the number of ranks.

groups.py says who belongs to each group, divergence.py finds the first call at which the ranks
differ, and messages.py pairs sends with receives. mismatches.py and stragglers.py report on jobs
that did not hang; ../stalls/ uses the rest for those that did.
"""
