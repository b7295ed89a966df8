"""Turns the logs of a job into findings.

files > bytes > excerpts > lines > passage > sightings > suspects > explanation
bytes > pieces > timeline > own_stalls > suspects, for what the watchdogs printed
"""
