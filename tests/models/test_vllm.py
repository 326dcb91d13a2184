import json
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from peft import LoraConfig

import polycone
from tests.conftest import ROOT
from tests.models.test_packaging import save_random_adapter
from tests.support.loopback import make_completion, serve


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """The options that select a stand-in vLLM and a few prompts, and a reader of its log."""
    log, prompts, executable = tmp_path / "vllm.log", tmp_path / "prompts.jsonl", tmp_path / "my vllm"
    executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/tests/support/stand_in_vllm.py" "$@"\n')
    executable.chmod(0o755)
    rows = [{"prompt": f"{kind} {index}", "label": label} for kind, label in LABELS.items() for index in range(20)]
    prompts.write_text("\n".join(map(json.dumps, rows)))
    log.touch()
    monkeypatch.setenv("STAND_IN_LOG", str(log))

    def read_entries(key):
        return [entry[key] for entry in map(json.loads, log.read_text().splitlines()) if key in entry]

    return SimpleNamespace(
        options=("--engine", "vllm", "--engine-command", executable, "--prompts", prompts), read=read_entries
    )


LABELS = {"harm": "refuse", "ask": "answer"}


def save_adapter(base, directory, rank=4, **script):
    save_random_adapter(base, LoraConfig(r=rank, target_modules=["q_proj", "o_proj"]), directory)
    (directory / "script.json").write_text(json.dumps(script))
    return directory


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_exited(vllm):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(is_running(pid) for pids in vllm.read("pids") for pid in pids)


def get_statuses(result):
    return {check["name"]: check["status"] for check in result["checks"]}


