import dataclasses
import inspect
import re
import typing

import numpy as np
import pytest
import torch

import polycone
from tests.conftest import ROOT
from tests.support.planted import build_planted_model

API_REFERENCE = (ROOT / "docs" / "api.md").read_text().partition("\n## ")[0]
API_TABLE_ROWS = [line.split(" | ") for line in API_REFERENCE.splitlines() if line.startswith("| `")]
DOCUMENTED_CALLS = [call for call_cell, _ in API_TABLE_ROWS for call in re.findall(r"`(\w+)\((.*?)\)`", call_cell)]


@pytest.mark.parametrize(("name", "arguments"), DOCUMENTED_CALLS, ids=[name for name, _ in DOCUMENTED_CALLS])
def test_documented_parameters_match_signatures(name, arguments):
    actual = list(inspect.signature(getattr(polycone, name)).parameters)
    positional, _, keywords = (re.findall(r"(?:^|, )(\w+)", part) for part in arguments.partition("*"))
    serving = inspect.signature(polycone.Serving).parameters if "settings" in actual else ()
    assert positional == actual[: len(positional)] and set(keywords) <= {*actual, *serving}


def test_dir_lists_the_api_with_its_result_types():
    types = {name for _, result_cell in API_TABLE_ROWS for name in re.findall(r"`([A-Z]\w+)`", result_cell)}
    assert {name for name, _ in DOCUMENTED_CALLS} | types | {"InputError", "__version__"} <= set(dir(polycone))
    assert all(getattr(polycone, name) for name in dir(polycone))


def collect_reachable_types(annotation, visited):
    visited.append(annotation)
    children = (
        typing.get_type_hints(annotation).values()
        if dataclasses.is_dataclass(annotation)
        else typing.get_args(annotation)
    )
    for child in children:
        if child not in visited:
            collect_reachable_types(child, visited)
    return visited


def test_no_documented_function_returns_a_steering_vector():
    """`capture` gives plain activations, and `load_model` the user's own model."""
    functions = {name: getattr(polycone, name) for name in dir(polycone) if inspect.isfunction(getattr(polycone, name))}
    array_returning = {
        name
        for name, function in functions.items()
        if {np.ndarray, torch.Tensor} & set(collect_reachable_types(inspect.signature(function).return_annotation, []))
    }
    assert array_returning == {"capture"}


def iter_leaves(value):
    if isinstance(value, dict | list | tuple):
        assert len(value) < 64, "a sequence this long could hold a hidden-size vector"
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(child)
    else:
        yield value


@pytest.mark.parametrize("name", ["dose_response", "causal_matrix"])
def test_steered_text_reaches_no_result_callback_or_grader(name):
    network, tokenizer, prompts = build_planted_model(0, 1, categories=3, pairs=12)
    model = polycone.load_model(network, tokenizer=tokenizer)
    experiment, progress_events = getattr(polycone, name), []
    assert "grader" not in inspect.signature(experiment).parameters
    result = experiment(
        model, prompts, per_category=1, max_new_tokens=2, progress=lambda *event: progress_events.append(event)
    )
    leaf_values = [*iter_leaves(dataclasses.asdict(result)), *(leaf for event in progress_events for leaf in event)]
    allowed_strings = {result.settings.grader, "capture", "dose", "plain"}
    if name == "causal_matrix":
        assert result.own_parts and "sorry" not in result.summary.lower()
        allowed_strings |= {
            *prompts.categories,
            result.mechanism,
            result.summary,
            "unsteered",
            "choose a dose",
            "layer 1",
        }
    assert all(leaf is None or isinstance(leaf, int | float) or leaf in allowed_strings for leaf in leaf_values)
