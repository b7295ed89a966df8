"""Starts a command under the shim."""
