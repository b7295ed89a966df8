"""Copies objects to a worker as a fork would, including those that pickle refuses or alters.

pickler.py chooses a reducer for each object. The other files hold the reducers.
"""
