"""doctor's answer for a terminal. It ends with the verdict and the lines to export."""

from __future__ import annotations

from typing import Iterator, Sequence

from forkguard._util.text import counted, ranks_phrase
from forkguard.diagnosis.host import judge
from forkguard.diagnosis.host.model import Device, Diagnosis, Examination, Group, Trial
from forkguard.render.layout import advice_lines, join
from forkguard.render.shell import cure_lines

_LISTED_HOSTS = 4
_LIBRARIES = {
    "mpi": ("MPI", "transports"),
    "nccl-plugin": ("NCCL plugin", ""),
    "libfabric": ("libfabric", "providers"),
    "libibverbs": ("libibverbs", "registered with"),
    "device": ("device", ""),
}
_SOURCES = {
    "preload": "LD_PRELOAD",
    "library-path": "LD_LIBRARY_PATH",
    "system": "the system's",
    "python": "the Python environment's",
    "wheel": "bundled in a wheel",
    "mpirun": "beside mpirun",
    "mpi": "loaded by MPI",
    "libfabric": "loaded by libfabric",
    "nccl-plugin": "loaded by the NCCL plugin",
    "device": "opened directly",
}
_MEANINGS = {
    "safe": "A fork does no harm",
    "child-may-crash": "The child of a fork may crash",
    "unknown": "doctor cannot tell what a fork would do",
    "unsafe": "A fork may corrupt registered memory",
    "will-abort": "A fork will abort the job",
}


def _who(hosts: Sequence[str], ranks: Sequence[int]) -> str:
    rest = len(hosts) - _LISTED_HOSTS
    names = ", ".join(hosts[:_LISTED_HOSTS]) + (f" and {rest:,} more" if rest > 0 else "")
    return f"{names}, {ranks_phrase(ranks)}" if ranks else names


def _kernel(examination: Examination) -> str:
    abilities = {True: ", with copy-on-fork", False: ", without copy-on-fork", None: ""}
    ability = abilities[judge.copy_on_fork(examination.trials)]
    if judge.is_copy_on_fork_unknown(examination.trials):
        ability = ", perhaps without copy-on-fork"
    pages = "; huge pages are reserved" if examination.machine.has_huge_pages else ""
    return f"{examination.machine.kernel}{ability}{pages}"


def _device(device: Device) -> str:
    details = ", ".join(filter(None, [device.driver, "" if device.is_usable else "no device node"]))
    return f"{device.name} ({details})" if details else device.name


def _trial(trial: Trial) -> Iterator[str]:
    name, path, source = trial.library
    if not trial.with_huge_page:
        version = f"rdma-core {trial.version}" if name == "libibverbs" else trial.version
        yield f"{version}  " * bool(trial.version) + f"{path} ({_SOURCES[source]})"
        if trial.started and name != "device":
            yield f"  {_LIBRARIES[name][1]}: {', '.join(trial.started)}"
    verdict = judge.verdict_of(trial) or "not tried"
    case = " on a huge page" if trial.with_huge_page else ""
    aside = " if started" if not trial.is_counted and trial.outcome == "aborted" else ""
    yield f"  {verdict}{case}{aside}: {judge.basis(trial)}"


def _variables(examination: Examination) -> Iterator[str]:
    remarks = {remark.name: remark for remark in examination.remarks}
    for name, value in examination.environment.items():
        yield f"{name}={value}"
        if name in remarks:
            yield f"  {remarks[name].effect}: {remarks[name].why}"


def _rows(examination: Examination) -> dict[str, list[str]]:
    python = examination.python
    packages = f" (with {', '.join(python.packages)})" if python.packages else ""
    rows = {
        "kernel": [_kernel(examination)],
        "devices": [", ".join(map(_device, examination.machine.devices)) or "no RDMA device"],
        "Python": [f"{python.version}  {python.path}{packages}"],
    }
    for name, (label, _) in _LIBRARIES.items():
        trials = [trial for trial in examination.trials if trial.library.name == name]
        trials.sort(key=lambda trial: trial.with_huge_page)
        if trials or name not in ("nccl-plugin", "device"):
            rows[label] = [line for trial in trials for line in _trial(trial)] or ["none found"]
    rows["variables"] = list(_variables(examination)) or ["none that bear on a fork"]
    return rows


def _table(rows: dict[str, list[str]]) -> Iterator[str]:
    for label, lines in rows.items():
        for position, line in enumerate(lines):
            yield f"  {'' if position else label:<12}{line}"


def _hosts(groups: Sequence[Group]) -> Iterator[str]:
    usual = _rows(groups[0].examination)
    alike = f"{counted(len(groups[0].hosts), 'host')} alike: " if groups[0].hosts[1:] else "Host "
    yield alike + _who(groups[0].hosts, groups[0].ranks)
    yield from _table(usual)
    for group in groups[1:]:
        rows = {**{label: ["none found"] for label in usual}, **_rows(group.examination)}
        yield ""
        yield f"Differs: {_who(group.hosts, group.ranks)}"
        yield from _table({label: row for label, row in rows.items() if row != usual.get(label)})


def _conclusion(group: Group, place: str) -> Iterator[str]:
    cure = group.examination.cure
    yield from (f"note: {caution}" for caution in (cure.cautions if cure else ()))
    yield f"Verdict: {group.verdict}. {_MEANINGS[group.verdict]} {place}."
    if cure:
        yield f"With these lines in the job's script, the same trials came out {cure.verdict}:"
        yield from (f"  {line}" for line in cure_lines(cure))
    elif group.verdict not in ("safe", "unknown"):
        yield "doctor found no variable that cures it: see the fixes above."


def _lines(diagnosis: Diagnosis) -> Iterator[str]:
    groups = diagnosis.groups
    yield from _hosts(groups)
    for finding, hosts in diagnosis.findings:
        extent = f"; {_who(hosts, finding.ranks)}" if finding.ranks else ""
        yield ""
        yield f"{finding.severity}: {finding.title} ({finding.problem}{extent})"
        yield from advice_lines(finding.advice)
    yield ""
    for note in dict.fromkeys(note for group in groups for note in group.notes):
        having = [group for group in groups if note in group.notes]
        ranks = [rank for group in having for rank in group.ranks]
        yield f"note: {note}" + (f" ({ranks_phrase(ranks)})" if len(having) < len(groups) else "")
    yield from (f"note: {note}" for note in diagnosis.notes)

    troubled = [group for group in groups if group.verdict != "safe"]
    if len(groups) > 1 and troubled:
        for group in sorted(troubled, key=lambda group: group.verdict == diagnosis.verdict):
            yield from _conclusion(group, f"on {_who(group.hosts, group.ranks)}")
    else:
        is_one_host = len({host for group in groups for host in group.hosts}) == 1
        yield from _conclusion(groups[0], "on this host" if is_one_host else "on these hosts")


def render(diagnosis: Diagnosis) -> str:
    return join(_lines(diagnosis))
