"""doctor's report as JSON; schemas/doctor.schema.json describes it."""

from __future__ import annotations

from typing import Any

from forkguard.diagnosis.host import verdicts
from forkguard.diagnosis.host.model import DoctorReport, HostGroup, Probe
from forkguard.render.layout import SCHEMA, dumps
from forkguard.render.report_json import finding_fields
from forkguard.render.shell import assignment


def _probe(probe: Probe) -> dict[str, Any]:
    return {
        **probe.library._asdict(),
        "version": probe.version,
        "started": probe.started,
        "huge_page": probe.with_huge_page,
        "verdict": verdicts.verdict_of(probe),
        "foreseen": probe.predicted,
        "fork": probe.outcome,
        "proved": verdicts.is_proved(probe),
        "basis": verdicts.basis(probe),
        "counted": probe.is_counted,
    }


def _group(group: HostGroup) -> dict[str, Any]:
    machine, python, environment, probes, remarks, cure, _ = group.check
    return {
        "names": group.hosts,
        "ranks": group.ranks,
        "verdict": group.verdict,
        "kernel": {
            "release": machine.kernel,
            "copy_on_fork": verdicts.copy_on_fork(probes),
            "huge_pages": machine.has_huge_pages,
        },
        "devices": [
            {"name": device.name, "driver": device.driver, "usable": device.is_usable}
            for device in machine.devices
        ],
        "python": python,
        "libraries": [_probe(probe) for probe in probes],
        "environment": environment,
        "variables": remarks,
        "exports": [assignment(*change) for change in cure.changes] if cure else [],
        "verdict_with_exports": cure.verdict if cure else None,
        "cautions": cure.cautions if cure else (),
        "notes": group.notes,
    }


def render(report: DoctorReport) -> str:
    groups = [_group(group) for group in report.groups]
    remarks = (remark for group in report.groups for remark in group.check.remarks)
    has_common_cure = all(group["exports"] == groups[0]["exports"] for group in groups)
    document = {
        "schema": SCHEMA,
        "verdict": report.verdict,
        "findings": [
            {**finding_fields(finding), "hosts": hosts} for finding, hosts in report.findings
        ],
        "variables": list(dict.fromkeys(remarks)),
        "exports": groups[0]["exports"] if has_common_cure else [],
        "hosts": groups,
        "missing_ranks": report.missing_ranks,
        "notes": report.notes,
    }
    return dumps(document)
