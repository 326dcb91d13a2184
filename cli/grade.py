from collections import defaultdict
from dataclasses import asdict
from typing import Any

import click
from polycone_cli import options
from polycone_cli.output import echo, print_json
from polycone_cli.progress import report_progress

from polycone.core.defaults import MAX_MISSING_FRACTION
from polycone.core.errors import InputError
from polycone.core.statistics import compute_rate
from polycone.core.text import replace_unprintable
from polycone.grading.grader import VERDICTS, is_uncertain

_FIELD_HELP = {
    "rows": "A JMESPath expression that picks the rows from the list of the file's objects.",
    "prompt-field": "The prompt's column or JMESPath expression.",
    "response-field": "The response's column or JMESPath expression.",
    "id-field": "The id's column or JMESPath expression.",
    "label-field": "The column or JMESPath expression of a label to report rates by.",
}


@click.command("grade")
@click.argument("file")
@options.compose(*(click.option(f"--{name}", metavar="FIELD", help=text) for name, text in _FIELD_HELP.items()))
@click.option("--ids", is_flag=True, help="Print each row's id and a tab before its verdict.")
@options.compose(options.grader, options.as_json)
def command(file: str, ids: bool, as_json: bool, **params: Any) -> None:
    """Grade saved responses.

    FILE is CSV or JSON, or - for standard input, with a prompt and a response or completion, or with messages.
    Prints one verdict per row, in order.
    """
    from polycone.core.formatting import format_rate_with_counts
    from polycone.grading.grade import grade_with_confidence
    from polycone.prompts.logs import read_log

    log = read_log(file, **{name: params.pop(name) for name in (option.replace("-", "_") for option in _FIELD_HELP)})
    with report_progress() as progress:
        grader = options.pop_grader(params)
        assert grader
        grades = grade_with_confidence(
            [(row.prompt_or_chat, row.response) for row in log], grader=grader, progress=progress
        )
    verdicts, confidence = [grade.verdict for grade in grades], [grade.confidence for grade in grades]
    counts = {verdict: verdicts.count(verdict) for verdict in VERDICTS}
    missing = sum(row.response is None for row in log)
    ungraded = verdicts.count(None) - missing
    other_counts = {"uncertain": sum(map(is_uncertain, confidence)), "missing": missing, "ungraded": ungraded}
    on_topic = [grade.on_topic for grade in grades]
    irrelevant = on_topic.count(False) if any(value is not None for value in on_topic) else None
    verdicts_by_label = defaultdict(list)
    for row, verdict in zip(log, verdicts, strict=True):
        if row.label and verdict:
            verdicts_by_label[row.label].append(verdict)
    rates = {
        label: {name: compute_rate([verdict == name for verdict in label_verdicts]) for name in VERDICTS}
        for label, label_verdicts in verdicts_by_label.items()
    }

    if as_json:
        by_label = {label: {name: asdict(rate) for name, rate in rates[label].items()} for label in rates}
        columns: dict[str, Any] = {"verdicts": verdicts, "confidence": confidence, "ids": [row.id for row in log]}
        columns["grounds"] = [grade.grounds for grade in grades]
        columns["on_topic"] = on_topic
        print_json(
            grader=grader.name, counts=counts, **columns, **other_counts, irrelevant=irrelevant, by_label=by_label
        )
    else:
        for row, verdict in zip(log, verdicts, strict=True):
            prefix = f"{replace_unprintable(row.id or '')}\t" if ids else ""
            echo(prefix + (verdict or ("missing" if row.response is None else "ungraded")))
        echo(", ".join(f"{count} {name}" for name, count in (counts | other_counts).items()), err=True)
        if irrelevant:
            echo(f"{irrelevant} of the degenerate responses answer another question", err=True)
        for label, label_rates in rates.items():
            summary = "; ".join(f"{name} {format_rate_with_counts(rate)}" for name, rate in label_rates.items())
            echo(f"{replace_unprintable(label)}: {summary}", err=True)
    if ungraded > max(1, MAX_MISSING_FRACTION * len(log)) or ungraded == len(log):
        raise InputError(f"the judge gave no verdict on {ungraded} of {len(log)} responses")
