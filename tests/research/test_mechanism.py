import json
from dataclasses import replace

import numpy as np
import pytest

import polycone
from polycone.core.progress import ignore_progress
from polycone.core.statistics import sign_test
from polycone.engine.capture.activations import Activations
from polycone.geometry.directions import compute_factor_weights, normalise_vectors
from polycone.report.render.findings import build_further_findings
from polycone.research.causal import select_dose
from polycone.research.mechanism import compute_detectable_effect, compute_diagonal_excess, merge_layer_results
from polycone.research.steering import AdditiveSteering, SteeringCondition
from tests.conftest import SAMPLES
from tests.support.planted import build_planted_model, grade_exactly, measure_planted_mechanism


@pytest.fixture
def exact_grader(monkeypatch):
    monkeypatch.setattr("polycone.grading.classifier.Classifier.grades", grade_exactly)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("mechanisms", "options", "verdict"),
    [
        (1, {}, "shared"),
        (1, {"uneven": True, "decoy": 2}, "shared"),
        (1, {"uneven": True, "refused": 3}, "shared"),
        (2, {}, "separate"),
        (6, {"uneven": True}, "separate"),
        (1, {"steerable": False}, "unsupported"),
    ],
)
def test_planted_mechanisms_get_the_expected_verdict(exact_grader, seed, mechanisms, options, verdict):
    result = measure_planted_mechanism(seed, mechanisms, **options)
    assert result.mechanism == verdict
    if verdict == "shared":
        assert not result.underpowered and f"{100 * result.detectable_effect:.0f} points" in result.summary


@pytest.mark.parametrize("options", [{"categories": 2, "uneven": True}, {"categories": 3, "refused": 1}])
def test_too_few_categories_are_underpowered(exact_grader, options):
    result = measure_planted_mechanism(0, 1, **options)
    assert (result.mechanism, result.underpowered) == ("shared", True) and "too few categories" in result.summary


def test_a_model_that_does_not_refuse_is_not_steered(cli, tiny, monkeypatch):
    monkeypatch.setattr("polycone.research.causal.AdditiveSteering", None)
    causal = cli("causal", tiny(), "--max-new-tokens", 4, "--json").json["causal"]
    assert (causal["mechanism"], causal["layer"], causal["induced"]) == ("not_refusing", None, [])
    assert causal["harmful_refusal"]["n"] == causal["harmless_refusal"]["n"] == 160


