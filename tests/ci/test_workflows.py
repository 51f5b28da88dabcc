"""What the linters can't know: the order of a release, and who may publish."""

import json
import re
import subprocess
import sys

import yaml

from ci.__main__ import COMMANDS
from ci.shell import ROOT

WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github" / "workflows").glob("*.yml")}
RELEASE = WORKFLOWS["release"]["jobs"]
PUBLISHING = {name: job for name, job in RELEASE.items() if name.startswith("publish")}


def needs(job):
    direct = job.get("needs", [])
    return [direct] if isinstance(direct, str) else direct


def test_publishing_needs_a_pushed_tag_and_a_staged_release():
    assert WORKFLOWS["release"][True]["push"] == {"tags": ["v*"]}  # YAML reads the key `on` as true.
    assert len(PUBLISHING) == 3
    for job in PUBLISHING.values():
        [before] = needs(job)
        assert before == "stage" or before in PUBLISHING
        assert f"needs.{before}.result == 'success' && github.event_name == 'push'" in job["if"]
        assert "||" not in job["if"]


def test_staging_waits_for_every_other_job():
    others = set(RELEASE) - set(PUBLISHING) - {"stage"}
    assert set(needs(RELEASE["stage"])) == others
    assert set(re.findall(r"needs\.(\w+)\.result == 'success'", RELEASE["stage"]["if"])) == others - {"gpu"}


def test_only_publishing_can_write_or_read_a_secret():
    for workflow in WORKFLOWS.values():
        assert workflow["permissions"] == {"contents": "read"}
        for name, job in workflow["jobs"].items():
            assert name in PUBLISHING or not ("permissions" in job or "secrets" in json.dumps(job))


def test_no_pull_request_reaches_the_self_hosted_runner():
    for workflow in WORKFLOWS.values():
        if re.search(r"self-hosted|gpu\.yml", json.dumps(workflow["jobs"])):
            assert not any(event.startswith("pull_request") for event in workflow[True])


def test_workflows_name_no_version_of_their_own():
    assert not re.findall(r"cu1\d\d|compute_\d+|torch[= ]+\d|\b3\.\d+\b", json.dumps(WORKFLOWS))


def test_every_command_that_a_workflow_runs_exists():
    used = set(re.findall(r"(?:ci/do|python3 ci) (\w+)", json.dumps(WORKFLOWS)))
    assert {"plan", "wheel", "cells", "stage", "publish", "verify"} <= used <= set(COMMANDS)


def test_the_gpu_job_needs_no_package(tmp_path):
    command = [sys.executable, "-S", ROOT / "ci", "verify", "--help"]
    assert "--gpu" in subprocess.check_output(command, cwd=tmp_path, text=True)
