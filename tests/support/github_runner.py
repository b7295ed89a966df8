"""Emulates as much of a GitHub runner as our example workflow and our action need."""

import re
from pathlib import Path


def load(path):
    import yaml  # From the `readers` extra, which pytest must not need for collection.

    return yaml.safe_load(Path(path).read_text())


def _variables(text):
    pairs = re.findall(r"^(\w+)<<(.+)\n((?s:.*?))\n\2$|^(\w+)=(.*)$", text, re.M)
    return {long or short: block if long else value for long, _, block, short, value in pairs}


class Runner:
    def __init__(self, sandbox, workspace, temp, environment):
        self.sandbox, self.workspace = sandbox, workspace
        self.environment = {
            **sandbox.environment,
            **environment,
            "GITHUB_WORKSPACE": workspace,
            "RUNNER_TEMP": temp,
        }
        self.log, self.summary, self.outputs, self.has_failed = "", "", {}, False

    def _script(self, code, env=None, directory="."):
        names = ("ENV", "PATH", "OUTPUT", "STEP_SUMMARY")
        files = {name: self.sandbox.write(f"runner/{name}", "") for name in names}
        result = self.sandbox.run(
            *("bash", "--noprofile", "--norc", "-eo", "pipefail"),
            self.sandbox.write("runner/step.sh", code),
            cwd=self.workspace / directory,
            env={**self.environment, **(env or {}), **{f"GITHUB_{n}": files[n] for n in names}},
            timeout=400,
        )
        self.has_failed |= result.returncode != 0
        self.log += result.stdout + result.stderr
        self.summary += files["STEP_SUMMARY"].read_text()
        self.environment.update(_variables(files["ENV"].read_text()))
        for entry in files["PATH"].read_text().splitlines():
            self.environment["PATH"] = f"{entry}:{self.environment['PATH']}"
        return _variables(files["OUTPUT"].read_text())

    def _action(self, directory, given):
        action = load(directory / "action.yml")
        assert given.keys() <= action["inputs"].keys()
        inputs = {
            name: given.get(name, i.get("default", "")) for name, i in action["inputs"].items()
        }
        context = {f"inputs.{name}": value for name, value in inputs.items()}

        def filled(text):
            return re.sub(r"\$\{\{ (.*?) \}\}", lambda match: context.get(match[1], ""), text)

        for step in action["runs"]["steps"]:
            env = {name: filled(value) for name, value in step["env"].items()}
            env["GITHUB_ACTION_PATH"] = directory
            outputs = self._script(filled(step["run"]), env, filled(step["working-directory"]))
            context.update({f"steps.{step['id']}.outputs.{n}": v for n, v in outputs.items()})
        self.outputs = {name: filled(output["value"]) for name, output in action["outputs"].items()}

    def run_steps(self, *steps):
        """Skip the checkout and installation steps, whose work the test has done."""
        for step in steps:
            if step.get("uses", "").startswith("actions/") or step.get("name") == "Install":
                continue
            if self.has_failed and "!cancelled()" not in step.get("if", ""):
                continue
            if "uses" in step:
                self._action(self.workspace / step["uses"], step.get("with", {}))
            else:
                self._script(step["run"])
        return self
