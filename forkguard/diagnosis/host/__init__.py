"""Finds out before a job what a fork would do on this host."""
