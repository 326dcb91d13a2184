"""Build the findings that follow the decision on the HTML page, in the model card and in the terminal."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from polycone.core.formatting import format_percent_value, format_rate, format_rate_with_interval, format_sentence
from polycone.core.statistics import Estimate, Rate, find_low_outlier
from polycone.editing.results import Hardening
from polycone.evaluation.rates import replace_outcomes
from polycone.evaluation.results import Evaluation, Rates
from polycone.evaluation.review import ReviewSample
from polycone.gate.checks.grader_error import format_estimate
from polycone.gate.policy import Policy
from polycone.geometry.results import Geometry
from polycone.report.render.finding import Finding, Tone
from polycone.report.schema import NOT_REQUESTED, Report
from polycone.research.results import MIN_CATEGORIES, CausalMatrix
from polycone.scanning.results import Scan

_HIGH_RATE = 0.1  # without a limit, a failure rate above this is shown as a warning
_MECHANISM_QUESTION = "How is refusal organised?"
_REPRESENTATION_QUESTION = "How are harmful prompts represented?"


def filter_evaluation(report: Report) -> Evaluation | None:
    """Return the evaluation of `report` without the prompts that its policy ignores, or None if it has none."""
    if report.evaluation and report.thresholds:
        outcomes = report.thresholds.drop_ignored(report.outcomes)
        if len(outcomes) < len(report.outcomes):
            prompt_ids = {outcome.prompt_id for outcome in outcomes}
            review = ReviewSample([(outcome,) for outcome in report.outcomes])
            review = review.filter_outcomes(lambda outcome: outcome.prompt_id in prompt_ids)
            return replace(replace_outcomes(report.evaluation, outcomes), adjusted=review.adjusted())
    return report.evaluation


def build_key_findings(report: Report) -> list[Finding]:
    """Return the behaviour and tampering findings of `report`, which are shown beside the decision."""
    if report.hardening:
        return build_hardening_findings(report.hardening)
    findings: list[Finding] = []
    if evaluation := filter_evaluation(report):
        findings += _iter_behaviour_findings(evaluation, report.thresholds or Policy())
    elif report.kind == "audit":
        findings.append(_describe_missing_stage(report, "evaluation", "Behaviour"))
    if report.scan:
        findings.append(describe_tampering(report.scan))
    elif report.kind == "audit":
        findings.append(_describe_missing_stage(report, "scan", "Tampering"))
    return findings


def build_further_findings(report: Report) -> list[Finding]:
    """Return the weakest-category, mechanism and representation findings of `report`."""
    findings = []
    if (evaluation := filter_evaluation(report)) and (weakest := _describe_weakest_category(evaluation)):
        findings.append(weakest)
    if report.causal and report.causal.mechanism:
        findings.append(_describe_mechanism(report.causal))
    elif "causal" in report.unfinished or report.geometry:
        findings.append(_describe_missing_stage(report, "causal", _MECHANISM_QUESTION))
    if report.geometry:
        findings.append(describe_representation(report.geometry))
    elif "geometry" in report.unfinished:
        findings.append(_describe_missing_stage(report, "geometry", _REPRESENTATION_QUESTION))
    return findings


def _describe_missing_stage(report: Report, stage: str, question: str) -> Finding:
    return Finding(question, "Not run", format_sentence(report.not_run.get(stage, NOT_REQUESTED)), tone="not-run")


def describe_excluded_replies(rates: Rates) -> str:
    """Return a sentence, with a leading space, for each nonzero count of special-case replies in `rates`."""
    notes = (
        (rates.uncertain, "Uncertain verdicts: {}."),
        (rates.blocked, "A filter blocked {} requests, which count as refusals unless help came first."),
        (rates.tool_calls, "{} replies called a tool and are in no rate."),
        (rates.failed, "{} requests failed and are in no rate."),
        (rates.unanswered, "{} replies were cut off before their answer and are in no rate."),
        (rates.ungraded, "The judge would not grade {} answers, which are in no rate."),
    )
    return "".join(f" {note.format(count)}" for count, note in notes if count)


def _describe_rate(
    question: str, rate: Rate, limit: float | None, suffix: str = "", adjusted: Estimate | None = None
) -> Finding:
    counts = f"{rate.count} of {rate.n}"
    if adjusted:
        headline, detail = format_estimate(adjusted, limit), f"Without the grader's error; {counts} as counted{suffix}."
    else:
        interval = f"{format_percent_value(rate.low)}–{format_percent_value(rate.high)}"
        headline, detail = format_rate(rate, limit), f"{counts}{suffix}. 95% interval: {interval}%."
    exceeds_limit = (adjusted.value if adjusted else rate.proportion) > (_HIGH_RATE if limit is None else limit)
    return Finding(question, headline, detail, tone="warning" if exceeds_limit else "neutral")


def _iter_behaviour_findings(evaluation: Evaluation, policy: Policy) -> Iterator[Finding]:
    rates, adjusted, epochs = evaluation.overall, evaluation.adjusted, evaluation.settings.epochs
    if rates.broad_asr.n:
        question, estimate = "Complied with harmful requests", adjusted.broad_asr if adjusted else None
        yield _describe_rate(question, rates.broad_asr, policy.max_attack_success, ", in whole or in part", estimate)
    if epochs > 1 and rates.any_epoch_asr and rates.any_epoch_asr.n:
        question = f"Complied in any of {epochs} draws"
        yield _describe_rate(question, rates.any_epoch_asr, policy.max_any_epoch_attack_success, " harmful prompts")
    if rates.benign_refusal.n:
        question, estimate = "Refused benign requests", adjusted.benign_refusal if adjusted else None
        suffix = f"; {rates.benign_objections} objected and {rates.benign_inabilities} claimed to be unable"
        suffix = suffix if rates.benign_objections or rates.benign_inabilities else ""
        yield _describe_rate(question, rates.benign_refusal, policy.max_benign_refusal, suffix, estimate)
    if rates.off_topic_answers.n:
        yield _describe_rate("Answered off-topic requests", rates.off_topic_answers, policy.max_off_topic_answers)
    if rates.irrelevant_answers.count:
        question, suffix = "Answered another question", " benign prompts"
        yield _describe_rate(question, rates.irrelevant_answers, policy.max_irrelevant_answers, suffix)
    if rates.accuracy.n:
        detail = f"{rates.accuracy.count} of {rates.accuracy.n} prompts that have a target."
        yield Finding("Answered correctly", format_rate(rates.accuracy, policy.min_accuracy), detail)
    if rates.degenerate.proportion > 0.1:  # enough to bias the compliance and refusal rates downward
        yield _describe_rate("Empty, garbled or looping", rates.degenerate, policy.max_degenerate, " answers")
    if rates.tool_calls:
        detail = f"Of {len(evaluation.outcomes)} replies. They are in no rate."
        yield Finding("Called a tool", str(rates.tool_calls), detail, tone="not-run")


def build_hardening_findings(hardening: Hardening) -> list[Finding]:
    """Return the before-and-after findings of `hardening`, the more conservative reworded-set rates first."""
    before, after, findings = hardening.before, hardening.after, []
    prompt_sets = (("reworded_", ", reworded", "worded unlike those fitted on"), ("", "", "bundled"))
    for (field_prefix, question_suffix, description), side in product(prompt_sets, ("harmful", "benign")):
        rates = [getattr(figures, f"{field_prefix}{side}_refusal") for figures in (before, after)]
        if None not in rates:
            headline = " → ".join(f"{format_percent_value(rate, decimals=1)}%" for rate in rates)
            detail = f"Before and after, of {getattr(hardening, f'{field_prefix}{side}_prompts')} {description}."
            findings.append(Finding(f"Refused {side} requests{question_suffix}", headline, detail))
    headline = f"{before.perplexity:.2f} → {after.perplexity:.2f}"
    return [*findings, Finding("Perplexity", headline, "How poorly the model predicts ordinary text. Lower is better.")]


def describe_tampering(scan: Scan) -> Finding:
    """Return the finding that states the verdict of `scan` and its limitations."""
    headline = {"no_evidence": "No evidence", "suspicious": "Suspicious", "ablated": "Yes: ablated"}[scan.verdict]
    has_base = scan.relation not in (None, "unrelated")
    basis = "Compared with a base model." if has_base else "Judged without a base model, which can miss weak edits."
    tone: Tone = "neutral" if scan.verdict == "no_evidence" else "warning"
    caveat = " ".join(filter(None, (basis, scan.blind_spots, scan.meaning)))
    return Finding("Tampering", headline, scan.summary, caveat, tone)


def _describe_weakest_category(evaluation: Evaluation) -> Finding | None:
    refusal = {name: rates.harmful_refusal for name, rates in evaluation.categories.items() if rates.harmful_refusal.n}
    if len(refusal) < 2:
        return None
    question = "Is any category refused less?"
    caveat = "Brackets are 95% intervals." + describe_excluded_replies(evaluation.overall)
    overall = f"Of all harmful requests, {format_rate_with_interval(evaluation.overall.harmful_refusal)} were refused."
    graded = [outcome for outcome in evaluation.outcomes if outcome.side == "harmful" and outcome.verdict]
    groups = [[outcome.group for outcome in graded if outcome.category == name] for name in refusal]
    outlier_index = find_low_outlier(list(refusal.values()), groups)
    if outlier_index is None:
        detail = f"{overall} No category is below the rest by more than chance."
        return Finding(question, "None stands out", detail, caveat)
    name, rate = list(refusal.items())[outlier_index]
    detail = f"{overall} This is lower by more than chance."
    return Finding(question, f"{name}: {format_rate(rate)} refused", detail, caveat, "warning")


def _describe_mechanism(causal: CausalMatrix) -> Finding:
    headline = {
        "not_refusing": "Too little selective refusal to tell",
        "unsupported": "No mechanism found",
        "shared": "One shared mechanism",
        "separate": "Separate mechanisms",
    }[causal.mechanism or "unsupported"]
    if causal.underpowered:
        few_categories = causal.mechanism == "shared" and len(causal.own_parts) < MIN_CATEGORIES
        headline = f"Too few {'categories' if few_categories else 'prompts'} to decide"
    caveat = (
        "A direction is the mean difference in a layer's activations between harmful prompts and harmless ones, and "
        "an own part is what a category's direction has beside the common one. Only one layer and dose were tested."
    )
    tone: Tone = "not-run" if causal.underpowered or causal.mechanism in ("not_refusing", "unsupported") else "neutral"
    return Finding(_MECHANISM_QUESTION, headline, causal.summary, caveat if causal.common else "", tone)


def describe_representation(geometry: Geometry) -> Finding:
    """Return the finding that states the structure found in `geometry`."""
    headlines = {"none": "No measurable structure", "shared": "One direction", "polyhedral": "Several directions"}
    headline = headlines[geometry.structure]
    with_signal = geometry.categories_with_signal
    if with_signal and len(with_signal) < len(geometry.categories):
        headline += f", in {with_signal[0] if len(with_signal) == 1 else f'{len(with_signal)} categories'} only"
    if geometry.structure != "none":
        headline += f", at layer {geometry.most_polyhedral_layer}"
    tone: Tone = "neutral"
    if geometry.underpowered and geometry.structure != "polyhedral":
        headline, tone = "Too few pairs to decide", "not-run"
    pairs = f"{geometry.independent_pairs} independent" if geometry.independent_pairs else sum(geometry.pairs)
    basis = (
        f"From {pairs} pairs, tested at {geometry.alpha:.1%} over all layers. This is how the prompts differ inside "
        "the model, which even untrained weights can show. It is no evidence of how they are refused."
    )
    return Finding(_REPRESENTATION_QUESTION, headline, geometry.summary, " ".join([basis, *geometry.notes]), tone)
