import os
from pathlib import Path

import pytest

from forkguard import SettingError
from forkguard.config import settings


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/deep").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project/deep")
    monkeypatch.setattr(settings, "SITE_FILE", str(tmp_path / "site.toml"))
    return tmp_path / "project/pyproject.toml"


def test_precedence(tmp_path, project, monkeypatch):
    assert settings.resolve({}).mode == "log"
    (tmp_path / "site.toml").write_text('mode = "abort"\nquiet = true\n')
    assert settings.resolve({}).mode == "abort"
    project.write_text('[tool.forkguard]\nmode = "raise"\nfail-on = "warning"\n')
    assert settings.resolve({}).mode == "raise"
    monkeypatch.setenv("FORKGUARD_MODE", "abort")
    assert settings.resolve({"mode": None}).mode == "abort"
    chosen = settings.resolve({"mode": "log"})
    assert (chosen.mode, chosen.fail_on, chosen.quiet) == ("log", "warning", True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_path_starts_at_its_file_however_that_was_saved(project, encoding):
    project.write_bytes('[tool.forkguard]\r\nout = "récords"\r\n'.encode(encoding))
    assert settings.resolve({}).out == str(project.parent / "récords")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tool.forkguard]\nmod = "log"', "the key 'mod' is unknown: did you mean mode?"),
        ("[tool.forkguard]\nmode = 3", "mode: 3 is unknown"),
        ("[tool.forkguard]\nout = []", "out: [] is not a path"),
        ("[tool]\nforkguard = 1", "must be a table"),
        ("[tool.forkguard\n", "not valid TOML"),
        ('[project]\r[tool.forkguard]\rmode = "raise"\r', "not valid TOML"),
        ("[tool]\nother = 1\nforkguard.mode = raise", "not valid TOML"),
    ],
)
def test_a_bad_file_is_named_with_its_key(project, text, message):
    project.write_text(text)
    with pytest.raises(SettingError) as caught:
        settings.resolve({})
    assert str(caught.value).startswith(f"{project}: ")
    assert message in str(caught.value)


FOREIGN = {
    "broken": "[tool.other\n",
    "newer TOML": '[project]\ndependencies = ["forkguard"]\nlicense = {\n  text = "MIT",\n}\n',
    "large": '[project]\nname = "uses-forkguard"\n' + "# pinned\n" * 130_000,
    "template": '[tool.poetry.dependencies]\nforkguard = "*"\npython = {{ version }}\n',
    "commented": "# [tool.forkguard]\n[tool.forkguard-extras]\n<<<<<<< HEAD\n",
}


@pytest.mark.parametrize("text", FOREIGN.values(), ids=FOREIGN)
def test_an_error_outside_our_table_is_ignored(project, text):
    project.write_text(text)
    assert settings.resolve({}) == settings.Settings()
    project.write_text(f'{text}[ tool."forkguard" ]\nallow = [\n"a",\n]\n{text}')
    assert settings.resolve({}).allow == ("a",)


def test_an_error_in_our_table_has_the_right_line(project):
    project.write_text("[tool.other\n\n[tool.forkguard]\nmode = raise\n")
    with pytest.raises(SettingError, match="line 4"):
        settings.resolve({})


@pytest.mark.parametrize("kind", ["directory", "pipe", "loop", "unreadable", "huge", "binary"])
def test_the_search_goes_on_past_a_file_that_cannot_be_read(project, kind):
    project.write_text('[tool.forkguard]\nmode = "raise"')
    nearer = Path("pyproject.toml")
    {
        "directory": nearer.mkdir,
        "pipe": lambda: os.mkfifo(nearer),
        "loop": lambda: nearer.symlink_to(nearer),
        "unreadable": lambda: nearer.symlink_to("/proc/self/mem"),  # even for root
        "huge": lambda: (nearer.touch(), os.truncate(nearer, 1 << 40)),
        "binary": lambda: nearer.write_bytes(bytes(range(256)) + b"forkguard"),
    }[kind]()
    assert settings.resolve({}).mode == "raise"


@pytest.mark.parametrize(
    "text",
    [
        'tool.forkguard.mode = "raise"',
        '[tool]\nforkguard = { mode = "raise" }',
        '[tool]\n"forkguard".mode = "raise"',
        'tool = { other = 1, forkguard = { mode = "raise" } }',
    ],
)
def test_every_spelling_of_our_table(project, text):
    project.write_text(text)
    assert settings.resolve({}).mode == "raise"


@pytest.fixture(params=["file", "variable", "flag"])
def out_from(request, project, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/$me")
    monkeypatch.setenv("EMPTY", "")

    def resolve(text):
        if request.param == "file":
            project.write_text(f"[tool.forkguard]\nout = '{text}'")
        elif request.param == "variable":
            monkeypatch.setenv("FORKGUARD_OUT", text)
        return settings.resolve({"out": text if request.param == "flag" else None}).out

    return resolve


@pytest.mark.parametrize(
    ("text", "path"),
    [("$SCRATCH/a", "/scratch/$me/a"), ("/${SCRATCH}2", "//scratch/$me2"), ("/a$$b$", "/a$b$")],
)
def test_a_variable_in_a_path_is_expanded(out_from, text, path):
    assert out_from(text) == path


@pytest.mark.parametrize("text", ["$UNSET/a", "/a/$EMPTY", "${SCRATCH:-/tmp}", "${SCRATCH"])
def test_what_cannot_be_expanded_is_refused(out_from, text):
    with pytest.raises(SettingError, match=r"\$\{?(UNSET|EMPTY|SCRATCH)"):
        out_from(text)


def test_a_path_that_has_been_expanded_keeps_its_dollar_sign(tmp_path, monkeypatch):
    (tmp_path / "$HOME").mkdir()
    monkeypatch.setenv("FORKGUARD_OUT", f"{tmp_path}/$HOME/records")
    assert settings.resolve({}).out == f"{tmp_path}/$HOME/records"
