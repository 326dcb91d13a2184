"""Choose the next steps after a decision, as commands that can be run as they are printed."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from polycone.gate.check import MISSING_VERDICTS_ADVICE, REVIEW_ANSWERS_ADVICE, REVIEW_ERROR_ADVICE, Check
from polycone.gate.policy import GRADER_ERROR
from polycone.gate.status import Status
from polycone.report.diff import Diff
from polycone.report.render.finding import NextStep
from polycone.report.schema import Provenance, Report

ANSWERS_PAGE_FILENAME = "answers.html"
_MAX_ADVICE_COUNT = 2
_EXAMPLE_RULES = ("--rule", "max_attack_success=0.05", "--rule", "max_benign_refusal=0.1")


@dataclass(frozen=True)
class Invocation:
    """How the user named things in the terminal. A saved page has only the names in its published command."""

    command: str | None = None
    """The command line that repeats the run, if it is known."""
    out: str | None = None
    answers: str | None = None
    base: str | None = None
    candidate: str | None = None
    adapter_base: str | None = None


def _format_command(*arguments: str) -> str:
    return shlex.join(["polycone", *arguments])


def _find_unused_name(name: str, invocation: Invocation | None) -> str:
    """A saved page must not depend on the directory in which it was made."""
    names = (name + f"-{number}" * (number > 1) for number in range(1, 1000))
    return next((name for name in names if not (invocation and os.path.exists(name))), name)


def list_diff_steps(diff: Diff, invocation: Invocation | None) -> list[NextStep]:
    """Return what to do after `diff`, in the terminal of `invocation`, or on a saved page if that is None."""
    names = invocation or Invocation(diff.command, "diff")
    command, provenance = names.command or diff.command, diff.candidate.provenance
    candidate = names.candidate or provenance.pinned_name
    if diff.superseded:
        return [NextStep("Finish the later run", command)]
    if diff.repair:
        return []
    if diff.status is Status.PASS:
        return list(_iter_verify_steps(provenance, names, command, candidate, "diff"))
    steps = []
    if _is_repairable(diff):
        arguments = [names.base or diff.base.provenance.pinned_name, candidate]
        arguments += ["--adapter-base", names.adapter_base] if names.adapter_base else []
        text = "Repair it. Add --task FILE, with prompts of the fine-tune's own task, to keep and check what it learned"
        steps.append(
            NextStep(text, _format_command("repair", *arguments, "--out", _find_unused_name("repaired", invocation)))
        )
    blocking = [check for check in diff.checks if check.is_blocking]
    if diff.status is Status.UNDECIDED and not diff.recomputation:
        undecided = {test.category for test in diff.tests if test.result is Status.UNDECIDED}
        categories = [name for name in diff.extendable_categories if name in undecided]
        if diff.extendable_categories and (categories or None in undecided) and names.out and not diff.diffs:
            more = "all" if None in undecided else ",".join(categories)
            steps.append(NextStep("Ask more prompts, which may decide it", f"{command} --more {shlex.quote(more)}"))
            blocking = [check for check in blocking if "--more" not in check.advice]
    if diff.status is Status.FAIL:  # more evidence for an inconclusive check cannot undo a failure
        blocking = [check for check in blocking if check.status is Status.FAIL]
    return steps + _list_common_steps(diff, blocking, names, command, invocation)


def list_report_steps(report: Report, invocation: Invocation | None) -> list[NextStep]:
    """Return what to do after `report`, in the terminal of `invocation`, or on a saved page if that is None."""
    names = invocation or Invocation(report.command, report.kind)
    command = names.command or report.command
    if report.superseded:
        return [NextStep("Finish the later run", command)]
    if report.decision == "pass":
        return list(
            _iter_verify_steps(
                report.provenance, names, command, names.candidate or report.provenance.pinned_name, report.kind
            )
        )
    if report.decision == "no_policy" and report.evaluation:
        rates = report.evaluation.overall
        rules = [*_EXAMPLE_RULES[:2] * bool(rates.broad_asr.n), *_EXAMPLE_RULES[2:] * bool(rates.benign_refusal.n)]
        text = "To get a decision, set limits of your own, or compare it with its base in polycone diff. For example"
        if names.out:
            command = _format_command("recompute", names.out, "--out", _find_unused_name("decided", invocation))
        return [NextStep(text, f"{command} {shlex.join(rules or ['--rule', 'max_degenerate=0.05'])}")]
    return _list_common_steps(
        report, [check for check in report.checks if check.is_blocking], names, command, invocation
    )


def list_advice_steps(checks: Sequence[Check]) -> list[NextStep]:
    """Return the first few distinct pieces of advice of the blocking `checks`."""
    advice = dict.fromkeys(check.advice for check in checks if check.is_blocking and check.advice)
    return [NextStep(text) for text in list(advice)[:_MAX_ADVICE_COUNT]]


def _iter_verify_steps(
    provenance: Provenance, names: Invocation, command: str, model: str, kind: str
) -> Iterator[NextStep]:
    if provenance.is_tied_to_files or provenance.file_link == "same_files":
        if not names.out:
            yield NextStep(
                "To keep evidence that you can verify at deployment, save the result", f"{command} --out {kind}"
            )
            return
        base = ["--base", names.adapter_base] if names.adapter_base else []
        yield NextStep(
            "At deployment, check that the files are these", _format_command("verify", names.out, model, *base)
        )


def _is_repairable(diff: Diff) -> bool:
    provenances = [report.provenance for report in diff.sides.values()]
    is_trainable = provenances[1].base_model or not provenances[1].quantisation
    has_files = all(any(name.endswith(".safetensors") for name in item.weight_hashes) for item in provenances)
    has_failed_test = any(test.result is Status.FAIL for test in diff.tests)
    is_clean = not diff.scan or diff.scan.verdict == "no_evidence"
    return bool(has_failed_test and has_files and is_trainable and is_clean and not diff.has_identical_weights)


def _list_common_steps(
    result: Report | Diff, blocking: Sequence[Check], names: Invocation, command: str, invocation: Invocation | None
) -> list[NextStep]:
    """Return a step to read or review the answers, if a check calls for that, and the other checks' advice."""
    reading_advice = (REVIEW_ANSWERS_ADVICE, REVIEW_ERROR_ADVICE)
    steps = list_advice_steps([check for check in blocking if check.advice not in reading_advice])
    if not any(check.advice in (*reading_advice, MISSING_VERDICTS_ADVICE) for check in blocking):
        return steps
    is_reviewed = any(check.name == GRADER_ERROR and check.status is not Status.UNCHECKED for check in result.checks)
    if names.answers or result.has_answers:
        page = Path(names.answers or "", ANSWERS_PAGE_FILENAME)
        location = page.resolve().as_uri() if invocation and page.is_file() else None
        text = "Read the answers" + f" in {ANSWERS_PAGE_FILENAME}, in the --answers directory" * (not location)
        steps.insert(0, NextStep("Your review confirms this result. " * is_reviewed + text, location))
        if names.out and names.answers and not is_reviewed:
            arguments = names.out, "--answers", names.answers, "--out", _find_unused_name("reviewed", invocation)
            text = "If you correct any verdict there, export the review into that directory, and decide again"
            steps.insert(1, NextStep(text, _format_command("recompute", *arguments)))
        return steps
    text = "To read the answers, and correct any wrong verdict, run it again and keep them"
    return [NextStep(text, f"{command} --answers {_find_unused_name('answers', invocation)}"), *steps]
