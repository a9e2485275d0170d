"""Runs a workflow of GitHub Actions, as far as kbuild's needs it: each job in a folder of its own."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml

from support import git, new_cache


class Context(dict):
    def __getattr__(self, name):
        return wrapped(self.get(name, self.get(name.replace("_", "-"), "")))


class Items(list):
    def __getitem__(self, index):
        return wrapped(super().__getitem__(index)) if index < len(self) else None


def wrapped(value):
    if isinstance(value, dict):
        return Context(value)
    return Items(value) if isinstance(value, list) else value


def evaluate(text, contexts):
    def value(expression):
        code = re.sub(r"(?<=\w)-(?=\w)", "_", expression).replace("&&", " and ").replace("||", " or ")
        names = {"fromJSON": lambda text: wrapped(json.loads(text)), "cancelled": lambda: False}
        names |= {name: wrapped(context) for name, context in contexts.items()}
        return eval(re.sub("!(?!=)", " not ", code).strip(), names)

    if whole := re.fullmatch(r"\$\{\{([^}]*)\}\}", str(text)):
        return value(whole[1])
    return re.sub(r"\$\{\{([^}]*)\}\}", lambda found: str(value(found[1])), str(text))


class Run:
    """`runners` has the variables of each label's machine."""

    def __init__(self, path, repository, folder, runners, inputs, secrets, protected):
        self.workflow = yaml.safe_load(path.read_text())
        self.repository = repository
        self.folder = folder
        self.runners = runners
        declared = self.workflow[True]["workflow_call"]  # YAML reads `on` as true.
        assert inputs.keys() <= declared["inputs"].keys()
        assert secrets.keys() <= declared["secrets"].keys()
        inputs = {name: entry.get("default") for name, entry in declared["inputs"].items()} | inputs
        self.contexts = {"inputs": inputs, "secrets": secrets, "github": {"ref_protected": protected}, "needs": {}}
        self.log = ""
        self.ran = []
        for name, job in self.workflow["jobs"].items():
            self.contexts["needs"][name] = self._matrix(name, job)
        self.results = {name: job["result"] for name, job in self.contexts["needs"].items()}

    def _matrix(self, name, job):
        needs = [job["needs"]] if isinstance(job.get("needs"), str) else job.get("needs", [])
        succeeded = all(self.contexts["needs"][earlier]["result"] == "success" for earlier in needs)
        allowed = succeeded or "cancelled()" in job.get("if", "")
        if not allowed or not evaluate(job.get("if", "yes"), self.contexts):
            return {"result": "skipped"}
        rows = evaluate(job["strategy"]["matrix"], self.contexts)["include"] if "strategy" in job else [{}]
        return min((self._job(name, job, row) for row in rows), key=lambda outcome: outcome["result"])

    def _job(self, name, job, row):
        home = self.folder / f"job{len(self.ran)}"
        for part in ("work", "temp"):
            (home / part).mkdir(parents=True)
        contexts = self.contexts | {"matrix": row, "steps": {}, "runner": {"temp": str(home / "temp")}}
        label = evaluate(job["runs-on"], contexts)
        label = label if isinstance(label, str) else ",".join(label)
        self.ran.append((name, label))
        machine = os.environ | self.runners[label] | {"KBUILD_CACHE_DIR": str(new_cache(home / "cache"))}
        machine |= {"GITHUB_ACTIONS": "true", "RUNNER_TEMP": str(home / "temp")}
        machine |= {f"GITHUB_{part}": str(home / part) for part in ("OUTPUT", "PATH", "STEP_SUMMARY")}
        ok = True
        for step in job["steps"]:
            if ok or "cancelled()" in step.get("if", ""):
                ok &= (
                    self._shell(step, home, machine, contexts) if "run" in step else self._action(step, home, contexts)
                )
        outputs = {key: evaluate(text, contexts) for key, text in job.get("outputs", {}).items()} if ok else {}
        return {"result": "success" if ok else "failure", "outputs": outputs}

    def _shell(self, step, home, machine, contexts):
        assert "${{" not in step["run"]
        values = {key: evaluate(text, contexts) for key, text in (self.workflow["env"] | step.get("env", {})).items()}
        env = machine | {key: json.dumps(value) if isinstance(value, bool) else value for key, value in values.items()}
        if (home / "PATH").exists():
            env["PATH"] = ":".join([*(home / "PATH").read_text().split("\n")[:-1], env["PATH"]])
        (home / "OUTPUT").write_text("")
        argv = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(
            argv, cwd=home / "work", env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.log += done.stdout
        outputs = dict(line.split("=", 1) for line in (home / "OUTPUT").read_text().splitlines())
        contexts["steps"][step.get("id")] = {"outputs": outputs}
        return done.returncode == 0

    def _action(self, step, home, contexts):
        given = {key: evaluate(text, contexts) for key, text in step.get("with", {}).items()}
        action = step["uses"].partition("@")[0]
        artifacts = self.folder / "artifacts"
        if action == "actions/checkout":
            git(home, "clone", "-q", self.repository, "work")
        elif action == "actions/upload-artifact":
            chosen = set()
            for line in given["path"].splitlines():
                pattern = home / "work" / line.removeprefix("!")
                found = set(pattern.parent.glob(pattern.name))
                chosen = chosen - found if line.startswith("!") else chosen | found
            (artifacts / given["name"]).mkdir(parents=True)
            for path in chosen:
                shutil.copyfile(path, artifacts / given["name"] / path.name)
        elif action == "actions/download-artifact":
            for artifact in artifacts.glob(given.get("name") or given["pattern"]):
                shutil.copytree(artifact, Path(home / "work", given["path"]), dirs_exist_ok=True)
        else:
            assert action == "actions/setup-python"
        return True
