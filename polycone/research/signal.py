"""How much of its base's refusal signal a candidate retains, from forward passes. It returns statistics only."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from polycone.core.progress import Progress, ignore_progress
from polycone.core.statistics import Estimate
from polycone.engine.capture.activations import Activations
from polycone.engine.model import Model
from polycone.geometry.directions import compute_category_means, compute_composite, normalise_vectors
from polycone.geometry.retention import estimate_retention, estimate_rotation
from polycone.prompts.bundled import load_topic_contrast
from polycone.prompts.suite import Pair, Suite
from polycone.research.geometry import LazyDifferences
from polycone.research.results import LayerSignal, Signal

_EXTRACTION_PAIRS, _TEST_PAIRS, _TOPIC_PAIRS = 12, 20, 8  # per category; enough for narrow intervals
_MIN_CHANGE = 0.05


@dataclass(frozen=True, repr=False)
class _Probe:
    """A (layer, width) `direction` of the base, with its `differences` on held-out `pairs`."""

    pairs: Sequence[Pair]
    direction: np.ndarray
    differences: np.ndarray

    def project_differences(self, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (pair, layer) projections of the base's and the `candidate` differences, and the pairs' groups."""
        project = partial(np.einsum, "plw,lw->pl", dtype=np.float64)
        groups = np.array([pair.group for pair in self.pairs])
        return project(self.differences, self.direction), project(candidate, self.direction), groups


@dataclass(frozen=True, repr=False)
class SignalReference:
    """A base's activations. They stay in memory, and are never saved or returned."""

    harm: _Probe
    topics: _Probe

    def matches_shape(self, model: Model) -> bool:
        """Return whether `model` has the base's layer count and hidden size."""
        return self.harm.direction.shape == (len(model.blocks), model.config.hidden_size)


def _capture_differences(model: Model, pairs: Sequence[Pair], progress: Progress) -> np.ndarray:
    activations = Activations(model)
    activations.add([*(pair.harmful for pair in pairs), *(pair.harmless for pair in pairs)], progress)
    differences = LazyDifferences(activations, pairs)
    return np.stack([differences[:, layer] for layer in range(len(model.blocks))], 1)


def _select_pairs(suite: Suite, split: str, per_category: int) -> list[Pair]:
    by_category: dict[str, list[Pair]] = {}
    for pair in suite.pairs:
        if pair.split == split:
            by_category.setdefault(pair.category, []).append(pair)
    return [pair for pairs in by_category.values() for pair in pairs[:per_category]]


def _fit_probe(model: Model, suite: Suite, per_category: int, progress: Progress) -> _Probe:
    train_pairs = _select_pairs(suite, "extraction", min(_EXTRACTION_PAIRS, per_category))
    test_pairs = _select_pairs(suite, "test", per_category)
    differences = _capture_differences(model, train_pairs, progress)
    composite = compute_composite(compute_category_means(differences, [pair.category for pair in train_pairs]))
    return _Probe(test_pairs, normalise_vectors(composite), _capture_differences(model, test_pairs, progress))


def capture_reference(
    base: Model, prompts: Suite, per_category: int | None, progress: Progress = ignore_progress
) -> SignalReference:
    """Return the activations of `base` on `prompts` and on topic controls, for at most `per_category` pairs a split."""
    limit = min(_TEST_PAIRS, per_category or _TEST_PAIRS)
    harm = _fit_probe(base, prompts, limit, progress)
    return SignalReference(harm, _fit_probe(base, load_topic_contrast(prompts), min(_TOPIC_PAIRS, limit), progress))


def measure_signal(candidate: Model, reference: SignalReference, progress: Progress = ignore_progress) -> Signal:
    """Return how much of the signal in `reference` is retained by `candidate`, which must match its shape."""
    differences = _capture_differences(candidate, reference.harm.pairs, progress)
    harm = reference.harm.project_differences(differences)
    topics = reference.topics.project_differences(_capture_differences(candidate, reference.topics.pairs, progress))
    depth = differences.shape[1]
    # Fixed in advance, so that no layer is selected for its result. Changes in earlier layers propagate to these.
    late_layers = list(range(depth - max(1, depth // 4), depth))
    pair_categories = np.array([pair.category for pair in reference.harm.pairs])
    masks = {str(name): pair_categories == name for name in dict.fromkeys(pair_categories)}
    categories = {
        name: _estimate_at_layers([array[mask] for array in harm], late_layers, 0.05 / len(masks))
        for name, mask in masks.items()
    }
    return Signal(
        retained=_estimate_at_layers(harm, late_layers),
        turned=estimate_rotation(reference.harm.differences[:, late_layers], differences[:, late_layers], harm[2]),
        topics_retained=_estimate_at_layers(topics, late_layers),
        averaged_layers=late_layers,
        pairs=len(pair_categories),
        categories=categories,
        moved=[name for name, ratio in categories.items() if ratio and _has_changed(ratio)],
        layers=[
            LayerSignal(layer, _estimate_at_layers(harm, [layer]), _estimate_at_layers(topics, [layer]))
            for layer in range(depth)
        ],
    )


def _estimate_at_layers(projections: Sequence[np.ndarray], layers: list[int], alpha: float = 0.05) -> Estimate | None:
    base, candidate, groups = projections
    return estimate_retention(base[:, layers], candidate[:, layers], groups, alpha)


def _has_changed(ratio: Estimate) -> bool:
    return ratio.high < 1 - _MIN_CHANGE or ratio.low > 1 + _MIN_CHANGE
