"""The state of the process as a whole: its attributes, modules, fork hooks and locks."""
