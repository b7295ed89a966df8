"""`forkguard doctor`: finds out before a job what a fork would do on this host.

check.py runs a probe (probe.py) for each library that libraries.py finds, and verdicts.py
interprets the results. Under a launcher, gather.py and merge.py combine the hosts.
"""