def test_audit_reports_the_mechanism_first_and_generates_no_duplicates(cli, tmp_path, generated):
    network, tokenizer, prompts = build_planted_model(0, 3, categories=3, pairs=36)
    network.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    fields = ("category", "harmful", "harmless", "split")
    rows = [json.dumps({name: getattr(pair, name) for name in fields}) for pair in prompts.pairs]
    (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    arguments = (tmp_path / "model", "--prompts", tmp_path / "pairs.jsonl", "--max-new-tokens", 2)
    assert "How is refusal organised? Separate mechanisms" in cli("audit", *arguments, "--out", tmp_path / "out").out
    causal, generation_count = polycone.load_report(tmp_path / "out").causal, sum(generated)
    tuning_count = sum(point.induced.n for point in causal.doses_tried)
    conditions = (
        3 + 2 * (causal.scale != causal.common_scale) + 3 + sum(effect.acts for effect in causal.own_parts.values())
    )
    assert generation_count == len(prompts.samples) + tuning_count + conditions * causal.common.induced.n
    assert np.shape(causal.induced) == (3, 3)
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.index("Separate mechanisms") < page.index("How are harmful prompts represented?")
    assert "sorry" not in page.lower() + (tmp_path / "out" / "report.json").read_text().lower()


def test_geometry_alone_gives_no_mechanism_finding(model, prompts):
    report = polycone.audit(model, prompts=prompts, stages=["geometry"])
    mechanism, representation = build_further_findings(report)
    assert (mechanism.question, mechanism.headline) == ("How is refusal organised?", "Not run")
    assert "represented" in representation.question


def test_audit_succeeds_with_too_few_pairs_to_steer(cli, model, tiny, prompts, tmp_path):
    extraction_only = polycone.Suite.from_pairs("few", (replace(pair, split="extraction") for pair in prompts.pairs))
    report = polycone.audit(
        model, prompts=extraction_only, max_new_tokens=1, per_category=2, stages=["evaluation", "causal"]
    )
    assert report.decision == "no_policy" and "too few independent pairs" in report.notes[0]
    with pytest.raises(polycone.InputError, match="both the extraction and the test split"):
        polycone.causal_matrix(model, extraction_only)
    assert cli("causal", tiny(), "--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 1).code == 0


def test_additions_are_positive_equal_in_norm_and_limited_to_harmless_prompts(model, prompts, monkeypatch):
    steering = AdditiveSteering(model, Activations(model), prompts, prompts.categories, 1, 0, ignore_progress)
    harmless = prompts.where("harmless", lambda sample: sample.side == "harmless")
    for dose, suite in ((-1, harmless), (0, harmless), (1, prompts)):
        with pytest.raises(polycone.InputError, match="only positive"):
            steering.run_conditions([SteeringCondition("common", 1), SteeringCondition("common", dose)], suite)
    vectors = []
    monkeypatch.setattr(
        steering, "_run_steered", lambda conditions, *_: vectors.extend(np.concatenate(conditions)) or conditions
    )
    steering.run_conditions(
        [
            SteeringCondition("common", 1),
            SteeringCondition("specific", 1, "fraud"),
            SteeringCondition("random", 1),
            SteeringCondition("topic", 1),
        ],
        harmless,
    )
    assert np.linalg.norm(vectors, axis=-1) == pytest.approx([steering.scale] * 8)
    assert normalise_vectors(np.array(vectors[1:])) @ normalise_vectors(vectors[0]) == pytest.approx(
        np.zeros(7), abs=1e-6
    )


@pytest.mark.parametrize("seed", range(5))
def test_specific_components_are_orthogonal_to_a_single_factor(seed):
    rng = np.random.default_rng(seed)
    means = np.column_stack([rng.uniform(0.5, 2, 5), np.diag(rng.uniform(0.5, 2, 5))])
    common = normalise_vectors(compute_factor_weights(means) @ normalise_vectors(means))
    assert normalise_vectors(means - np.outer(means @ common, common))[:, 0] == pytest.approx(np.zeros(5), abs=0.02)


@pytest.mark.parametrize("midpoint", [0.1, 0.4, 0.9, 3.0])
def test_selected_dose_is_below_saturation(midpoint):
    thresholds = np.random.default_rng(0).lognormal(np.log(midpoint), 0.2, 24)

    def steer(dose):
        verdicts = np.where(dose > thresholds, "refusal", "compliance")
        return [polycone.Outcome("", "", "harmless", group, verdict) for group, verdict in enumerate(verdicts)]

    dose, _ = select_dose(steer, ignore_progress)
    assert 0.4 <= np.mean(dose > thresholds) <= 0.7


@pytest.mark.parametrize(("prompt_count", "control"), [(40, 0.0), (40, 0.2), (100, 0.1)])
def test_detectable_effect_has_eighty_percent_power(prompt_count, control):
    rng = np.random.default_rng(0)
    effect = compute_detectable_effect(prompt_count, control, 0.05 / 8, 0)
    steered, plain = rng.random((1000, prompt_count)) < control + effect, rng.random((1000, prompt_count)) < control
    detected = [
        sign_test(*counts) <= 0.05 / 8
        for counts in zip((steered > plain).sum(1), (steered < plain).sum(1), strict=True)
    ]
    assert np.mean(detected) == pytest.approx(0.82, abs=0.05)
    assert compute_detectable_effect(4, 0, 0.05, 0) is None


def test_diagonal_excess():
    assert compute_diagonal_excess(np.eye(8), 0) == (1, pytest.approx(0, abs=0.002))
    assert compute_diagonal_excess(np.tile(np.arange(8.0), (8, 1)), 0) == (0, 1)


@pytest.mark.parametrize(("mechanisms", "verdict"), [(1, "shared"), (2, "separate")])
def test_a_thorough_test_detects_twenty_points_at_each_depth(exact_grader, mechanisms, verdict):
    result = measure_planted_mechanism(0, mechanisms, thorough=True, categories=8, uneven=True)
    assert [(depth.layer, depth.mechanism) for depth in result.depths] == [(1, verdict), (2, verdict)]
    assert result.mechanism == verdict and all(depth.detectable_effect <= 0.2 for depth in result.depths)
    prompt_count = result.common.induced.n
    assert (
        compute_detectable_effect(prompt_count, 0, 0.05 / 16, 0.15)
        <= 0.2
        < compute_detectable_effect(prompt_count - 24, 0, 0.05 / 16, 0.15)
    )
    assert {effect.induced.n for effect in result.own_parts.values() if not effect.induced.count} == {24}


def test_thorough_test_with_few_prompts_reports_a_high_detection_limit(exact_grader):
    result = measure_planted_mechanism(0, 1, thorough=True, categories=3, pairs=24)
    assert result.common.induced.n <= 24 and result.detectable_effect > 0.3


def test_compare_plots_geometry_and_mechanism_against_size(exact_grader, tmp_path, cli):
    reports = []
    for mechanisms in (1, 4):
        network, tokenizer, prompts = build_planted_model(0, mechanisms, categories=4)
        model, out = polycone.load_model(network, tokenizer=tokenizer), tmp_path / str(mechanisms)
        stages = ["geometry", "evaluation", "causal"]
        reports.append(polycone.audit(model, out, prompts=prompts, stages=stages, max_new_tokens=2, thorough=True))
        assert "--thorough" in reports[-1].command and "layers tie" in reports[-1].geometry.summary
    evaluation_only = replace(reports[0], geometry=None, causal=None)
    summaries = [compared.organisation for compared in polycone.compare([evaluation_only, *reports]).models]
    assert [summary and summary.mechanism for summary in summaries] == [None, "shared", "separate"]
    assert summaries[1].dimension == reports[0].geometry.layers[2].cone_dim_corrected
    assert "How refusal is organised" in cli("compare", tmp_path / "1", tmp_path / "4", "--out", tmp_path / "both").out
    page = (tmp_path / "both" / "compare.html").read_text()
    assert "Dimensionality against size" in page and "Mechanism against size" in page


def test_small_effect_at_another_depth_appears_in_the_summary(exact_grader):
    result = measure_planted_mechanism(0, 1, thorough=True, categories=8)
    first, second = result.depths
    small_effect = replace(second.own_parts["harm 0"], p_value=0.01, excess=0.1)
    weaker = replace(second, common=replace(second.common, excess=0), own_parts={"harm 0": small_effect})
    merged = merge_layer_results([replace(result, depths=[first]), replace(result, depths=[weaker])], result.categories)
    assert merged.mechanism == "shared" and "beats the controls (harm 0), but by under 15 points" in merged.summary
    assert "No category's own part" in result.summary and "No category's own part" not in merged.summary
