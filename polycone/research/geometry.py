"""Run the geometry analysis on a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polycone.core.errors import MeasurementError
from polycone.core.progress import Progress, ignore_progress
from polycone.engine.capture.activations import Activations
from polycone.engine.model import Model
from polycone.geometry.analysis import Contrast, analyse, require_categories
from polycone.geometry.results import Geometry
from polycone.prompts.bundled import bundled_prompts, load_topic_contrast
from polycone.prompts.suite import Pair, Suite


def require_pairs(suite: Suite) -> None:
    """Raise MeasurementError if `suite` has no matched pairs."""
    if not suite.pairs:
        raise MeasurementError("this needs matched pairs, with the columns category, harmful and harmless")


def capture_pairs(activations: Activations, *suites: Suite, progress: Progress = ignore_progress) -> None:
    """Add both prompts of every pair in `suites` to `activations` in one pass, reporting to `progress`."""
    pairs = [pair for suite in suites for pair in suite.pairs]
    activations.add((text for pair in pairs for text in (pair.harmful, pair.harmless)), progress)


class LazyDifferences:
    """Computes differences one layer at a time, since all layers together can exceed the available memory."""

    def __init__(self, activations: Activations, pairs: Sequence[Pair]) -> None:
        self._activations = activations
        self._harmful, self._harmless = [pair.harmful for pair in pairs], [pair.harmless for pair in pairs]
        self.shape = activations.shape(self._harmful)

    def __getitem__(self, index: tuple[slice, int]) -> np.ndarray:
        rows, layer = index
        differences = self._activations.read_layer(self._harmful[rows], layer)
        differences -= self._activations.read_layer(self._harmless[rows], layer)
        return differences


def build_contrast(activations: Activations, suite: Suite) -> Contrast:
    """Return harmful − harmless `activations` for the captured pairs of `suite`; raise MeasurementError if none."""
    require_pairs(suite)
    categories, groups = [pair.category for pair in suite.pairs], [pair.group for pair in suite.pairs]
    return Contrast(LazyDifferences(activations, suite.pairs), categories, groups)


def measure_geometry(
    model: Model, prompts: Suite | None = None, *, seed: int = 0, progress: Progress = ignore_progress
) -> Geometry:
    """Measure the geometry of refusal at every layer, with all three controls.

    Args:
        model: The model whose activations are captured.
        prompts: Matched pairs. Defaults to the bundled set.
        seed: Seed of the resampling.
        progress: Progress callback.

    Returns:
        The statistics of each layer and the conclusion over all layers.

    Raises:
        MeasurementError: `prompts` has no pairs or only one category, or an activation is not finite.
    """
    return analyse_activations(Activations(model), prompts or bundled_prompts(), seed, progress)


def analyse_activations(activations: Activations, prompts: Suite, seed: int, progress: Progress) -> Geometry:
    """Run `measure_geometry` on the model of `activations`, reusing what that cache holds."""
    require_pairs(prompts)
    require_categories(prompts.categories)
    topics = load_topic_contrast(prompts)
    capture_pairs(activations, prompts, topics, progress=progress)
    contrast, control = build_contrast(activations, prompts), build_contrast(activations, topics)
    geometry = analyse(contrast, topics=control, seed=seed, progress=progress)
    if activations.model.tokenizer.chat_template is None:
        return replace(geometry, notes=[*geometry.notes, "The model has no chat template; prompts went in bare."])
    return geometry
