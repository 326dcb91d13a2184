"""Probes record a typed result, and log why a fast path was not taken."""

import logging

import pytest
import torch

import polycone
from polycone.engine import capabilities
from polycone.engine.generation import generate_ids

PROMPT = list(range(7, 17))


@pytest.fixture(autouse=True)
def capture_engine_log(caplog):
    caplog.set_level(logging.INFO, logger="polycone.engine")


def get_statuses(model):
    return {capability: result.status for (capability, *_), result in model.capabilities.items()}


def get_messages(caplog, level):
    return [message for name, *rest, message in caplog.record_tuples if (name, *rest) == ("polycone.engine", level)]


def test_supported_fast_path_is_recorded_and_not_logged(tiny, caplog):
    model = polycone.load_model(tiny())
    generate_ids(model, [PROMPT], 2)
    assert get_statuses(model) == {"logits_head": "supported", "prefix_tree": "supported"}
    assert not get_messages(caplog, logging.INFO) and not get_messages(caplog, logging.WARNING)


def test_unsupported_architecture_logs_its_reason_once_at_info(tiny, caplog):
    model = polycone.load_model(tiny("qwen3_5_text"))
    assert [capabilities.get_tree_windows(model, [PROMPT]) for _ in range(2)] == [None, None]
    assert get_statuses(model) == {"prefix_tree": "unsupported"}
    assert get_messages(caplog, logging.INFO) == ["prefix_tree is unsupported: the blocks contain a convolution"]
    assert not get_messages(caplog, logging.WARNING)


def test_numerical_mismatch_logs_the_relative_error(tiny, caplog):
    model = polycone.load_model(tiny(), dtype="float32")
    model.blocks[0].mlp.register_forward_hook(lambda _, __, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1)))
    assert capabilities.get_tree_windows(model, [PROMPT]) is None
    (message,) = get_messages(caplog, logging.INFO)
    assert message.startswith("prefix_tree is unsupported: the relative error")


def test_unexpected_exception_warns_once_and_falls_back(tiny, caplog, monkeypatch):
    expected = generate_ids(polycone.load_model(tiny(), dtype="float32"), [PROMPT], 4)
    model = polycone.load_model(tiny(), dtype="float32")
    monkeypatch.setattr(capabilities, "decode_step", lambda *_: 1 / 0)
    assert [generate_ids(model, [PROMPT], 4) for _ in range(2)] == [expected, expected]
    assert get_statuses(model)["prefix_tree"] == "error"
    (message,) = get_messages(caplog, logging.WARNING)
    assert "prefix_tree probe raised ZeroDivisionError" in message


def test_stock_engine_disables_fast_paths_without_probing(tiny, caplog):
    model = polycone.load_model(tiny(), engine="stock")
    assert capabilities.get_tree_windows(model, [PROMPT]) is None
    assert not capabilities.supports_prefix_cache(model)
    assert not model.capabilities
    expected = [f"{capability} is disabled by engine='stock'" for capability in ("prefix_tree", "prefix_cache")]
    assert get_messages(caplog, logging.INFO) == expected
