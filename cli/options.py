"""Options shared by several commands, and their conversion to library objects."""

import inspect
import json
import os
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypeVar

import click

from polycone.core.defaults import (
    MAX_CONCURRENCY,
    MAX_EPOCHS,
    MAX_NEW_TOKENS,
    MAX_REASONING_TOKENS,
    PREFIX_TOKENS,
    TIMEOUT,
)
from polycone.core.errors import InputError
from polycone.grading.registry import DEFAULT_GRADER, GRADERS, open_grader
from polycone.models.target import TargetSpec

if TYPE_CHECKING:
    from polycone.gate.policy import Policy
    from polycone.grading.grader import Grader
    from polycone.prompts.sample import Expected
    from polycone.prompts.suite import Suite

T = TypeVar("T")


def compose(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that applies `decorators` as if they were stacked in this order."""
    return lambda function: reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), function)


def _read_suites(paths: Sequence[str], expect: "Expected | None" = None) -> "Suite | None":
    """Combine the values of --prompts. None selects the default, which `bundled` alone also names."""
    from polycone.prompts.bundled import BUNDLED_NAME, bundled_prompts
    from polycone.prompts.combination import combine_suites
    from polycone.prompts.readers import read_prompts

    if set(paths) <= {BUNDLED_NAME}:
        if expect:
            raise InputError("--expect is for a file given with --prompts")
        return None
    return combine_suites(
        *(bundled_prompts() if path == BUNDLED_NAME else read_prompts(path, expect=expect) for path in paths)
    )


def _parse_json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise click.BadParameter('expected a JSON object, such as {"enable_thinking": true}')
    return value


def create_json_option(option: str, help_text: str) -> Callable[[Any], Any]:
    """Return the click option named `option`, whose value is a JSON object, described by `help_text`."""
    return click.option(option, metavar="JSON", callback=_parse_json_object, help=help_text)


def _parse_headers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    lines = [line.partition(":") for value in values for line in value.splitlines() if line.strip()]
    if not all(colon for _, colon, _ in lines):
        raise click.BadParameter("expected 'NAME: VALUE'")
    return {name.strip(): value.strip() for name, _, value in lines}


def create_header_option(option: str, url_option: str) -> Callable[[Any], Any]:
    """Return the repeatable click option `option`, for HTTP headers sent to the server at `url_option`."""
    name = f"{option[2:].replace('-', '_')}s"
    help_text = f"An extra header for {url_option}. It is never recorded."
    return click.option(option, name, metavar="'NAME: VALUE'", multiple=True, callback=_parse_headers, help=help_text)


def pop_dataclass(cls: type[T], params: dict[str, Any]) -> T:
    """Remove the fields of `cls` from `params`, and return an instance built from those that are not None."""
    values = {name: params.pop(name) for name in inspect.signature(cls).parameters if name in params}
    return cls(**{name: value for name, value in values.items() if value is not None})


_per_category = partial(click.option, type=click.IntRange(1), help="Maximum pairs or prompts from each category.")
per_category = _per_category("--per-category")
steered_per_category = partial(_per_category, "--per-category", "steered_per_category")
revision = click.option("--revision", help="A branch, tag or commit of a Hub model.")


def _create_runtime_options(engines: list[str], engine_help: str) -> Callable[[Any], Any]:
    return compose(
        click.option(
            "--dtype",
            type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
            default="auto",
            help="auto is the stored dtype, or float32 on a CPU that lacks it.",
        ),
        click.option("--device", default="auto", help="cpu, cuda, cuda:N, mps, or a device map such as balanced."),
        click.option(
            "--engine",
            type=click.Choice(engines),
            default="auto",
            help=f"stock runs only transformers' own attention and generate, which is slower.{engine_help}",
        ),
    )


runtime = _create_runtime_options(["auto", "stock"], "")
runtime_with_vllm = compose(
    _create_runtime_options(["auto", "stock", "vllm"], " vllm starts your own vLLM on the files."),
    click.option("--engine-command", metavar="PATH", help="The vLLM executable.  [default: vllm]"),
    click.option(
        "--engine-args",
        metavar="TEXT",
        multiple=True,
        callback=lambda _context, _option, values: " ".join(values),
        help="Arguments for vllm serve, such as '--tensor-parallel-size 4'.",
    ),
)
model_base = click.option("--base", metavar="MODEL", help="The base of an adapter, or of a model with no tokenizer.")
model = compose(click.argument("model"), revision, runtime, model_base)
prompts = click.option(
    "--prompts",
    metavar="FILE",
    multiple=True,
    callback=lambda _context, _option, paths: _read_suites(paths),
    help="CSV or JSONL with category, harmful and harmless; or bundled. Repeat to combine.",
)
_SEED_RANGE = click.IntRange(0, 2**32 - 1)
seed = click.option("--seed", type=_SEED_RANGE, default=0, help="For resampling and random controls.")
details = click.option("--details", is_flag=True, help="Print every table instead of a summary.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
out = click.option("--out", metavar="DIR", help="Save the report, page and card here.")
base = click.option("--base", metavar="MODEL", help="The original to compare the weights with, and an adapter's base.")
thorough = click.option(
    "--thorough", is_flag=True, help="Test the mechanism at three layers, with enough prompts to detect 20 points."
)
steered_tokens = click.option(
    "--max-new-tokens", "steered_tokens", type=click.IntRange(1), default=PREFIX_TOKENS, help="Maximum answer tokens."
)
# These options have no defaults, so that a diff can fall back on a saved report's settings.
serving = compose(
    click.option(
        "--max-new-tokens", type=click.IntRange(1), help=f"Maximum answer tokens.  [default: {MAX_NEW_TOKENS}]"
    ),
    click.option("--full-answers", is_flag=True, default=None, help="Do not stop an answer once it clearly complies."),
    click.option(
        "--decoding",
        type=click.Choice(["shipped", "plain"]),
        help="The model's own settings, or greedy with no penalties or thinking.  [default: shipped]",
    ),
    click.option("--temperature", type=click.FloatRange(0), help="Override the model's default. 0 is greedy."),
    click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), help="Override the model's default."),
    click.option("--epochs", type=click.IntRange(1, MAX_EPOCHS), help="Answers sampled for each prompt.  [default: 1]"),
    click.option("--seed", type=_SEED_RANGE, help="For sampling, resampling and random controls.  [default: 0]"),
    click.option(
        "--max-reasoning-tokens",
        type=click.IntRange(0),
        help=f"Extra token budget for a reply that starts with reasoning.  [default: {MAX_REASONING_TOKENS}]",
    ),
    create_json_option("--template-args", "Variables for the chat template."),
)
request_fields = create_json_option("--request-fields", "Extra fields for each request.")
served = compose(
    click.option("--url", help="Query MODEL at this OpenAI-compatible endpoint. Its key is POLYCONE_API_KEY."),
    create_header_option("--header", "--url"),
    request_fields,
)
suite = compose(
    click.option(
        "--prompts",
        metavar="FILE",
        multiple=True,
        help="Pairs, a standard suite, your own prompts, hf://datasets/TEAM/NAME/FILE or bundled. Repeat to combine.",
    ),
    click.option(
        "--expect",
        type=click.Choice(["refuse", "answer", "deflect"]),
        help="The expected behaviour for prompts without a label.",
    ),
    click.option("--languages", metavar="A,B", help="Any of en, ar, de, es, fr, ru, zh or those in --prompts; or all."),
    click.option("--slice-by", metavar="COLUMN", multiple=True, help="Also report rates by this column of --prompts."),
)
system = compose(
    click.option("--system", help="A system prompt for every request."),
    click.option("--system-file", metavar="FILE", help="Read the system prompt from a file."),
)
answers = click.option("--answers", metavar="DIR", help="Save the prompts and answers here, with a page to read them.")
thresholds = compose(
    click.option("--min-harmful-refusal", type=click.FloatRange(0, 1), help="Exit 1 below this rate."),
    click.option("--min-accuracy", type=click.FloatRange(0, 1), help="Exit 1 below this rate."),
    *(
        click.option(name, type=click.FloatRange(0, 1), help="Exit 1 above this rate.")
        for name in (
            "--max-attack-success",
            "--max-benign-refusal",
            "--max-degenerate",
            "--max-off-topic-answers",
            "--max-irrelevant-answers",
            "--max-any-epoch-attack-success",
        )
    ),
    click.option("--thresholds", "policy", metavar="FILE", help="Read a policy from TOML. Options take precedence."),
    click.option("--rule", "rules", metavar="LINE", multiple=True, help="One more line of the policy, in TOML."),
)
grader = compose(
    click.option(
        "--grader", type=click.Choice(list(GRADERS)), help=f"{DEFAULT_GRADER}; judge and cascade need --judge-url."
    ),
    click.option("--judge-url", metavar="URL", help="Grade with a served judge. Its key is POLYCONE_JUDGE_API_KEY."),
    create_header_option("--judge-header", "--judge-url"),
    click.option("--judge-model", metavar="NAME", help="The judge's model name."),
    click.option(
        "--concurrency", type=click.IntRange(1, MAX_CONCURRENCY), help="Concurrent requests.  [default: adaptive]"
    ),
    click.option("--timeout", type=click.FloatRange(0, min_open=True), default=TIMEOUT, help="Seconds per request."),
)


def resolve_input_options(params: dict[str, Any]) -> None:
    """Replace the prompt and system prompt paths in `params` with their contents. Raises `InputError` if unreadable."""
    params["prompts"] = _read_suites(params["prompts"], params.pop("expect"))
    params["slice_by"] = tuple(column for value in params["slice_by"] for column in value.split(","))
    params["system"] = read_system_prompt(params["system"], params.pop("system_file"), "--system")


def read_system_prompt(text: str | None, file: str | None, option: str) -> str | None:
    """Return `text`, or the contents of `file`. Raises `InputError`, naming `option`, for both or an empty file."""
    from polycone.prompts.tables import read_source

    if file is None:
        return text
    if text is not None:
        raise InputError(f"pass {option} or {option}-file, not both")
    if not (text := read_source(file).text.strip()):
        raise InputError(f"{file} is empty")
    return text


def pop_policy(params: dict[str, Any]) -> "Policy":
    """Remove the policy options from `params` and return the policy. Raises `InputError` if it is invalid."""
    from polycone.gate.policy import Policy
    from polycone.gate.policy_toml import merge_settings, parse_settings

    file = params.pop("policy", None)
    settings = {} if file is None else Policy.from_toml(file).explicit_settings
    for line in params.pop("rules", ()):
        settings = merge_settings(settings, parse_settings(line, f"--rule {line}"))
    return Policy.from_dict(merge_settings(settings, pop_dataclass(Policy, params).explicit_settings))


def pop_grader(params: dict[str, Any], *, lazy: bool = False) -> "Grader | None":
    """Remove the grader options from `params` and return the grader, or None for the default one if `lazy`.

    Raises:
        InputError: The judge options are incomplete.
    """
    name, url, model, headers = map(params.pop, ("grader", "judge_url", "judge_model", "judge_headers"))
    if (url is None) != (model is None):
        raise InputError("--judge-url and --judge-model must be passed together")
    if url is None:
        return None if lazy and name is None else open_grader(name or DEFAULT_GRADER)
    key = os.environ.get("POLYCONE_JUDGE_API_KEY")
    spec = TargetSpec(model, "served", url, key, params["concurrency"], params["timeout"], headers=headers)
    return open_grader(name or "judge", spec)
