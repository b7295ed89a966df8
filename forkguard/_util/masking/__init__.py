"""Keeps secrets out of what forkguard quotes: people attach its output to public bug reports."""
