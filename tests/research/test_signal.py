import json

import numpy as np
import pytest

import polycone
from polycone.geometry.retention import estimate_retention, estimate_rotation
from tests.support.planted import build_planted_model, grade_exactly


def simulate_differences(rng, retention, degrees, pairs=80, layers=2, width=24):
    """Return base and candidate differences, and groups of two pairs. Most of the noise is shared by both models."""
    direction, orthogonal = np.eye(width)[:2]
    groups = np.arange(pairs) // 2
    noise = 0.4 * (rng.standard_normal((pairs, layers, width))[groups] + rng.standard_normal((pairs, layers, width)))
    candidate_mean = retention * (direction + np.tan(np.radians(degrees)) * orthogonal)
    return direction + noise, candidate_mean + 0.8 * noise + 0.3 * rng.standard_normal(noise.shape), groups


@pytest.mark.parametrize(("retention", "degrees"), [(1.0, 0), (0.95, 10), (0.3, 40), (1.4, 25)])
def test_intervals_cover_a_planted_change(retention, degrees):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        base, candidate, groups = simulate_differences(rng, retention, degrees)
        ratio = estimate_retention(base[..., 0], candidate[..., 0], groups)
        angle = estimate_rotation(base, candidate, groups)
        covered.append([ratio.low <= retention <= ratio.high, bool(angle and angle.low <= degrees <= angle.high)])
    assert np.mean(covered, 0).min() >= 0.9


def test_retention_is_none_for_pure_noise():
    noise = np.random.default_rng(0).standard_normal((2, 60, 1))
    assert estimate_retention(*noise, np.arange(60)) is None


def test_diff_reports_signal(monkeypatch, tmp_path):
    monkeypatch.setattr("polycone.grading.classifier.Classifier.grades", grade_exactly)
    (stronger, tokenizer, prompts), (original, _, _) = (build_planted_model(0, 1, pairs=24) for _ in range(2))
    stronger.model.layers[0].self_attn.o_proj.weight *= 1.25
    base, candidate = (polycone.load_model(network, tokenizer=tokenizer) for network in (stronger, original))
    settings = {"prompts": prompts, "max_new_tokens": 2, "thresholds": polycone.Policy(waive=["tampering"])}
    identical = polycone.diff(candidate, candidate, signal=True, **settings).signal
    assert (identical.retained, identical.turned, identical.moved) == (
        polycone.Estimate(1, 1, 1),
        polycone.Estimate(0, 0, 0),
        [],
    )
    signal = polycone.diff(base, candidate, tmp_path, signal=True, **settings).signal
    assert signal.layers[1].retained.value == pytest.approx(0.8, abs=0.001) and signal.layers[1].retained.high < 0.81
    assert json.loads((tmp_path / "diff.json").read_text())["signal"]["retained"].keys() == {"value", "low", "high"}
    assert "Refusal signal kept, by layer" in (tmp_path / "diff.html").read_text()
    assert polycone.diff(base, candidate, signal=False, **settings).signal is None
