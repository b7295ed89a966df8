"""doctor's report for a terminal. It ends with the verdict and the lines to export."""

from __future__ import annotations

from typing import Iterator, Sequence

from forkguard._util.text import counted, ranks_phrase
from forkguard.diagnosis.host import verdicts
from forkguard.diagnosis.host.model import Device, DoctorReport, HostCheck, HostGroup, Probe
from forkguard.render.layout import advice_lines, join, labelled
from forkguard.render.shell import assignment

_LISTED_HOSTS = 4
_LABEL_WIDTH = 12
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


def _hosts_phrase(hosts: Sequence[str], ranks: Sequence[int]) -> str:
    rest = len(hosts) - _LISTED_HOSTS
    names = ", ".join(hosts[:_LISTED_HOSTS]) + (f" and {rest:,} more" if rest > 0 else "")
    return f"{names}, {ranks_phrase(ranks)}" if ranks else names


def _kernel(check: HostCheck) -> str:
    abilities = {True: ", with copy-on-fork", False: ", without copy-on-fork", None: ""}
    ability = abilities[verdicts.copy_on_fork(check.probes)]
    if verdicts.is_copy_on_fork_unknown(check.probes):
        ability = ", perhaps without copy-on-fork"
    pages = "; huge pages are reserved" if check.machine.has_huge_pages else ""
    return f"{check.machine.kernel}{ability}{pages}"


def _device(device: Device) -> str:
    details = ", ".join(filter(None, [device.driver, "" if device.is_usable else "no device node"]))
    return f"{device.name} ({details})" if details else device.name


def _probe(probe: Probe) -> Iterator[str]:
    name, path, source = probe.library
    if not probe.with_huge_page:
        version = f"rdma-core {probe.version}" if name == "libibverbs" else probe.version
        yield f"{version}  " * bool(probe.version) + f"{path} ({_SOURCES[source]})"
        if probe.started and name != "device":
            yield f"  {_LIBRARIES[name][1]}: {', '.join(probe.started)}"
    verdict = verdicts.verdict_of(probe) or "not tried"
    case = " on a huge page" if probe.with_huge_page else ""
    condition = " if started" if not probe.is_counted and probe.outcome == "aborted" else ""
    yield f"  {verdict}{case}{condition}: {verdicts.basis(probe)}"


def _variables(check: HostCheck) -> Iterator[str]:
    remarks = {remark.name: remark for remark in check.remarks}
    for name, value in check.environment.items():
        yield f"{name}={value}"
        if name in remarks:
            yield f"  {remarks[name].effect}: {remarks[name].why}"


def _rows(check: HostCheck) -> dict[str, list[str]]:
    python = check.python
    packages = f" (with {', '.join(python.packages)})" if python.packages else ""
    rows = {
        "kernel": [_kernel(check)],
        "devices": [", ".join(map(_device, check.machine.devices)) or "no RDMA device"],
        "Python": [f"{python.version}  {python.path}{packages}"],
    }
    for name, (label, _) in _LIBRARIES.items():
        probes = [probe for probe in check.probes if probe.library.name == name]
        probes.sort(key=lambda probe: probe.with_huge_page)
        if probes or name not in ("nccl-plugin", "device"):
            rows[label] = [line for probe in probes for line in _probe(probe)] or ["none found"]
    rows["variables"] = list(_variables(check)) or ["none that affect a fork"]
    return rows


def _hosts(groups: Sequence[HostGroup]) -> Iterator[str]:
    common = _rows(groups[0].check)
    alike = f"{counted(len(groups[0].hosts), 'host')} alike: " if groups[0].hosts[1:] else "Host "
    yield alike + _hosts_phrase(groups[0].hosts, groups[0].ranks)
    for label, row in common.items():
        yield from labelled(label, row, _LABEL_WIDTH)
    for group in groups[1:]:
        rows = {**{label: ["none found"] for label in common}, **_rows(group.check)}
        yield ""
        yield f"Differs: {_hosts_phrase(group.hosts, group.ranks)}"
        for label, row in rows.items():
            yield from labelled(label, row if row != common.get(label) else [], _LABEL_WIDTH)


def _conclusion(group: HostGroup, place: str) -> Iterator[str]:
    cure = group.check.cure
    yield from (f"note: {caution}" for caution in (cure.cautions if cure else ()))
    yield f"Verdict: {group.verdict}. {_MEANINGS[group.verdict]} {place}."
    if cure:
        yield f"Add these lines to the job's script. With them, doctor's verdict is {cure.verdict}:"
        yield from (f"  {assignment(*change)}" for change in cure.changes)
    elif group.verdict not in ("safe", "unknown"):
        yield "doctor found no variable that cures it: see the fixes above."


def _lines(report: DoctorReport) -> Iterator[str]:
    groups = report.groups
    yield from _hosts(groups)
    for finding, hosts in report.findings:
        extent = f"; {_hosts_phrase(hosts, finding.ranks)}" if finding.ranks else ""
        yield ""
        yield f"{finding.severity}: {finding.title} ({finding.problem}{extent})"
        yield from advice_lines(finding.advice)
    yield ""
    for note in dict.fromkeys(note for group in groups for note in group.notes):
        affected = [group for group in groups if note in group.notes]
        ranks = [rank for group in affected for rank in group.ranks]
        yield f"note: {note}" + (f" ({ranks_phrase(ranks)})" if len(affected) < len(groups) else "")
    yield from (f"note: {note}" for note in report.notes)

    not_safe = [group for group in groups if group.verdict != "safe"]
    if len(groups) > 1 and not_safe:
        for group in sorted(not_safe, key=lambda group: group.verdict == report.verdict):
            yield from _conclusion(group, f"on {_hosts_phrase(group.hosts, group.ranks)}")
    else:
        is_one_host = len({host for group in groups for host in group.hosts}) == 1
        yield from _conclusion(groups[0], "on this host" if is_one_host else "on these hosts")


def render(report: DoctorReport) -> str:
    return join(_lines(report))
