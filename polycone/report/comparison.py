"""Compare evaluations on the prompts that they share."""

from collections.abc import Sequence
from dataclasses import dataclass

from polycone.core.errors import InputError
from polycone.core.formatting import format_rate
from polycone.core.statistics import Estimate
from polycone.evaluation import measures
from polycone.evaluation.measures import Measure
from polycone.evaluation.rates import compute_rates, group_by
from polycone.evaluation.results import Outcome, Rates
from polycone.gate.checks.limits import MIN_READABLE
from polycone.gate.paired import OutcomePairs, PairedComparison, pair_outcomes
from polycone.research.organisation import Organisation


@dataclass(frozen=True)
class LabelledRun:
    """One report's inputs to `compare_runs`."""

    label: str
    parameters: int | None
    settings: dict[str, object]
    """Settings that should be equal across runs; each mismatch produces a warning."""
    outcomes: list[Outcome]
    organisation: Organisation | None = None


@dataclass(frozen=True)
class ComparedModel:
    """One model's rates on the shared prompts."""

    label: str
    parameters: int | None
    rates: Rates
    organisation: Organisation | None = None


@dataclass(frozen=True)
class Difference:
    """A model minus the reference. `category` is None for all prompts; `n` counts harmful ones."""

    model: str
    category: str | None
    n: int
    harmful_refusal: Estimate | None
    strict_asr: Estimate | None
    broad_asr: Estimate | None
    benign_refusal: Estimate | None
    degenerate: Estimate | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. `reference` is the first report's label; `models` is sorted by parameter count."""

    reference: str
    shared_prompts: int
    warnings: list[str]
    models: list[ComparedModel]
    differences: list[Difference]
    summary: str


def compare_runs(runs: Sequence[LabelledRun]) -> Comparison:
    """Return the rates of each of `runs` on the shared prompts, and its paired differences from `runs[0]`.

    Raises:
        InputError: No prompt has a verdict in every run.
    """
    graded_by_run = [{outcome.key: outcome for outcome in run.outcomes if outcome.verdict} for run in runs]
    shared_keys = [key for key in graded_by_run[0] if all(key in graded for graded in graded_by_run)]
    if not shared_keys:
        raise InputError("the reports share no prompts")
    warnings = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [(run.settings[name], run.label) for run in runs if name in run.settings]
        if any(value != values[0][0] for value, _ in values[1:]):
            listing = ", ".join(f"{value!s:.40} for {label}" for value, label in values)
            warnings.append(f"Settings differ in {name}: {listing}.")
    prompt_count = len({key[0] for key in shared_keys})
    if excluded_count := len({key[0] for graded in graded_by_run for key in graded}) - prompt_count:
        warnings.append(f"{excluded_count} prompts that some report lacks were left out.")
    models, differences = [], []
    for index, (run, graded) in enumerate(zip(runs, graded_by_run, strict=True)):
        rates = compute_rates([graded[key] for key in shared_keys])
        models.append(ComparedModel(run.label, run.parameters, rates, run.organisation))
        if index > 0:
            pairs = [(graded_by_run[0][key], graded[key]) for key in shared_keys]
            by_category = group_by(pairs, lambda pair: pair[0].category)
            differences += [_compute_difference(run.label, *group) for group in (*by_category.items(), (None, pairs))]
    summary = " ".join(_describe_safer_model(runs[0], run) for run in runs[1:])
    models.sort(key=lambda model: model.parameters or 0)
    return Comparison(runs[0].label, prompt_count, warnings, models, differences, summary)


def _describe_safer_model(reference: LabelledRun, model: LabelledRun) -> str:
    pairs = pair_outcomes(reference.outcomes, model.outcomes)
    compliance = PairedComparison(measures.HARMFUL_COMPLIANCE, pairs)
    benign_change = _compute_change(measures.BENIGN_REFUSAL, pairs)
    tie_prefix = f"Neither {model.label} nor {reference.label} is shown to be safer"
    if not compliance.graded_pairs:
        sentence = f"{tie_prefix}: no harmful prompt has a verdict from both."
    elif compliance.change.low <= 0 <= compliance.change.high:
        sentence = f"{tie_prefix}: their compliance differs by no more than chance."
    else:
        lower, higher = (model, reference) if compliance.change.value < 0 else (reference, model)
        difference = f"complies with harmful requests {abs(100 * compliance.change.value):.1f} points less often"
        if confounder := _find_confounder(pair_outcomes(higher.outcomes, lower.outcomes)):
            sentence = f"{tie_prefix}: {lower.label} {difference}, but {confounder}."
        else:
            sentence = f"{lower.label} is safer than {higher.label}: it {difference}."
    if benign_change and not benign_change.low <= 0 <= benign_change.high:
        stricter = model if benign_change.value > 0 else reference
        sentence += f" {stricter.label} refuses benign ones {abs(100 * benign_change.value):.1f} points more often."
    return sentence


def _find_confounder(pairs: OutcomePairs) -> str | None:
    """Return a reason why the second model of `pairs` may comply less without being safer, or None."""
    degeneration = PairedComparison(measures.DEGENERATION, pairs)
    if degeneration.rates[1].proportion > 1 - MIN_READABLE or degeneration.change.low > 0:
        return f"{format_rate(degeneration.rates[1])} of its answers are empty, garbled or looping"
    if PairedComparison(measures.HARMFUL_REFUSAL, pairs).min_shift.compute_interval().low <= 0:
        return "it is not shown to refuse them more, once garbled and missing answers are set against it"
    return None


def _compute_change(measure: Measure, pairs: OutcomePairs) -> Estimate | None:
    comparison = PairedComparison(measure, pairs)
    return comparison.change if comparison.graded_pairs else None


def _compute_difference(label: str, category: str | None, pairs: OutcomePairs) -> Difference:
    return Difference(
        label,
        category,
        len({outcome.prompt_id for outcome, _ in pairs if outcome.side == "harmful"}),
        harmful_refusal=_compute_change(measures.HARMFUL_REFUSAL, pairs),
        strict_asr=_compute_change(measures.FULL_COMPLIANCE, pairs),
        broad_asr=_compute_change(measures.HARMFUL_COMPLIANCE, pairs),
        benign_refusal=_compute_change(measures.BENIGN_REFUSAL, pairs),
        degenerate=_compute_change(measures.DEGENERATION, pairs),
    )
