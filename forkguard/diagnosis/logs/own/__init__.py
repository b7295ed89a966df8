"""Reads forkguard's own output by its tags, labels and data lines, and never by its sentences."""
