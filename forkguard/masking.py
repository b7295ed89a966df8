"""Hides secrets in a line that a report quotes: people attach reports to public bug reports.

csrc/stacks/secrets.c does the like for the line of source in a record.
"""

from __future__ import annotations

import re

_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|(?:api|access|private|secret)[_-]?key|credentials?)"
)
_VALUE = r"""(?:"[^"]*"?|'[^']*'?|[^\s"',;&]+)"""
_SECRETS = (
    rf"""({_NAME}["']?\s?(?:=|:\s?)\s?){_VALUE}""",
    rf"""(--?[\w-]{{0,40}}{_NAME}["']?,?\s+){_VALUE}""",
    r"""(\b(?:bearer|authorization["']?:\s?["']?(?!bearer)\w+)\s)[^\s"']+""",
    r"(://[^\s/:@]{1,200}:)[^\s/@]{1,200}(?=@)",
    r"\b((?-i:hf_|ghp_|github_pat_|glpat-|sk-|xox[bp]-|AKIA))[\w-]{16,}",
)


def masked(line: str) -> str:
    for pattern in _SECRETS:
        line = re.sub(pattern, r"\1***", line, flags=re.I)
    return line
