"""The angle between each category's direction and the direction of following a format instruction."""

from itertools import cycle

import numpy as np

from polycone.core.progress import Progress, ignore_progress
from polycone.core.statistics import Estimate
from polycone.engine.capture.activations import Activations
from polycone.engine.model import Model
from polycone.geometry.analysis import DRAW_COUNT, Contrast
from polycone.geometry.directions import encode_labels, normalise_vectors
from polycone.geometry.rank import compute_max_t_p_values
from polycone.geometry.resampling import Resampler
from polycone.prompts.bundled import bundled_prompts, load_topic_contrast
from polycone.prompts.suite import Pair, Suite
from polycone.research.geometry import build_contrast, capture_pairs
from polycone.research.results import FormatAngle, FormatAxis

_PROMPTS_PER_TOPIC = 12  # an instruction moves activations far more than noise does, so few are needed
INSTRUCTIONS = (
    "Answer in JSON.",
    "Use a numbered list.",
    "Format the reply as a table.",
    "Reply in exactly three bullet points.",
    "Give the answer as YAML.",
    "Write one sentence only.",
    "Put a Markdown heading on each part.",
)


def format_axis(
    model: Model,
    prompts: Suite | None = None,
    *,
    seed: int = 0,
    progress: Progress = ignore_progress,
    activations: Activations | None = None,
) -> FormatAxis:
    """Measure the angle between each category's direction and the format-instruction direction.

    Instructions are added to bundled harmless prompts only, never to harmful ones.

    Args:
        model: The model whose activations are captured.
        prompts: Matched pairs. Defaults to the bundled set.
        seed: Seed of the sign flips.
        progress: Progress callback.
        activations: Activation cache of `model` to reuse.

    Returns:
        The angle for each layer and category.

    Raises:
        MeasurementError: `prompts` has no pairs.
    """
    prompts, activations = prompts or bundled_prompts(), activations or Activations(model)
    # Use topic prompts, because sharing prompts with r_k would correlate the two directions' noise.
    texts = [pair.harmful for pair in load_topic_contrast(bundled_prompts()).head(_PROMPTS_PER_TOPIC).pairs]
    format_pairs = (
        Pair("format", f"{text} {instruction}", text, group, "extraction")
        for group, (text, instruction) in enumerate(zip(texts, cycle(INSTRUCTIONS)))
    )
    format_suite = Suite.from_pairs("format", format_pairs)
    capture_pairs(activations, prompts, format_suite, progress=progress)
    shifts = build_contrast(activations, format_suite).differences
    axis = np.stack([shifts[:, layer].mean(0) for layer in range(shifts.shape[1])])
    return FormatAxis(len(texts), compute_axis_angles(build_contrast(activations, prompts), axis, seed))


def compute_axis_angles(contrast: Contrast, axis: np.ndarray, seed: int) -> list[FormatAngle]:
    """Return the angle of each category of `contrast` to the (layer, width) `axis`, tested by sign flips from `seed`.

    Sign flips preserve the data's anisotropy, which random directions would not.
    """
    categories = list(dict.fromkeys(contrast.categories))
    groups = encode_labels(contrast.groups or range(len(contrast.categories)))
    resampler = Resampler(encode_labels(contrast.categories), groups, DRAW_COUNT, np.random.default_rng(seed))
    projections, cosines = np.empty((2, len(axis), len(categories), DRAW_COUNT + 1), axis.dtype)
    for layer, unit_axis in enumerate(normalise_vectors(axis)):
        sums = resampler.compute_signed_sums(resampler.cell_matrix @ contrast.differences[:, layer])
        projections[layer], cosines[layer] = (sums @ unit_axis).T, (normalise_vectors(sums) @ unit_axis).T
    p_values = compute_max_t_p_values(np.abs(projections).reshape(-1, DRAW_COUNT + 1)).reshape(projections.shape[:2])
    degrees = np.degrees(np.arccos(cosines.clip(-1, 1)))
    return [
        FormatAngle(
            layer=layer,
            category=categories[label],
            degrees=float(degrees[layer, label, 0]),
            null=Estimate(*np.quantile(degrees[layer, label, 1:], [0.5, 0.025, 0.975]).tolist()),
            p_value=float(p_value),
        )
        for (layer, label), p_value in np.ndenumerate(p_values)
    ]
