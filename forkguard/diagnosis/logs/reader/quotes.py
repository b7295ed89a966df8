"""A line of a log as it is shown: shortened, and with its secrets masked."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from forkguard._util.masking.logs import masked

QUOTE_LENGTH = 200


@dataclass(frozen=True, order=True)
class Quote:
    """Masking is slow and few quotes are shown, so `text` is made on demand."""

    file: str
    line: int
    _body: str = field(default="", repr=False)
    _offset: int = 0  # of the message in a long line, in characters that are not white space

    @property
    def text(self) -> str:
        body = self._body
        if len(body) <= QUOTE_LENGTH:
            return masked(body).strip()
        columns = (column for column, character in enumerate(body) if not character.isspace())
        column = next(itertools.islice(columns, self._offset, None), len(body))
        start = max(0, column - QUOTE_LENGTH // 5)
        end = start + QUOTE_LENGTH
        return "..." * (start > 0) + masked(body, start, end).strip() + "..." * (end < len(body))

    def _asdict(self) -> dict[str, object]:
        return {"file": self.file, "line": self.line, "text": self.text}
