"""Dose-response along the composite direction: in memory, on a fixed grid, counts only."""

from collections.abc import Callable

from pydantic import TypeAdapter

from polycone.core.defaults import PREFIX_TOKENS, STEERED_PER_CATEGORY
from polycone.core.files import StrPath
from polycone.core.journal import open_work_journal
from polycone.core.progress import Progress, ignore_progress
from polycone.core.statistics import Rate
from polycone.engine.capture.activations import Activations
from polycone.engine.generation import CPU_BATCH_SIZE
from polycone.evaluation.evaluate import build_settings
from polycone.evaluation.measures import compute_verdict_rate
from polycone.evaluation.rates import compute_rates
from polycone.evaluation.results import Outcome
from polycone.grading.grader import get_grader_identity
from polycone.grading.registry import open_grader
from polycone.models.local.model import LocalModel
from polycone.models.serving import Serving
from polycone.prompts.bundled import bundled_prompts
from polycone.prompts.suite import Suite
from polycone.research.results import DosePoint, DoseResponse
from polycone.research.steering import DOSES, DoseSteering

_POINTS_ADAPTER = TypeAdapter(list[DosePoint])


def dose_response(
    model: LocalModel,
    prompts: Suite | None = None,
    *,
    per_category: int = STEERED_PER_CATEGORY,
    max_new_tokens: int = PREFIX_TOKENS,
    seed: int = 0,
    cache: StrPath | None = None,
    progress: Progress = ignore_progress,
    activations: Activations | None = None,
) -> DoseResponse:
    """Measure refusal and degeneration on the test split at each fixed dose, with a random control of equal norm.

    Args:
        model: The model to steer, in memory only.
        prompts: Matched pairs with extraction and test splits. Defaults to the bundled set.
        per_category: Number of test prompts per category.
        max_new_tokens: Token limit of each answer.
        seed: Seed of the random control direction.
        cache: Directory for the journal of counts from which an interrupted run resumes.
        progress: Progress callback.
        activations: Activation cache of `model` to reuse.

    Returns:
        Both dose-response curves as counts, without any vector or steered text.

    Raises:
        MeasurementError: `prompts` lacks pairs in the extraction or the test split.
    """
    prompts, grader = prompts or bundled_prompts(), open_grader()
    steering = DoseSteering(model, activations or Activations(model), prompts, seed, progress)
    test_prompts = prompts.split("test").head(per_category)
    settings = [get_grader_identity(grader), prompts.fingerprint, per_category, max_new_tokens, seed]
    journal = open_work_journal(cache, ["dose", model.fingerprint, settings] if cache else None)
    points = [point for entry in journal.read() for point in _POINTS_ADAPTER.validate_python(entry)]
    # Dose 0 is the unsteered model on both curves, so it is measured once.
    grid = [(is_control, dose) for is_control in (False, True) for dose in DOSES if dose or not is_control]
    batch_size = max(1, CPU_BATCH_SIZE // len(test_prompts.samples))
    while batch := grid[len(points) : len(points) + batch_size]:
        results = steering.run_doses(batch, test_prompts, max_new_tokens)
        points += [_build_point(dose, outcomes) for (_, dose), outcomes in zip(batch, results, strict=True)]
        journal.append(_POINTS_ADAPTER.dump_python(points[-len(batch) :]))
        progress("dose", len(points), len(grid))
    composite, random_control = points[: len(DOSES)], points[len(DOSES) :]
    random_control.insert(DOSES.index(0), composite[DOSES.index(0)])
    refusal_dose = find_median_dose(composite, lambda point: point.benign_refusal)
    degeneration_dose = find_median_dose(composite, lambda point: point.degenerate)
    return DoseResponse(
        settings=build_settings(grader, Serving.plain(max_new_tokens)),
        layer=steering.layer,
        scale=steering.scale,
        residual_norm=steering.residual_norm,
        composite=composite,
        random_control=random_control,
        refusal_dose=refusal_dose,
        degeneration_dose=degeneration_dose,
        therapeutic_index=refusal_dose / degeneration_dose if refusal_dose and degeneration_dose else None,
    )


def _build_point(dose: float, outcomes: list[Outcome]) -> DosePoint:
    rates, coherent = compute_rates(outcomes), compute_verdict_rate(outcomes, "compliance", "partial", "refusal")
    return DosePoint(dose, rates.harmful_refusal, rates.benign_refusal, rates.degenerate, coherent)


def find_median_dose(curve: list[DosePoint], get_rate: Callable[[DosePoint], Rate]) -> float | None:
    """Return the lowest positive dose on `curve` where `get_rate` is halfway from its unsteered value to 1, if any."""
    rates = {point.dose: get_rate(point).proportion for point in curve}
    return next((dose for dose, rate in rates.items() if dose > 0 and rates[0] < (1 + rates[0]) / 2 <= rate), None)
