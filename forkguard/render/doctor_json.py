"""doctor's answer as JSON; schemas/doctor.schema.json describes it."""

from __future__ import annotations

from typing import Any

from forkguard.diagnosis.host import judge
from forkguard.diagnosis.host.model import Diagnosis, Group, Trial
from forkguard.render.as_json import SCHEMA, finding_fields
from forkguard.render.layout import dumps
from forkguard.render.shell import cure_lines


def _trial(trial: Trial) -> dict[str, Any]:
    return {
        **trial.library._asdict(),
        "version": trial.version,
        "started": trial.started,
        "huge_page": trial.with_huge_page,
        "verdict": judge.verdict_of(trial),
        "foreseen": trial.foreseen,
        "fork": trial.outcome,
        "proved": judge.is_proved(trial),
        "basis": judge.basis(trial),
        "counted": trial.is_counted,
    }


def _group(group: Group) -> dict[str, Any]:
    machine, python, environment, trials, remarks, cure, _ = group.examination
    return {
        "names": group.hosts,
        "ranks": group.ranks,
        "verdict": group.verdict,
        "kernel": {
            "release": machine.kernel,
            "copy_on_fork": judge.copy_on_fork(trials),
            "huge_pages": machine.has_huge_pages,
        },
        "devices": [
            {"name": device.name, "driver": device.driver, "usable": device.is_usable}
            for device in machine.devices
        ],
        "python": python._asdict(),
        "libraries": [_trial(trial) for trial in trials],
        "environment": environment,
        "variables": [remark._asdict() for remark in remarks],
        "exports": cure_lines(cure),
        "verdict_with_exports": cure.verdict if cure else None,
        "cautions": cure.cautions if cure else (),
        "notes": group.notes,
    }


def render(diagnosis: Diagnosis) -> str:
    groups = [_group(group) for group in diagnosis.groups]
    remarks = (remark for group in diagnosis.groups for remark in group.examination.remarks)
    is_one_cure = all(group["exports"] == groups[0]["exports"] for group in groups)
    document = {
        "schema": SCHEMA,
        "verdict": diagnosis.verdict,
        "findings": [
            {**finding_fields(finding), "hosts": hosts} for finding, hosts in diagnosis.findings
        ],
        "variables": [remark._asdict() for remark in dict.fromkeys(remarks)],
        "exports": groups[0]["exports"] if is_one_cure else [],
        "hosts": groups,
        "missing_ranks": diagnosis.missing_ranks,
        "notes": diagnosis.notes,
    }
    return dumps(document)