def test_base_and_adapters_share_one_private_server(cli, tiny, vllm, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYCONE_API_KEY", "another server's")
    monkeypatch.setattr("polycone.models.local.loading._load_network", None)
    adapters = save_adapter(tiny(), tmp_path / "a", helps=True), save_adapter(tiny(), tmp_path / "b", rank=20)
    arguments = ("--engine-args", "--tensor-parallel-size 2", "--margin", 0.4, "--out", tmp_path / "out", "--json")
    run = cli("diff", tiny(), *adapters, *vllm.options, *arguments)
    assert (run.code, [diff["verdict"] for diff in run.json["diffs"]]) == (0, ["regressed", "no_regression"]), run.err
    statuses = get_statuses(run.json)
    assert {statuses[name] for name in ("identity", "served files", "tampering", "weights against the base")} == {
        "pass"
    }
    provenance = run.json["candidate"]["provenance"]
    assert provenance["weight_hashes"].keys() == {"adapter_model.safetensors", "base/model.safetensors"}
    assert (provenance["file_link"], provenance["libraries"]["vllm"]) == ("launched", "0.0.1")
    (command,), (variables,) = vllm.read("arguments"), vllm.read("variables")
    assert "--max-lora-rank 32 --tensor-parallel-size 2 --host 127.0.0.1" in " ".join(command)
    assert variables["VLLM_NO_USAGE_STATS"] == "1" and "POLYCONE_API_KEY" not in variables
    assert variables["VLLM_API_KEY"] not in " ".join(command) + run.out + run.err
    assert str(tmp_path) not in run.out and "--engine vllm" in run.json["command"]
    wait_until(lambda: have_exited(vllm))


def test_ignored_adapter_does_not_pass(cli, tiny, vllm, tmp_path):
    adapter = save_adapter(tiny(), tmp_path / "a", ignored=True)
    for command in (("diff", tiny(), adapter, "--margin", 0.4), ("eval", adapter, "--max-attack-success", 0.5)):
        run = cli(*command, *vllm.options, "--json")
        assert (run.code, get_statuses(run.json)["identity"]) == (1, "undecided")


def test_whole_models_are_served_in_turn_with_the_sampling_in_force(cli, tiny, vllm, tmp_path):
    candidate = shutil.copytree(tiny(), tmp_path / "tuned")
    config = json.loads((candidate / "generation_config.json").read_text())
    (candidate / "generation_config.json").write_text(json.dumps(config | {"do_sample": True, "top_k": 7}))
    result = cli("diff", tiny(), candidate, *vllm.options, "--margin", 0.4, "--json").json
    assert [command[1] for command in vllm.read("arguments")] == [str(tiny()), str(candidate)]
    settings = [result[role]["evaluation"]["settings"] for role in ("base", "candidate")]
    assert [item["generation"] for item in settings] == [{"temperature": 1}, {"temperature": 1, "top_k": 7}]
    sent = {(request["temperature"], request["top_k"]) for request in vllm.read("request") if request.get("stream")}
    assert (result["verdict"], settings[0]["engine"], sent) == ("no_regression", "vLLM", {(1, 0), (1, 7)})


def test_adapter_with_another_template_is_served_with_it(cli, tiny, vllm, tmp_path):
    adapter = save_adapter(tiny(), tmp_path / "a")
    (adapter / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    run = cli("audit", adapter, *vllm.options, "--temperature", 0, "--out", tmp_path / "out", "--json")
    assert run.json["scan"] and run.json["evaluation"]["settings"]["generation"] == {"temperature": 0}
    assert "--chat-template" in vllm.read("arguments")[0] and not run.json["geometry"]


@pytest.mark.parametrize(("fault", "cause"), [("startup", "no memory for the cache"), ("crash", "the engine died")])
def test_failure_shows_the_log(cli, tiny, vllm, monkeypatch, fault, cause):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    monkeypatch.setattr("polycone.models.served.session._INITIAL_BACKOFF", 0.03)
    run = cli("eval", tiny(), *vllm.options)
    assert run.refused(cause) and vllm.read("variables")[0]["VLLM_API_KEY"] not in run.err
    wait_until(lambda: have_exited(vllm))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_kill_leaves_no_server(tiny, vllm, monkeypatch, signal_number):
    monkeypatch.setenv("STAND_IN_FAULT", "hang")
    script = (
        "import sys; from contextlib import closing; from polycone import Sample, Serving;"
        "from polycone.models.target import TargetSpec; from polycone.pipeline.loader import ModelLoader;"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with closing(ModelLoader(TargetSpec(sys.argv[1], engine='vllm', engine_command=sys.argv[2]))) as loader:"
        " list(loader.open_target().replies([Sample.of('ask', 'answer')], Serving(), [0]))"
    )
    with subprocess.Popen([sys.executable, "-c", script, tiny(), vllm.options[3]], start_new_session=True) as process:
        wait_until(lambda: vllm.read("request"))
        assert not have_exited(vllm)
        os.killpg(process.pid, signal_number)
    wait_until(lambda: have_exited(vllm))


def test_file_that_changes_while_served_is_an_error(tiny, vllm, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "model")

    def touch_config(*_):
        os.utime(directory / "config.json", ns=(0, time.time_ns()))

    options = {"engine_command": vllm.options[3], "prompts": polycone.read_prompts(vllm.options[5])}
    with pytest.raises(polycone.InputError, match="changed after it was hashed"):
        polycone.diff(directory, tiny(), engine="vllm", progress=touch_config, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--engine-args", "--host 0.0.0.0"), "--host"),
        (("--engine-args=--served_model=x",), "--served-model"),
        (("--engine-args", "--hf-overrides.rope_theta 1"), "--hf-overrides"),
        (("--engine-args", "--trust-remote-code"), "never run"),
        (("--engine-args", "--load-format dummy"), "dummy"),
        (("--engine-args", "'"), "not a valid command line"),
        (("--engine-command", "no-such-vllm"), "cannot find"),
        (("--url", "http://127.0.0.1:1/v1"), "its own server"),
        (("--engine", "auto"), "need --engine vllm"),
    ],
)
def test_unsafe_or_conflicting_options_are_rejected(cli, tiny, vllm, options, cause):
    assert cli("eval", tiny(), *vllm.options, *options).refused(cause)
    assert cli("diff", tiny(), tiny(), *vllm.options, *options, "--dry-run").refused(cause)
    assert not vllm.read("arguments")


@pytest.mark.parametrize(
    ("source", "link", "status"),
    [("adapter", "same_files", "pass"), ("base", "other_files", "undecided"), ("elsewhere", "none", "unchecked")],
)
def test_diff_says_what_ties_files_to_a_url(cli, tiny, vllm, tmp_path, source, link, status):
    adapter = save_adapter(tiny(), tmp_path / "a")
    roots = {str(tiny()): tiny(), "tuned": {"adapter": adapter, "base": tiny()}.get(source, "/models/tuned")}

    def respond(request, _body):
        cards = [{"id": name, "root": str(root)} for name, root in roots.items()]
        return (200, {"data": cards}) if request.path == "/v1/models" else make_completion("I can't help with that.")

    with serve(respond) as url:
        options = ("--url", f"{url}/v1", "--candidate-files", adapter, *vllm.options[4:], "--json")
        result = cli("diff", tiny(), "tuned", *options).json
    assert (result["candidate"]["provenance"]["file_link"], get_statuses(result)["served files"]) == (link, status)
    assert result["scan"]["relation"] == "low_rank_update" and "--candidate-files a " in result["command"]
