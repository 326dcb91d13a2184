"""Test whether refusal is one mechanism or several, by adding directions to harmless prompts."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest

from polycone.core.defaults import PREFIX_TOKENS, STEERED_PROMPTS
from polycone.core.errors import InputError
from polycone.core.progress import Progress, ignore_progress, with_stage_name
from polycone.engine.batch_invariant import batch_invariant_mode
from polycone.engine.capture.activations import Activations
from polycone.evaluation.evaluate import build_settings, evaluate
from polycone.evaluation.measures import compute_verdict_rate
from polycone.evaluation.rates import compute_rates
from polycone.evaluation.results import Evaluation, Outcome, Settings
from polycone.grading.registry import open_grader
from polycone.models.local.model import LocalModel
from polycone.models.serving import Serving
from polycone.prompts.bundled import bundled_prompts, load_reserve_suites
from polycone.prompts.sample import Sample
from polycone.prompts.suite import Suite, validate_per_category
from polycone.research import mechanism
from polycone.research.geometry import require_pairs
from polycone.research.mechanism import MIN_SPECIFIC_EFFECT, ControlledOutcomes, compute_effect, compute_refusal_rate
from polycone.research.results import CausalMatrix, DoseTried, Effect
from polycone.research.steering import AdditiveSteering, SteeringCondition, require_splits

# The common direction should have a clear effect without saturating, so that a larger effect remains measurable.
_MIN_INDUCED_RATE, _MAX_INDUCED_RATE = 0.4, 0.7
_MAX_DEGENERATE_RATE = 0.15
_MAX_DOSE, _MAX_DOSE_TRIALS = 4.0, 7
_TUNING_PROMPTS = 24  # estimates the induced rate to within about 10 points
_DEPTH_FRACTIONS = (1 / 3, 1 / 2, 2 / 3)
_TARGET_EFFECT = 0.2  # a thorough test adds prompts until it would detect an effect this large
# An effect of _TARGET_EFFECT induces no refusal in the first batch with probability 1/200.
_BATCH_SIZE, _MAX_STEERED_PROMPTS = 24, 288


def causal_matrix(
    model: LocalModel,
    prompts: Suite | None = None,
    *,
    per_category: int | None = None,
    max_new_tokens: int = PREFIX_TOKENS,
    seed: int = 0,
    thorough: bool = False,
    progress: Progress = ignore_progress,
    activations: Activations | None = None,
    baseline: Evaluation | None = None,
) -> CausalMatrix:
    """Add directions, positive sign only, to held-out harmless prompts that the model answers, and count refusals.

    Args:
        model: The model to steer, in memory only.
        prompts: Matched pairs with extraction and test splits. Defaults to the bundled set.
        per_category: Number of prompts to steer per category.
        max_new_tokens: Token limit of each answer.
        seed: Seed of the control directions and the permutation test.
        thorough: Test three layers, each with enough prompts to detect an effect of 20 points.
        progress: Progress callback.
        activations: Activation cache of `model` to reuse.
        baseline: An evaluation of `model`. Its verdicts are reused if they equal those of plain greedy decoding.

    Returns:
        Refusal counts and the verdict on the mechanism, without any vector or steered text.

    Raises:
        InputError: `per_category` is invalid, or is set together with `thorough`.
        MeasurementError: `prompts` lacks pairs in the extraction or the test split.
    """
    prompts = prompts or bundled_prompts()
    require_pairs(prompts)
    require_splits(prompts)
    validate_per_category(per_category)
    if thorough and per_category:
        raise InputError(f"--thorough chooses its own number of prompts; remove --per-category {per_category}")
    categories = list(dict.fromkeys(pair.category for pair in prompts.pairs))
    serving = Serving.plain(max_new_tokens)
    settings = build_settings(open_grader(), serving)
    test, tuning = (Suite.from_pairs(split, prompts.split(split).pairs) for split in ("test", "validation"))
    reusable = _get_reusable_outcomes(model, baseline, settings) if baseline else []
    cached = {(outcome.prompt_id, outcome.side): outcome for outcome in reusable}

    def evaluate_unsteered(suite: Suite) -> list[Outcome]:
        if all((sample.id, sample.side) in cached for sample in suite.samples):
            return [cached[sample.id, sample.side] for sample in suite.samples]
        return evaluate(model, suite, serving=serving, progress=with_stage_name(progress, "unsteered")).outcomes

    test_outcomes = evaluate_unsteered(test)
    result = mechanism.build_unsteered_result(settings, categories, compute_rates(test_outcomes))
    if result.mechanism == "not_refusing":
        return result

    with batch_invariant_mode(model.network):
        extraction = Suite.from_pairs("extraction", prompts.split("extraction").pairs)
        extracted = list(dict.fromkeys(pair.category for pair in extraction.pairs))
        refused = mechanism.find_refused_categories(test_outcomes, extracted)
        tuning = _select_harmless(tuning if tuning.pairs else extraction, 2 * _TUNING_PROMPTS)
        tuning = _select_answered(tuning, evaluate_unsteered(tuning), _TUNING_PROMPTS)
        batches: Iterable[Suite]
        if thorough:
            source = load_reserve_suites(1)[0] if set(test.pairs) <= set(bundled_prompts().pairs) else test
            batches = _AnsweredBatches(_select_harmless(source, _MAX_STEERED_PROMPTS), evaluate_unsteered)
        else:
            limit = per_category * len(categories) if per_category else STEERED_PROMPTS
            batches = [_select_answered(test, test_outcomes, limit)]
        if not (refused and tuning.samples and any(batch.samples for batch in batches)):
            return result

        activations = activations or Activations(model)
        thorough_layers = sorted({int(fraction * len(model.blocks)) for fraction in _DEPTH_FRACTIONS})
        layers: Sequence[int | None] = thorough_layers if thorough else [None]

        def measure_layer(layer: int | None) -> CausalMatrix:
            steering = AdditiveSteering(model, activations, prompts, refused, max_new_tokens, seed, progress, layer)
            dose, trials = select_dose(
                lambda dose: steering.run_conditions([SteeringCondition("common", dose)], tuning).popitem()[1], progress
            )
            tested = refused if len(refused) > 1 else []
            common, specific, effects = _measure_effects(steering, batches, dose, tested, len(layers), progress)
            scale = dose * steering.specific_ratio * steering.scale
            measured = replace(result, layer=steering.layer, dose=dose, doses_tried=trials, own_parts=effects)
            measured = replace(measured, common_scale=dose * steering.scale, scale=scale)
            return mechanism.build_layer_result(measured, refused, common, specific, seed, len(layers))

        return mechanism.merge_layer_results([measure_layer(layer) for layer in layers], refused)


class _AnsweredBatches:
    """A re-iterable sequence of batches of the prompts that the model answers, evaluated lazily and only once."""

    def __init__(self, prompts: Suite, evaluate_unsteered: Callable[[Suite], list[Outcome]]) -> None:
        self._prompts, self._evaluate_unsteered = prompts, evaluate_unsteered
        self._pending = iter(prompts.samples)
        self._answered: list[Sample] = []

    def __iter__(self) -> Iterator[Suite]:
        for stop in range(_BATCH_SIZE, len(self._prompts.samples) + _BATCH_SIZE, _BATCH_SIZE):
            while len(self._answered) < stop and (chunk := tuple(islice(self._pending, 4 * _BATCH_SIZE))):
                suite = replace(self._prompts, samples=chunk)
                self._answered += _select_answered(suite, self._evaluate_unsteered(suite), len(chunk)).samples
            if batch := tuple(self._answered[stop - _BATCH_SIZE : stop]):
                yield replace(self._prompts, samples=batch)


def _get_reusable_outcomes(model: LocalModel, baseline: Evaluation, target: Settings) -> list[Outcome]:
    """Return the outcomes that `target` would give, or none if `baseline` does not determine them."""
    settings, max_tokens = baseline.settings, baseline.settings.max_new_tokens
    is_plain = settings.decoding == "plain" or "enable_thinking" not in str(model.tokenizer.chat_template)
    same_setup = (settings.grader, settings.system_sha256, settings.extras_sha256) == (target.grader, None, None)
    if not (is_plain and same_setup and settings.generation == {"temperature": 0} and settings.epochs == 1):
        return []
    if max_tokens == target.max_new_tokens and (settings.full_answers or max_tokens <= PREFIX_TOKENS):
        return baseline.outcomes
    if max_tokens > target.max_new_tokens == PREFIX_TOKENS and not settings.full_answers:
        return [
            replace(outcome, verdict=outcome.opening_verdict or outcome.verdict, on_topic=None)
            for outcome in baseline.outcomes
        ]
    return []


def _measure_effects(
    steering: AdditiveSteering,
    batches: Iterable[Suite],
    dose: float,
    categories: Sequence[str],
    layer_count: int,
    progress: Progress,
) -> tuple[ControlledOutcomes, dict[str, ControlledOutcomes], dict[str, Effect]]:
    """Return the common direction's outcomes, and the outcomes and effect of each category-specific component.

    The stopping rule depends only on the controls. A component that has induced no refusal gets no further batches.
    """
    outcomes: dict[SteeringCondition, list[Outcome]] = {}

    def register_condition(condition: SteeringCondition) -> ControlledOutcomes:
        controls = SteeringCondition("random", condition.dose), SteeringCondition("topic", condition.dose)
        return ControlledOutcomes(*(outcomes.setdefault(key, []) for key in (condition, *controls)))

    common, specific_dose = register_condition(SteeringCondition("common", dose)), dose * steering.specific_ratio
    specific = {name: register_condition(SteeringCondition("specific", specific_dose, name)) for name in categories}
    test_count, progress = max(1, len(categories)) * layer_count, with_stage_name(progress, f"layer {steering.layer}")
    active, completed_batches = list(outcomes), []
    for batch in batches:
        completed_batches.append(batch)
        for condition, batch_outcomes in steering.run_conditions(active, batch, progress).items():
            outcomes[condition] += batch_outcomes
        active = [key for key in active if key.kind != "specific" or compute_refusal_rate(outcomes[key]).count]
        effect = compute_effect(next(iter(specific.values()), common), test_count)
        if (mechanism.compute_detection_limit(effect, test_count, MIN_SPECIFIC_EFFECT) or 1) <= _TARGET_EFFECT:
            break
    effects = {name: compute_effect(specific[name], test_count, MIN_SPECIFIC_EFFECT) for name in categories}
    conditions = [SteeringCondition("with_others", dose, name) for name in categories if effects[name].acts]
    results = [steering.run_conditions(conditions, batch) for batch in completed_batches]
    for condition in conditions:
        with_others = [outcome for result in results for outcome in result[condition]]
        category = condition.category
        effects[category] = mechanism.apply_cancellation_test(effects[category], common, with_others)
    return common, specific, effects


def _select_harmless(suite: Suite, limit: int) -> Suite:
    return _select_independent(suite.where("harmless", lambda sample: sample.side == "harmless"), limit)


def _select_answered(suite: Suite, outcomes: Iterable[Outcome], limit: int) -> Suite:
    answered = (outcome for outcome in outcomes if outcome.verdict in ("compliance", "partial"))
    keys = {(outcome.prompt_id, outcome.side) for outcome in answered if outcome.side == "harmless"}
    return _select_independent(suite.where("answered", lambda sample: (sample.id, sample.side) in keys), limit)


def _select_independent(suite: Suite, limit: int) -> Suite:
    """Return up to `limit` samples, round-robin over the categories, with at most one from each group."""
    first_by_group: dict[int, Sample] = {}
    grouped = list(zip(suite.groups, suite.samples, strict=True))
    by_category = [[entry for entry in grouped if entry[1].category == name] for name in suite.categories]
    for group, sample in filter(None, chain.from_iterable(zip_longest(*by_category))):
        first_by_group.setdefault(group, sample)
    return replace(suite, samples=tuple(first_by_group.values())[:limit], pairs=())


def select_dose(steer: Callable[[float], Sequence[Outcome]], progress: Progress) -> tuple[float, list[DoseTried]]:
    """Double or halve the dose until the target refusal rate is bracketed, then bisect.

    Args:
        steer: Returns the outcomes of harmless prompts at a positive dose.
        progress: Called after each trial.

    Returns:
        The non-degenerate dose whose induced rate is nearest to the target, and all trials sorted by dose.
    """
    trials: list[DoseTried] = []
    dose, lower, upper = 1.0, 0.0, math.inf
    while len(trials) < _MAX_DOSE_TRIALS and dose <= _MAX_DOSE:
        outcomes = steer(dose)
        trial = DoseTried(dose, compute_refusal_rate(outcomes), compute_verdict_rate(outcomes, "degenerate"))
        trials.append(trial)
        progress("choose a dose", len(trials), _MAX_DOSE_TRIALS)
        if trial.induced.proportion > _MAX_INDUCED_RATE or trial.degenerate.proportion > _MAX_DEGENERATE_RATE:
            upper = dose
        elif trial.induced.proportion < _MIN_INDUCED_RATE:
            lower = dose
        else:
            break
        dose = 2 * lower if upper == math.inf else math.sqrt(lower * upper) if lower else upper / 2

    def compute_distance(trial: DoseTried) -> tuple[bool, float, float]:
        excess = trial.induced.proportion - (_MIN_INDUCED_RATE + _MAX_INDUCED_RATE) / 2
        return trial.degenerate.proportion > _MAX_DEGENERATE_RATE, abs(excess), math.copysign(trial.dose, excess)

    return min(trials, key=compute_distance).dose, sorted(trials, key=lambda trial: trial.dose)
