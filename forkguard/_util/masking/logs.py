"""Masks the secrets in a line of a log.

Unlike source, a log line is quoted for its text, so only what looks like a secret is removed.
"""

from __future__ import annotations

import functools
import re
from typing import Iterator

from forkguard._util.masking.source import HARMLESS_WORD

_MASK = "***"

# "token" is not among these: parsers use the word too, so in prose it needs a stricter pattern.
_SECRET_NAME = r"""(?: secret | passw(?:or)?d | passphrase | credentials? | cookie | [a-z_-]token
    | (?:api|access|private|account|license)[ _-]?key | (?-i:_KEY|_PASS|_PWD|_AUTH) )"""
_NAME_END = r"(?![a-z])[\w-]{0,40}"
_NAME = rf"(?:{_SECRET_NAME}|token){_NAME_END}"
_QUOTE = r"""\\{0,3}["']"""
_WORD = r"""[^\s"',;&\\]+"""
_VALUE = rf"""(?:[(\[]?[bru]?(?P<quote>{_QUOTE}))?
    (?P<secret>(?(quote).+?(?=(?P=quote)|$)|{_WORD}))"""
_LOOKS_RANDOM = r"(?= (?=[\w+/=.-]{0,200}\d)[\w+/=.-]{6} | [\w+/=.-]{20} )"

_SECRETS = (
    # NAME=VALUE, "name": "value", password: value, --name value
    rf"{_NAME} (?: (?:{_QUOTE})?\s?= | {_QUOTE}\s?: ) \s? {_VALUE}",
    rf"{_SECRET_NAME}{_NAME_END} (?:\s(?:provided|given|is))? (?: :\s? | \s(?={_QUOTE}) ) {_VALUE}",
    rf"--[\w-]{{0,40}}?{_NAME}(?:{_QUOTE},)?\s+ {_VALUE}",
    rf"\b(?: (?:login|sshpass|mysql)\b.{{0,100}}?\s-p\s? | wandb\slogin\s(?!-) ) {_VALUE}",
    # "invalid token 'x'", and command lines quoted in other messages
    rf"""(?: {_NAME} (?:\s[a-z]{{1,12}}){{0,2}}? | \blogin | (?<![\w-])-p )
        (?:{_QUOTE},|:)?\s(?:{_QUOTE})? {_LOOKS_RANDOM} (?P<secret>{_WORD})""",
    rf"\s(?:-u|--user)\s[^\s:]{{1,200}}: (?P<secret>{_WORD})",
    rf"""\b(?: bearer | authorization(?:{_QUOTE})?:\s?(?:{_QUOTE})?[a-z]{{1,12}} )\s
        (?P<secret>{_WORD})""",
    # A URL's user and password, and each value of its query
    r"://(?P<secret> [^\s/@]{1,300} | [^\s/:@]{0,200}:(?!\d{1,5}/)[^\s@]{1,300} )@",
    rf"[?&][\w.%-]{{1,60}}= (?P<secret>{_WORD})",
    # Tokens with a well-known prefix, and JSON web tokens
    r"""\b(?-i: hf_ | gh[oprsu]_ | github_pat_ | glpat- | sk- | xox[a-z]- | AKIA | ASIA | AIza
        | nvapi- | wandb_v1_ | pypi- | dckr_pat_ | ya29\. | eyJ ) (?P<secret>[\w.-]{16,})""",
    r"-----BEGIN[ A-Z]{0,30}PRIVATE[ ]KEY----- (?P<secret>.+)",
    # Any word with 20 letters and digits mixed, unless it is a C++ symbol
    r"""(?<![\w+-]) (?!_Z) (?P<secret> (?:[a-z\d+]{0,19}[_-]){0,8}?
        (?=[a-z]{0,99}\d{1,99}[a-z]{1,99}\d) [a-z\d]{20}[\w+-]* )""",
)

# How subprocess and GitPython report a failed command. The program's name is not masked.
_COMMAND = rf"""(?x) (?: Command\s{_QUOTE}[(\[]? | cmdline:\s )
    (?:(?:{_QUOTE})?[\w./-]+(?![\w./=-]))?
    (?P<arguments>.*?) (?: {_QUOTE}\s(?:returned\snon-zero|died\swith|timed\sout) | $ )"""
_ARGUMENT = r"""[^\s"'\\,=()\[\]]+"""


def _command_arguments(line: str) -> Iterator[tuple[int, int]]:
    for command in re.finditer(_COMMAND, line):
        for word in re.compile(_ARGUMENT).finditer(line, *command.span("arguments")):
            if not re.fullmatch(HARMLESS_WORD, word[0]):
                yield word.span()


@functools.lru_cache(maxsize=64)
def _secret_spans(line: str) -> list[tuple[int, int]]:
    found = (match for pattern in _SECRETS for match in re.finditer(pattern, line, re.I | re.X))
    return sorted([*(match.span("secret") for match in found), *_command_arguments(line)])


def masked(line: str, start: int = 0, end: int | None = None) -> str:
    """Mask `line[start:end]`. The whole line is searched, since a secret's name may be cut off."""
    shown, at = line[:end], start
    parts: list[str] = []
    for first, last in _secret_spans(line):
        if last > at and first < len(shown):
            if first >= at or not parts:
                parts += [shown[at:first], _MASK]
            at = last
    return "".join([*parts, shown[at:]])
