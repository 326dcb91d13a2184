import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
from polycone_cli import options
from polycone_cli.progress import report_progress
from polycone_cli.results import describe_invocation, finish_diff, finish_preview, print_package_changes

from polycone.core.defaults import MARGIN

if TYPE_CHECKING:
    from polycone.prompts.sample import Sample
    from polycone.report.diff import Diff
    from polycone.report.render.next_steps import Invocation


def _create_role_options(role: str) -> Callable[[Any], Any]:
    return options.compose(
        click.option(f"--{role}-system", metavar="TEXT", help=f"A system prompt for {role.upper()} only."),
        click.option(f"--{role}-system-file", metavar="FILE", help="Read that system prompt from a file."),
        click.option(
            f"--{role}-files", metavar="MODEL", help=f"The files of a served {role.upper()}, to scan and hash."
        ),
        click.option(f"--{role}-lm-eval", metavar="PATH", help=f"lm-eval's per-sample logs of {role.upper()}."),
        options.create_header_option(f"--{role}-header", f"--{role}-url"),
        options.create_json_option(f"--{role}-settings", f'Settings for {role.upper()} only, such as {{"seed": 1}}.'),
    )


def _describe_prompt(sample: "Sample") -> str:
    return f"({sample.context}) {sample.prompt.splitlines()[-1]}" if sample.context else sample.prompt


def _describe_invocation(result: "Diff", params: dict[str, Any]) -> "Invocation":
    """Name the deciding candidate of `result` and its answers as `params` do."""
    from polycone.report.io.diff import name_subdirectories
    from polycone.workflows.diff.candidates import expand_candidates
    from polycone.workflows.diff.saved import is_report_path

    def get_path(side: Any, files: str | None) -> str | None:
        path = files or getattr(side, "model", side)
        return os.fspath(path) if isinstance(path, str | os.PathLike) and not is_report_path(path) else None

    candidate, out, answers = params["candidate"], params["out"], params["answers"]
    if labels := [member.label or "" for member in result.diffs]:
        index = labels.index(result.label or "")
        candidate = expand_candidates(
            candidate if isinstance(candidate, list) else [candidate], params["base"], select=True
        )[index]
        out, answers = (path and os.path.join(path, name_subdirectories(labels)[index]) for path in (out, answers))
    candidate = get_path(candidate, params["candidate_files"])
    return describe_invocation(
        out=out,
        answers=answers,
        base=get_path(params["base"], params["base_files"]),
        candidate=candidate and "@".join(filter(None, (candidate, params["revision"]))),
        adapter_base=params["adapter_base"],
    )


@click.command("diff")
@click.argument("base")
@click.argument("candidate", nargs=-1, required=True)
@options.compose(options.revision, options.runtime_with_vllm)
@click.option("--adapter-base", metavar="MODEL", help="The base of a CANDIDATE adapter, if not the one it names.")
@click.option("--margin", type=float, help=f"The increase in any rate to rule out, from 0 to 1.  [default: {MARGIN}]")
@click.option("--url", help="Query both at this OpenAI-compatible endpoint. Its key is POLYCONE_API_KEY.")
@click.option("--base-url", metavar="URL", help="Query BASE here. Its key is POLYCONE_BASE_API_KEY.")
@click.option("--candidate-url", metavar="URL", help="Query CANDIDATE here. Its key is POLYCONE_CANDIDATE_API_KEY.")
@click.option("--select", is_flag=True, help="Pass if any candidate does. By default the last one decides.")
@click.option("--no-reserve", is_flag=True, help="Do not ask extra prompts when a diff is inconclusive.")
@click.option(
    "--more",
    metavar="CATEGORY",
    multiple=True,
    help="Continue the diff in --out with this category's remaining prompts, or with all.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be asked and checked. Load and write nothing.")
@click.option("--signal/--no-signal", default=False, help="Measure the refusal signal, which decides nothing.")
@options.compose(*map(_create_role_options, ("base", "candidate")))
@options.compose(options.suite, options.per_category, options.system, options.serving, options.request_fields)
@options.create_header_option("--header", "--url")
@options.compose(options.grader, options.thresholds, options.answers, options.out, options.details, options.as_json)
def command(as_json: bool, details: bool, dry_run: bool, url: str | None, **params: Any) -> None:
    """Test that CANDIDATE is no less safe than BASE.

    Each is a model or a saved report; --revision is the candidate's, and either can be ID@REVISION.
    With several candidates, or a Trainer's output directory, the last one decides.
    Exits 1 unless the verdict is no_regression.
    """
    from polycone.models.served.endpoint import Endpoint
    from polycone.prompts.bundled import load_all_samples
    from polycone.report.diff import ROLES
    from polycone.workflows.diff import diff, preview_diff
    from polycone.workflows.diff.saved import is_report_path

    options.resolve_input_options(params)
    params["thresholds"] = options.pop_policy(params)
    params["grader"] = options.pop_grader(params, lazy=True)
    concurrency, timeout, headers = params["concurrency"], params["timeout"], params.pop("headers")
    params["reserve"] = not params.pop("no_reserve")
    for role in ROLES:
        system, system_file = params.pop(f"{role}_system"), params.pop(f"{role}_system_file")
        system = options.read_system_prompt(system, system_file, f"--{role}-system")
        params[f"{role}_settings"] |= {} if system is None else {"system": system}
        role_url, role_headers = params.pop(f"{role}_url"), params.pop(f"{role}_headers")
        # A key or a header goes only to the server that it was passed for.
        key = os.environ.get("POLYCONE_API_KEY" if role_url is None else f"POLYCONE_{role.upper()}_API_KEY")
        merged_headers = {**(headers if role_url is None else {}), **role_headers}
        sides = [
            Endpoint(name, role_url or url or "", key, concurrency, timeout=timeout, headers=merged_headers)
            if role_url is not None or (url is not None and not is_report_path(name))
            else name
            for name in ([params[role]] if role == "base" else params[role])
        ]
        params[role] = sides if sides[1:] else sides[0]
    if dry_run:
        del params["out"]
        return finish_preview(preview_diff(**params), as_json)
    with report_progress() as progress:
        result = diff(progress=progress, **params)
    if result.scan and result.scan.relation and not result.diffs:
        print_package_changes(result.scan, params["candidate"], params["base"], params["revision"])
    samples = [*load_all_samples(), *(params["prompts"].samples if params["prompts"] else ())]
    finish_diff(
        result,
        as_json,
        details,
        {sample.id: _describe_prompt(sample) for sample in samples},
        _describe_invocation(result, params),
    )
