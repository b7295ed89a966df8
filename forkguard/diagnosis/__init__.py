"""Turns records, logs (logs/) and probes of this host (host/) into findings."""
