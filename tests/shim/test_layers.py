"""The check of the C layers, which scripts/lint runs, catches each kind of violation."""

import pytest
from support import PYTHON, REPOSITORY

SOURCES = {
    "base/text.h": "int text(void);",
    "base/text.c": '#include "base/text.h"\nint text(void) { return 0; }',
    "verdict/hazard.h": '#include "base/text.h"',
    "hooks/wrappers.h": '#include "verdict/hazard.h"',
    "hooks/wrappers.c": '#include "hooks/wrappers.h"\nint fork(void) { return text(); }',
}


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("stalls/new.c", '#include "base/text.h"\nint new(void) { return text(); }', None),
        (
            "base/new.h",
            '#include "hooks/wrappers.h"',
            "includes hooks/wrappers.h, which is outside",
        ),
        (
            "stalls/new.h",
            '#include "verdict/hazard.h"',
            "includes verdict/hazard.h, which is outside",
        ),
        ("base/new.h", '#include "text.h"', "includes text.h without its folder"),
        ("base/new.h", '#include "base/../hooks/wrappers.h"', "includes base/../hooks/wrappers.h"),
        (
            "base/new.c",
            "#include <unistd.h>\nint new(void) { return fork(); }",
            "uses fork from hooks/",
        ),
        ("extras/new.h", "", "is in no layer"),
    ],
    ids=["downward", "upward", "sideways", "no folder", "parent folder", "symbol", "new folder"],
)
def test_a_new_file(sandbox, name, source, complaint):
    for path, text in {**SOURCES, name: source}.items():
        sandbox.write(f"csrc/{path}", text)
    result = sandbox.run(PYTHON, REPOSITORY / "scripts/check_layers.py", "csrc")
    assert result.returncode == len(result.stderr.splitlines()) == (1 if complaint else 0)
    assert result.stderr.startswith(f"{name} {complaint}" if complaint else "")
