import pytest

from forkguard import SettingError, settings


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
    ],
)
def test_a_bad_file_is_named_with_its_key(project, text, message):
    project.write_text(text)
    with pytest.raises(SettingError) as caught:
        settings.resolve({})
    assert str(caught.value).startswith(f"{project}: ")
    assert message in str(caught.value)


def test_a_broken_file_that_is_not_about_us_is_left_alone(project):
    project.write_text("[tool.other\n")
    assert settings.resolve({}) == settings.Settings()
