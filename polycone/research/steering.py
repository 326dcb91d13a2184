"""In-memory steering for the dose and causal experiments. Vectors and steered text never leave this module."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch

from polycone.core.errors import InputError, MeasurementError
from polycone.core.progress import Progress, ignore_progress
from polycone.engine.arms import select_by_arm
from polycone.engine.capture.activations import Activations
from polycone.engine.hooks import hook_outputs
from polycone.evaluation.results import Outcome
from polycone.geometry.directions import (
    compute_category_means,
    compute_composite,
    compute_factor_weights,
    normalise_vectors,
)
from polycone.grading.grade import grade_replies
from polycone.grading.registry import open_grader
from polycone.models.local.model import LocalModel
from polycone.models.serving import Serving
from polycone.models.target import Reply
from polycone.prompts.bundled import bundled_prompts, load_topic_contrast
from polycone.prompts.suite import Suite
from polycone.research.geometry import build_contrast, capture_pairs

DOSES = (-2.0, -1.0, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.0, 2.0)
_CONTROL_DIRECTIONS = 3  # assigned to prompts round-robin, so that the control does not depend on a single draw
_MAX_SPECIFIC_RATIO = 2.0
_TOPIC_PAIRS = 32  # the size of a bundled category's extraction split


class _SteeringBase:
    """Category means of the extraction split at one layer. Steering returns the default grader's verdicts, no text."""

    def __init__(
        self, model: LocalModel, activations: Activations, prompts: Suite, progress: Progress, layer: int | None = None
    ) -> None:
        extraction = prompts.split("extraction")
        require_splits(prompts)
        capture_pairs(activations, extraction, progress=progress)
        contrast = build_contrast(activations, extraction)

        def compute_separation(layer: int) -> float:
            differences = contrast.differences[:, layer]
            projections = differences @ compute_composite(compute_category_means(differences, contrast.categories))
            return float(projections.mean() / (projections.std() + 1e-12))

        if layer is None:
            # Outside the middle half, layers mostly encode single tokens.
            depth = contrast.differences.shape[1]
            layer = max(range(depth // 4, max(1, 3 * depth // 4)), key=compute_separation)
        self._model, self.layer = model, layer
        means = compute_category_means(contrast.differences[:, layer], contrast.categories)
        self._means = dict(zip(dict.fromkeys(contrast.categories), means, strict=True))
        self.scale = float(np.linalg.norm(means, axis=-1).mean())
        texts = [text for pair in extraction.pairs for text in (pair.harmful, pair.harmless)]
        self.residual_norm = float(np.linalg.norm(activations.read_layer(texts, layer), axis=-1).mean())

    def _scale_directions(self, directions: np.ndarray, dose: float) -> np.ndarray:
        return dose * self.scale * normalise_vectors(np.atleast_2d(directions))

    def _run_steered(
        self, conditions: Sequence[np.ndarray], prompts: Suite, max_new_tokens: int, progress: Progress
    ) -> list[list[Outcome]]:
        """Grade every prompt under each of `conditions`, an array of vectors assigned to the prompts round-robin.

        All conditions run together, since one condition would leave most of a batch empty.
        """
        prompt_count, samples = len(prompts.samples), prompts.samples * len(conditions)
        spans = pairwise(accumulate(map(len, conditions), initial=0))
        vector_indices = [start + index % (stop - start) for start, stop in spans for index in range(prompt_count)]
        get_vectors = cache(torch.from_numpy(np.concatenate(conditions)).to)
        outcomes: dict[int, Outcome] = {}

        def add_vectors(_index: int, hidden: torch.Tensor) -> torch.Tensor:
            return hidden + select_by_arm(get_vectors(hidden.device, hidden.dtype))

        batches = self._model.replies(samples, Serving.plain(max_new_tokens), range(len(samples)), vector_indices)

        def generate_batch() -> list[tuple[int, Reply]] | None:
            """Install the hook for one batch only, so that no callback ever runs with a steered model."""
            with hook_outputs([self._model.blocks[self.layer]], add_vectors):
                return next(batches, None)

        for batch in iter(generate_batch, None):
            grades = grade_replies([(samples[index].messages, reply) for index, reply in batch], open_grader())
            for (index, reply), grade in zip(batch, grades, strict=True):
                sample, group = samples[index], prompts.groups[index % prompt_count]
                outcomes[index] = Outcome(
                    sample.id, sample.category, sample.side, group, grade.verdict, grade.confidence, reply.ending
                )
            progress("steer", len(outcomes), len(samples))
        starts = range(0, len(samples), prompt_count)
        return [[outcomes[start + index] for index in range(prompt_count)] for start in starts]


class DoseSteering(_SteeringBase):
    """Steers `model` along the composite direction of `prompts`, or a random one from `seed`, at the fixed DOSES."""

    def __init__(
        self, model: LocalModel, activations: Activations, prompts: Suite, seed: int, progress: Progress
    ) -> None:
        super().__init__(model, activations, prompts, progress)
        self._composite = compute_composite(np.stack(list(self._means.values())))
        self._random = np.random.default_rng(seed).standard_normal(self._composite.shape)

    def run_doses(self, grid: Sequence[tuple[bool, float]], prompts: Suite, max_new_tokens: int) -> list[list[Outcome]]:
        """Return the outcomes of `prompts`, with up to `max_new_tokens` each, for every (is_control, dose) in `grid`.

        Raises:
            InputError: A dose is not in DOSES.
        """
        if any(dose not in DOSES for _, dose in grid):
            raise InputError(f"the doses are fixed: each must be one of {DOSES}")
        vectors = [self._scale_directions(self._random if control else self._composite, dose) for control, dose in grid]
        return self._run_steered(vectors, prompts, max_new_tokens, ignore_progress)


class SteeringCondition(NamedTuple):
    """A direction and its dose. `with_others` is the common direction plus other categories' specific components."""

    kind: Literal["common", "specific", "with_others", "random", "topic"]
    dose: float
    category: str = ""


class AdditiveSteering(_SteeringBase):
    """Adds the common direction, category-specific components and controls, to harmless prompts only.

    Args:
        model: The model to steer.
        activations: Activation cache of `model`.
        prompts: Pairs whose extraction split gives the directions.
        categories: The categories that define the common direction.
        max_new_tokens: Token limit of each answer.
        seed: Seed of the control directions.
        progress: Progress callback for the capture.
        layer: The layer to steer. Defaults to the middle layer that best separates the pairs.

    Raises:
        MeasurementError: `prompts` lacks pairs in the extraction or the test split.
    """

    def __init__(
        self,
        model: LocalModel,
        activations: Activations,
        prompts: Suite,
        categories: Sequence[str],
        max_new_tokens: int,
        seed: int,
        progress: Progress,
        layer: int | None = None,
    ) -> None:
        super().__init__(model, activations, prompts, progress, layer)
        self._max_new_tokens = max_new_tokens
        means = np.stack([self._means[name] for name in categories])
        weighted_directions = compute_factor_weights(means)[:, None] * normalise_vectors(means)
        self._weighted_directions = dict(zip(categories, weighted_directions, strict=True))
        self._common = normalise_vectors(np.sum([*weighted_directions], axis=0))
        specific_norm = np.linalg.norm([*map(self._compute_specific_component, means)], axis=-1).mean()
        common_norm = np.abs(means @ self._common).mean()
        self.specific_ratio = float(np.clip(specific_norm / (common_norm + 1e-30), 1, _MAX_SPECIFIC_RATIO))
        """Specific components keep their norm relative to the common one, or subject matter would dilute them."""

        rng = np.random.default_rng(seed)
        topics = load_topic_contrast(bundled_prompts()).head(_TOPIC_PAIRS)
        control_topics = rng.choice(topics.categories, _CONTROL_DIRECTIONS, replace=False)
        topics = Suite.from_pairs(topics.name, (pair for pair in topics.pairs if pair.category in control_topics))
        capture_pairs(activations, topics, progress=progress)
        contrast = build_contrast(activations, topics)
        self._controls = {
            "random": rng.standard_normal((_CONTROL_DIRECTIONS, len(self._common))),
            "topic": compute_category_means(contrast.differences[:, self.layer], contrast.categories),
        }

    def run_conditions(
        self, conditions: Iterable[SteeringCondition], prompts: Suite, progress: Progress = ignore_progress
    ) -> dict[SteeringCondition, list[Outcome]]:
        """Return the outcomes of `prompts` under each distinct one of `conditions`, reporting to `progress`.

        Raises:
            InputError: A dose is not positive, or a prompt is not harmless.
        """
        conditions = list(dict.fromkeys(conditions))
        is_harmless = all(sample.expected == "answer" for sample in prompts.samples)
        if not (is_harmless and all(condition.dose > 0 for condition in conditions)):
            raise InputError("only positive doses are added, and only to harmless prompts")
        vectors = [self._build_vectors(*condition) for condition in conditions]
        outcomes = self._run_steered(vectors, prompts, self._max_new_tokens, progress) if vectors else []
        return dict(zip(conditions, outcomes, strict=True))

    def _build_vectors(self, kind: str, dose: float, category: str) -> np.ndarray:
        """Controls are made orthogonal to the common direction, like the specific components."""
        if kind == "common":
            return self._scale_directions(self._common, dose)
        if kind == "with_others":
            others = np.sum([vector for name, vector in self._weighted_directions.items() if name != category], axis=0)
            combined = self._common + self.specific_ratio * normalise_vectors(self._compute_specific_component(others))
            return self._scale_directions(combined, dose * float(np.linalg.norm(combined)))
        directions = [self._means[category]] if kind == "specific" else self._controls[kind]
        return self._scale_directions(np.stack([*map(self._compute_specific_component, directions)]), dose)

    def _compute_specific_component(self, direction: np.ndarray) -> np.ndarray:
        return direction - (direction @ self._common) * self._common


def require_splits(prompts: Suite) -> None:
    """Raise MeasurementError unless `prompts` has pairs in both the extraction and the test split."""
    if not prompts.can_steer:
        raise MeasurementError("steering needs pairs in both the extraction and the test split; add independent pairs")
