"""Turns the logs of a job into findings.

files > bytes > excerpts > lines > passage > sightings > suspects > explanation
"""
