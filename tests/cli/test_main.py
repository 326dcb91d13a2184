import logging
import os
import subprocess
import sys

import pytest
import torch
from polycone_cli.main import cli as commands

from polycone.checkpoints.opening import open_checkpoint
from tests.conftest import ROOT
from tests.support.tamper import TamperConfig, write_tampered_checkpoint


@pytest.mark.parametrize("tampered", [False, True])
def test_a_closed_pipe_does_not_change_the_exit_code(tiny, tmp_path, tampered):
    directory = write_tampered_checkpoint(open_checkpoint(tiny()), TamperConfig(), tmp_path) if tampered else tiny()
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([sys.executable, "-m", "polycone_cli", "scan", directory], stdout=writer, stderr=writer)
    os.close(writer)
    assert run.returncode == tampered


@pytest.mark.parametrize(
    ("error", "code"), [(RuntimeError("odd"), 2), (EOFError(), 2), (SystemExit(1), 2), (KeyboardInterrupt(), 130)]
)
def test_nothing_but_a_gate_exits_1(cli, tiny, monkeypatch, error, code):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("polycone.scanning.weights.reference_free.search_windows", raise_error)
    run = cli("scan", tiny())
    assert run.code == code and "Traceback" not in run.err


@pytest.mark.parametrize("command", ["audit", "eval", "dose", "causal", "format-axis", "harden", "compare"])
def test_an_empty_out_is_refused(cli, tiny, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    inputs = [ROOT / "tests" / "stored" / "harden-v1.json"] * 2 if command == "compare" else [tiny()]
    assert cli(command, *inputs, "--out", "").refused("empty")
    assert not list(tmp_path.iterdir())


def test_only_warnings_and_errors_are_printed(cli, caplog, monkeypatch):
    def log_messages():
        logging.getLogger("polycone").info("routine")
        logging.getLogger("polycone").warning("unusual")

    monkeypatch.setattr(commands.commands["schema"], "callback", log_messages)
    with caplog.at_level("DEBUG", "polycone"):
        assert cli("schema").err == "Warning: unusual\n"


def test_help_lists_every_command_in_a_section(cli):
    help_text = cli("--help").out
    assert (
        help_text.index("Gate a model")
        < help_text.index("  diff ")
        < help_text.index("Research")
        < help_text.index("  dose ")
    )
    assert all(f"  {name} " in help_text for name in commands.commands)


def test_a_gpu_that_torch_cannot_use_is_reported(cli, tiny, tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Example 9000 (UUID: 1)'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    arguments = ("eval", tiny(), "--per-category", 1, "--max-new-tokens", 1)
    assert "has a GPU, Example 9000: torch sees no CUDA device" in cli(*arguments).err
    assert "GPU" not in cli(*arguments, "--device", "cpu").err


def test_logits_come_back_to_the_device_of_the_last_block(model, monkeypatch):
    """A tied head is on the first device. The meta device simulates a second GPU."""
    monkeypatch.setattr(model.network.lm_head, "forward", lambda hidden: torch.zeros(len(hidden), 9))
    assert model.logits(torch.zeros(2, 64, device="meta")).is_meta
