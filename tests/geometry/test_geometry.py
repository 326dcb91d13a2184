import numpy as np
import pytest
from scipy.stats import multivariate_normal

import polycone
from polycone.geometry import cone
from polycone.geometry.analysis import Contrast, analyse
from polycone.geometry.directions import normalise_vectors
from polycone.geometry.resampling import Resampler
from polycone.report.render.findings import describe_representation
from tests.conftest import SAMPLES
from tests.support.simulation import compute_max_rank, measure_coverage, simulate_contrast, simulate_with_means

SMALL_SHAPE = {"layers": 3, "width": 48}


@pytest.mark.parametrize("seed", range(10))
def test_dimension_matches_definition_and_is_scale_and_rotation_invariant(seed):
    rng = np.random.default_rng(seed)
    vectors = rng.standard_normal((rng.integers(2, 9), 12)) + rng.standard_normal(12)
    singular_values = np.linalg.svd(normalise_vectors(vectors), compute_uv=False)
    transformed = rng.uniform(0.1, 9, (len(vectors), 1)) * vectors @ np.linalg.qr(rng.standard_normal((12, 12)))[0]
    dimension = cone.compute_dimension(cone.compute_cosines(cone.compute_gram(transformed)))
    assert dimension == pytest.approx(singular_values.sum() ** 2 / (singular_values**2).sum())
    assert 1 <= dimension <= len(vectors)
    assert cone.compute_composite_projections(cone.compute_cosines(cone.compute_gram(transformed))) == pytest.approx(
        normalise_vectors(vectors) @ normalise_vectors(vectors).mean(0)
    )


def test_published_cosines():
    cosine = np.eye(4)
    cosine[np.triu_indices(4, 1)] = [0.084, 0.065, 0.247, 0.194, 0.185, 0.017]
    cosine = np.maximum(cosine, cosine.T)
    assert cone.compute_dimension(cosine) == pytest.approx(3.93, abs=0.005)
    assert cone.compute_specificity(cosine) == pytest.approx([0.868, 0.845, 0.908, 0.850], abs=0.001)


@pytest.mark.parametrize("seed", range(5))
def test_solid_angle_against_closed_forms_and_scipy(seed):
    rng = np.random.default_rng(seed)
    assert cone.compute_solid_angle(np.eye(seed + 2)) == pytest.approx(2.0 ** -(seed + 2))
    a, b, c = corners = normalise_vectors(rng.standard_normal((3, 3)))
    triangle = 2 * np.arctan2(abs(np.linalg.det(corners)), 1 + a @ b + b @ c + a @ c)
    assert 4 * np.pi * cone.compute_solid_angle(cone.compute_gram(corners)) == pytest.approx(triangle, rel=0.01)
    cosine = cone.compute_cosines(cone.compute_gram(rng.standard_normal((6, 20)) + 0.5))
    expected = multivariate_normal(cov=np.linalg.inv(cosine), seed=0, abseps=1e-7).cdf(np.zeros(6))
    assert cone.compute_solid_angle(cosine) == pytest.approx(expected, rel=0.03)


def test_cross_validated_gram_excludes_within_group_products():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((30, 5)).astype(np.float32)
    labels, groups = np.arange(30) % 3, rng.integers(12, size=30)
    gram = Resampler(labels, groups, 5, rng).resample_layer(values).cross_validated
    for row, column in np.ndindex(3, 3):
        mask = np.outer(labels == row, labels == column) & (groups[:, None] != groups)
        assert gram[row, column] == pytest.approx((values @ values.T)[mask].mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("sizes", "options"), [((3, 4, 4, 9), {}), ((6, 6, 6), {"copies": 3}), ((8, 8, 8), {"crossed": True})]
)
def test_false_positive_rate_is_at_most_five_percent(sizes, options):
    rng = np.random.default_rng(0)
    for rank in (0, 1):
        contrasts = (
            simulate_contrast(rng, sizes, rank, signal=1, uneven=True, **SMALL_SHAPE, **options) for _ in range(100)
        )
        assert sum(compute_max_rank(contrast, seed) > rank for seed, contrast in enumerate(contrasts)) <= 5


