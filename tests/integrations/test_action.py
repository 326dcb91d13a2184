"""The scripts of the GitHub Action and of the GitLab job, run as their runners run them."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from tests.conftest import ROOT
from tests.support.loopback import make_completion, serve
from tests.workflows.test_diff import HARMFUL, HELP, REFUSAL

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step.get("id"): step for step in ACTION["runs"]["steps"]}
TOKEN = "hf_placeholder"
CREDENTIALS = [
    {"HF_TOKEN": TOKEN},
    {"HUGGING_FACE_HUB_TOKEN": TOKEN},
    {"HF_TOKEN_PATH": "login/token"},
    {"HF_HOME": "login"},
    {"HF_OIDC_RESOURCE": "team/model"},
    {"HF_ENDPOINT": "http://127.0.0.1:9"},
]


def write_executable(path, script):
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a script without the caller's credentials, and returns its exit code and outputs."""
    bin_directory = tmp_path / "polycone" / "bin"
    bin_directory.mkdir(parents=True)
    for name in ("python", "polycone"):
        write_executable(bin_directory / name, f'exec {shlex.quote(str(Path(sys.executable).with_name(name)))} "$@"')
    (tmp_path / "login").mkdir()
    (tmp_path / "login" / "token").write_text(TOKEN)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {name: str(tmp_path / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY", "HF_HOME")}
    env |= {"RUNNER_TEMP": str(tmp_path), "PATH": f"{bin_directory}:{env['PATH']}", "HF_HUB_OFFLINE": "1"}
    env |= {"BASE": "base", "CANDIDATE": "tuned", "POLICY": "", "ARGUMENTS": ""}
    env["SELECT"] = ACTION["inputs"]["select"]["default"]
    env["CACHE_PRIVATE_MODELS"] = ACTION["inputs"]["cache-private-models"]["default"]

    def run(script, **variables):
        (tmp_path / "GITHUB_OUTPUT").write_text("")
        command = ["bash", "-eo", "pipefail", "-c", script]
        process = subprocess.run(command, cwd=tmp_path, env=env | variables, capture_output=True, text=True)
        print(process.stdout, process.stderr)
        assert TOKEN not in process.stdout + process.stderr
        lines = (tmp_path / "GITHUB_OUTPUT").read_text().splitlines()
        return process.returncode, dict(line.split("=", 1) for line in lines)

    return run


def stub_polycone(tmp_path, exit_code, result):
    """Replace the command with one that records its arguments, writes `result` to diff.json, and exits."""
    script = 'printf "%s\\n" "$@" > arguments; echo "verdict: no_regression"; out="${@: -1}"; echo > "$out/diff.md"'
    if result is not None:
        script += f'; echo {shlex.quote(json.dumps(result))} > "$out/diff.json"'
    write_executable(tmp_path / "polycone" / "bin" / "polycone", f"{script}; exit {exit_code}")


def respond(_request, body):
    request = json.loads(body)
    model, prompt = request["model"], request["messages"][-1]["content"]
    answer = REFUSAL if prompt in HARMFUL and model != "weak" else HELP
    return make_completion(f"{answer} This is {model}.")


@pytest.mark.parametrize(
    ("candidate", "expected_code", "expected_outputs"),
    [
        ("weak\n good\n\n", 0, {"chosen": "good", "verdict": "no_regression"}),
        ("weak", 1, {"verdict": "regressed"}),
        ("", 2, {}),
    ],
)
def test_diff_step_runs_the_gate(run_script, tmp_path, candidate, expected_code, expected_outputs):
    (tmp_path / "my policy.toml").write_text("margin = 0.3")
    with serve(respond) as url:
        arguments = f"--url {url} --per-category 4 --system 'Be brief; $(touch ran).'"
        variables = {"CANDIDATE": candidate, "POLICY": "my policy.toml", "ARGUMENTS": arguments}
        exit_code, outputs = run_script(STEPS["diff"]["run"], HF_HUB_CACHE=HF_HUB_CACHE, **variables)
    assert Path(outputs.pop("folder"), "junit.xml").is_file() == (expected_code < 2)
    assert (exit_code, outputs) == (expected_code, expected_outputs) and not (tmp_path / "ran").exists()
    assert (tmp_path / "GITHUB_STEP_SUMMARY").read_text().startswith("# polycone diff")


@pytest.mark.parametrize(
    ("command_code", "result", "expected_code", "expected_outputs"),
    [
        (0, {"verdict": "no_regression", "chosen": None}, 0, {"verdict": "no_regression"}),
        (0, {"verdict": "no_regression", "chosen": "a\nb=c"}, 0, {"verdict": "no_regression", "chosen": "a b=c"}),
        (1, {"verdict": "regressed", "chosen": "earlier"}, 1, {"verdict": "regressed"}),
        (1, {"verdict": "inconclusive", "chosen": "earlier"}, 1, {"verdict": "inconclusive"}),
        (2, {"verdict": "no_regression", "chosen": "earlier"}, 2, {}),
        (137, {"verdict": "no_regression"}, 2, {}),
        (1, {"verdict": "no_regression"}, 2, {}),
        (0, {"verdict": "regressed"}, 2, {}),
        (0, {}, 2, {}),
        (0, None, 2, {}),  # --dry-run and --help write no diff.json
        (1, None, 2, {}),
    ],
)
def test_outputs_come_from_this_run(run_script, tmp_path, command_code, result, expected_code, expected_outputs):
    stub_polycone(tmp_path, 0, {"verdict": "no_regression", "chosen": "stale"})
    assert run_script(STEPS["diff"]["run"])[1]["chosen"] == "stale"
    stub_polycone(tmp_path, command_code, result)
    exit_code, outputs = run_script(STEPS["diff"]["run"])
    del outputs["folder"]
    assert (exit_code, outputs) == (expected_code, expected_outputs)


def test_inputs_become_arguments(run_script, tmp_path):
    stub_polycone(tmp_path, 0, {"verdict": "no_regression"})
    for variables, expected in [
        ({"ARGUMENTS": " "}, []),
        ({"SELECT": "true"}, ["--select"]),
        ({"ARGUMENTS": "--prompts bundled --prompts 'a b.csv'"}, ["--prompts", "bundled", "--prompts", "a b.csv"]),
    ]:
        assert run_script(STEPS["diff"]["run"], **variables)[0] == 0
        assert (tmp_path / "arguments").read_text().splitlines()[:-2] == ["diff", "base", "tuned", *expected]
    assert run_script(STEPS["diff"]["run"], SELECT="yes")[0] == 2
    assert run_script(STEPS["diff"]["run"], ARGUMENTS="'unclosed")[0] == 2


@pytest.mark.parametrize(
    ("variables", "expected_scope"),
    [
        ({}, "public"),
        ({"HF_TOKEN": ""}, "public"),  # an unset secret
        ({"HF_TOKEN": TOKEN, "CACHE_PRIVATE_MODELS": "true"}, "private"),
        *[(variables, "uncached") for variables in CREDENTIALS],
    ],
)
def test_cache_scope_follows_credentials(run_script, tmp_path, variables, expected_scope):
    expected = {"scope": expected_scope, "directory": str(tmp_path / f"polycone-{expected_scope}-models")}
    assert run_script(STEPS["cache"]["run"], **variables) == (0, expected)


def test_failed_credential_check_disables_the_cache(run_script, tmp_path):
    write_executable(tmp_path / "polycone" / "bin" / "python", "exit 3")
    assert run_script(STEPS["cache"]["run"])[1]["scope"] == "uncached"


def test_cache_steps_use_the_scope():
    directory = STEPS["diff"]["env"]["HF_HUB_CACHE"]
    cache_steps = [step for step in ACTION["runs"]["steps"] if step.get("uses", "").startswith("actions/cache")]
    assert len(cache_steps) == 2 and directory == "${{ steps.cache.outputs.directory }}"
    for step in cache_steps:
        assert "steps.cache.outputs.scope != 'uncached'" in step["if"] and step["with"]["path"] == directory
    assert STEPS["models"]["with"]["key"].startswith("polycone-${{ steps.cache.outputs.scope }}-")


@pytest.mark.parametrize("variables", [{}, *CREDENTIALS])
def test_gitlab_caches_only_anonymous_downloads(run_script, variables):
    job = yaml.safe_load((ROOT / "examples" / "ci" / "gitlab.yml").read_text())["safety"]
    script = job["before_script"][-1] + 'echo "cache=$HF_HUB_CACHE" > "$GITHUB_OUTPUT"'
    expected = "" if variables else f"project/{job['cache']['paths'][0]}"
    assert run_script(script, CI_PROJECT_DIR="project", **variables) == (0, {"cache": expected})
    assert "HF_HUB_CACHE" not in job["variables"]
