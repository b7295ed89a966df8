"""Turns files into lines, each with the rank that wrote it. Knows no message of any program."""