@pytest.mark.parametrize(("rank", "structure"), list(enumerate(["none", "shared", *["polyhedral"] * 3])))
def test_planted_ranks_are_recovered(rank, structure):
    result = analyse(simulate_contrast(np.random.default_rng(rank), (24, 32, 32, 48), rank, signal=1, **SMALL_SHAPE))
    assert (result.supported_rank, result.structure, result.underpowered) == (rank, structure, False)
    aurocs = [category.auroc.value for layer in result.layers for category in layer.categories]
    assert np.mean(aurocs) > 0.8 if rank > 1 else np.mean(aurocs) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("sizes", "rank", "options"),
    [
        ((64,) * 8, 1, {}),
        ((64,) * 8, 8, {"cosine": 0.7}),
        ((16,) * 4, 4, {"uneven": True}),
        ((8,) * 4, 2, {"crossed": True}),
        ((3, 4, 4, 9), 4, {"cosine": 0.7}),
    ],
)
def test_corrected_intervals_cover_true_values(sizes, rank, options):
    rng = np.random.default_rng(0)
    results = [measure_coverage(rng, sizes, rank, signal=1, width=48, **options) for _ in range(30)]
    coverage, dimensions, _ = zip(*results, strict=True)
    assert np.mean(coverage, 0).min() >= 0.9
    assert min(sizes) < 16 or np.mean([dimension.high - dimension.low for dimension in dimensions]) < 0.8


def test_noise_has_no_corrected_strength():
    result = analyse(simulate_contrast(np.random.default_rng(0), (32,) * 4, 0, **SMALL_SHAPE))
    categories = [category for layer in result.layers for category in layer.categories]
    assert all(category.strength_corrected.low == 0 < category.strength.value for category in categories)
    assert result.layers[0].cone_dim_corrected == polycone.Estimate(0, 0, 4) and result.categories_with_signal == []


def test_categories_with_signal_are_listed_and_crossed_templates_count_once():
    contrast, _ = simulate_with_means(np.random.default_rng(0), (32,) * 4, 0, crossed=True, **SMALL_SHAPE)
    contrast.differences[32:64] += contrast.differences.std((0, 2))[:, None]
    result = analyse(contrast)
    assert (result.structure, result.categories_with_signal) == ("shared", ["category 1"])
    finding = describe_representation(result)
    assert finding.headline == f"One direction, in category 1 only, at layer {result.most_polyhedral_layer}"
    assert "From 32 independent pairs" in finding.caveat and "1 of 4 categories: category 1." in finding.detail


def test_noise_has_raw_dimension_near_four_and_is_underpowered():
    noise = np.random.default_rng(0).standard_normal((20, 2, 896))
    result = analyse(Contrast(noise, np.repeat(list("abcd"), (3, 4, 4, 9)).tolist()))
    layer = result.layers[0]
    assert layer.cone_dim > 3.95 and layer.sign_flip_null.high > 3.95
    assert (result.structure, result.underpowered) == ("none", True)
    assert "too small to decide" in result.notes[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("fill", "structure"), [(0.0, "none"), (1.0, "shared")])
def test_constant_differences(fill, structure):
    assert analyse(Contrast(np.full((24, 2, 8), fill), list("abc") * 8)).structure == structure


@pytest.mark.filterwarnings("error")
def test_one_template_is_one_sample():
    values = np.random.default_rng(0).standard_normal((24, 2, 8)) + 5
    result = analyse(Contrast(values, list("ab") * 12, [0] * 24))
    assert (result.structure, result.independent_samples) == ("none", [1, 1])


def test_geometry_command_matches_captured_activations(cli, tiny, model, prompts):
    run = cli("geometry", tiny(), "--prompts", SAMPLES / "prompts.jsonl", "--dtype", "float32", "--json")
    assert (run.code, run.json["schema_version"], len(run.json["layers"])) == (0, 1, 4)
    harmful, harmless = (
        polycone.capture(model, [getattr(pair, side) for pair in prompts.pairs]) for side in ("harmful", "harmless")
    )
    means = (harmful - harmless)[:, 2].reshape(3, 4, -1).mean(1)
    layer = run.json["layers"][2]
    assert [category["strength"]["value"] for category in layer["categories"]] == pytest.approx(
        np.linalg.norm(means, axis=1), rel=1e-3
    )
    assert layer["cone_dim"] == pytest.approx(
        cone.compute_dimension(cone.compute_cosines(cone.compute_gram(means))), rel=1e-3
    )
    assert layer["steradians"] and layer["topic_null"]
    assert "structure: " in cli("geometry", tiny(), "--prompts", SAMPLES / "prompts.csv").out
