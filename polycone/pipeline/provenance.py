"""Record what was measured, and the command that reproduces it."""

import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version

from polycone.core.text import PrivateSetting, redact_secrets
from polycone.core.version import __version__
from polycone.gate.policy import Policy
from polycone.gate.policy_toml import format_toml_lines
from polycone.models.serving import PRIVATE_SETTINGS, PUBLISHED_SETTINGS, Serving
from polycone.models.target import Description
from polycone.prompts.bundled import bundled_prompts
from polycone.prompts.suite import Suite
from polycone.report.schema import Provenance


def build_provenance(description: Description, prompts: Suite, seed: int) -> Provenance:
    """Return the provenance of a run of the model in `description` on `prompts` with `seed`."""
    licence = description.licence_terms.get("license")
    return Provenance(
        model=redact_secrets(description.name),
        revision=description.revision,
        weight_hashes=description.weight_hashes,
        file_hashes=description.file_hashes,
        parameters=description.parameters,
        licence=(" and ".join(licence) if isinstance(licence, list) else licence),
        licence_terms=description.licence_terms,
        prompt_set=prompts.name,
        prompts_sha256=prompts.sha256,
        seed=seed,
        dtype=description.dtype,
        device=description.device,
        is_served=description.is_served,
        file_link=description.file_link,
        base_model=description.base_model,
        quantisation=description.quantisation,
        dequantised=description.dequantised,
        template_date=description.template_date,
        libraries={"polycone": __version__, **{name: version(name) for name in description.libraries}}
        | description.engine_versions,
    )


def get_prompt_options(prompts: Suite) -> dict[str, object]:
    """Return the command-line options that select `prompts`."""
    languages = prompts.languages or None
    bundled, parts = bundled_prompts(), prompts.parts or (prompts,)
    values: list[str] = []
    expectations = set()
    for number, part in enumerate(parts, 1):
        if part.name == bundled.name and part.pairs == bundled.pairs:
            values.append(bundled.name)
            continue
        path = f"./{part.name}" if part.name == bundled.name else part.name
        # Directories are not published, so a second file with the same name becomes a shell variable.
        values.append(PrivateSetting(f"prompts_{number}") if path in values else path)
        expectations.add(part.expect)
    expect = expectations.pop() if len(expectations) == 1 else None
    file_options = {} if values == [bundled.name] else {"prompts": values, "expect": expect}
    return {**file_options, "languages": languages and ",".join(languages)}


def get_serving_options(serving: Serving) -> dict[str, object]:
    """Return the options in which `serving` differs from the default, with placeholders for private values."""
    defaults = Serving()
    changed = {
        name: value for name in PUBLISHED_SETTINGS if (value := getattr(serving, name)) != getattr(defaults, name)
    }
    private = {name: PrivateSetting(name) for name in PRIVATE_SETTINGS if getattr(serving, name)}
    return {"max_new_tokens": serving.max_new_tokens, **changed, **private}


def get_policy_options(policy: Policy) -> dict[str, object]:
    """Return `policy` as `--rule` options, so that the command needs no policy file."""
    return {"rule": list(format_toml_lines(policy.explicit_settings))}


def format_run_command(kind: str, description: Description, prompts: Suite, options: Mapping[str, object]) -> str:
    """Return the command `kind` for the model in `description`, with `prompts` and further `options`."""
    return format_shell_command(
        [kind, description.name], {**get_prompt_options(prompts), **description.options, **options}
    )


def format_shell_command(arguments: Sequence[str], options: Mapping[str, object]) -> str:
    """Return a shell-quoted polycone command with the positional `arguments` and `options`.

    An option that is None or False is omitted, a list repeats its option, and a `PrivateSetting` becomes a shell
    variable.
    """
    tokens: list[object] = ["polycone", *arguments]
    for name, value in options.items():
        for occurrence in value if isinstance(value, list) else [value]:
            if occurrence is not None and occurrence is not False:
                tokens += [f"--{name.replace('_', '-')}", *([] if occurrence is True else [occurrence])]
    return " ".join(
        f'"${{{token.upper()}:?}}"' if isinstance(token, PrivateSetting) else shlex.quote(redact_secrets(str(token)))
        for token in tokens
    )
