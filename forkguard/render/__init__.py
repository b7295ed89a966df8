"""Turns results into output.

SUBJECT_text.py and SUBJECT_json.py serve one command each. The formats for CI systems are in ci/,
and the HTML page is in html/. formats.py lists the formats of `report` and `explain`.
"""
