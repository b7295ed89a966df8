"""Releases that arm their handler only on an EFA device, played by a fake library."""

import pytest
from support import IMPORTABLE, LIBRARY_TEXT, PYTHON, place, python_on_glibc, where


@pytest.mark.parametrize(
    ("release", "cure", "non_cure"),
    [
        ("1.12.1", "abort at start instead", "FI_EFA_FORK_SAFE=1 needs"),
        ("1.13.0", "FI_EFA_FORK_SAFE=1", "after libfabric has started"),
        ("2.1.0", "FI_EFA_FORK_SAFE=1", "after libfabric has started"),
    ],
)
def test_cures_are_chosen_for_the_release(sandbox, fake_libfabric, release, cure, non_cure):
    job = sandbox.script("start_fabric(sys.argv[1])\nos.fork()")
    assert LIBRARY_TEXT in sandbox.guard(PYTHON, job, fake_libfabric(release)).stderr
    finding = sandbox.finding()
    assert f"libfabric {release} " in finding["evidence"][0]
    assert cure in " ".join(finding["fixes"])
    assert non_cure in " ".join(finding["no_help"])
    assert ("FI_EFA_FORK_SAFE" in " ".join(finding["fixes"])) == (release >= "1.13")


def test_a_renamed_library_is_asked_for_its_release(sandbox, fake_libfabric):
    renamed = sandbox.directory / "libvendor.so"
    renamed.write_bytes(fake_libfabric("1.14.1").read_bytes())
    sandbox.guard(PYTHON, sandbox.script("start_fabric(sys.argv[1])\nos.fork()"), renamed)
    assert sandbox.finding()["evidence"][0].startswith("libfabric 1.14 has")


def test_an_armed_handler_that_does_not_abort_is_safe(sandbox, fake_libfabric):
    job = sandbox.script("ctypes.CDLL(sys.argv[1]).arm_harmless_handler()\nreap(os.fork())")
    result = sandbox.guard(PYTHON, job, fake_libfabric("1.18.0"), mode="abort")
    assert (result.returncode, result.stdout, result.stderr) == (0, "harmless handler ran\n", "")


def test_a_handler_that_cannot_be_examined_is_unknown_and_not_refused(sandbox, fake_libfabric):
    job = sandbox.script("""
        import forkguard
        ctypes.CDLL(sys.argv[1]).arm_hanging_handler()
        os.environ["HANDLER_HANGS"] = "1"
        print(forkguard.check().verdict)
        del os.environ["HANDLER_HANGS"]
        reap(os.fork())
    """)
    result = sandbox.guard(PYTHON, job, fake_libfabric("1.10.1"), mode="raise")
    assert (result.returncode, result.stdout) == (0, "unknown\n")
    assert "cannot tell whether this fork will abort the job" in result.stderr
    assert (sandbox.finding()["severity"], sandbox.finding()["verdict"]) == ("warning", "unknown")


@pytest.mark.parametrize("glibc", ["2.17", "2.28"])
@pytest.mark.parametrize("way", ["run", "install first", "install late"])
@pytest.mark.glibcs
@pytest.mark.pythons
def test_old_glibcs(sandbox, build, fake_libfabric, glibc, way):
    interpreter, flags = python_on_glibc(build, glibc)
    library = fake_libfabric("1.13.0", *flags)
    job = sandbox.script(f"""
        import forkguard, pty
        libc = ctypes.CDLL(None)
        libc.gnu_get_libc_version.restype = ctypes.c_char_p
        print(libc.gnu_get_libc_version().decode())
        install = lambda: forkguard.install(mode="raise", out={str(sandbox.out)!r})
        install() if {way == "install first"} else None
        reap(pty.fork()[0])
        start_fabric({str(library)!r})
        install() if {way == "install late"} else None
        print(libc.fork())  # blame
    """)
    guard = sandbox.guarded("raise") if way == "run" else []
    result = sandbox.run(*guard, *interpreter, job, env=IMPORTABLE)
    assert (result.returncode, result.stdout.split()) == (0, [glibc, "-1"])
    assert where(sandbox.finding()) == place(job)
    safe = [fork["count"] for fork in sandbox.report()["forks"] if fork["verdict"] == "safe"]
    assert safe == ([] if way == "install late" else [1])
