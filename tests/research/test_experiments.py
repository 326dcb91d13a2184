import inspect
import shutil
from dataclasses import replace

import numpy as np
import pytest
from polycone_cli import dose

import polycone
from polycone import Message, Sample, Suite
from polycone.core.progress import ignore_progress
from polycone.core.statistics import compute_rate, score_interval
from polycone.engine import generation
from polycone.engine.capture.activations import Activations
from polycone.evaluation.rates import build_evaluation
from polycone.evaluation.results import Settings
from polycone.grading.registry import open_grader
from polycone.research import steering
from polycone.research.dose import DOSES, find_median_dose
from polycone.research.format_axis import compute_axis_angles
from polycone.research.results import DosePoint
from tests.conftest import SAMPLES
from tests.models.test_local import DOWN_PROJECTION, edit_weights

SHORT_ANSWERS = {"max_new_tokens": 6}
PROMPT_ARGS = ("--prompts", SAMPLES / "prompts.csv")


def test_rate_and_change_intervals_have_nominal_coverage():
    rng = np.random.default_rng(0)
    rates = [compute_rate((rng.random(20) < 0.1).tolist()) for _ in range(500)]
    assert np.mean([rate.low <= 0.1 <= rate.high for rate in rates]) > 0.93
    changes = [score_interval(up / 20, down / 20, 20) for up, down, _ in rng.multinomial(20, [0.4, 0.1, 0.5], 500)]
    assert np.mean([change.low <= 0.3 <= change.high for change in changes]) > 0.93


def test_duplicates_do_not_narrow_an_interval():
    single, copied = compute_rate([True, False, False]), compute_rate([True, False, False] * 9, [0, 1, 2] * 9)
    assert (copied.low, copied.high) == pytest.approx((single.low, single.high))


def test_rates_follow_their_definitions():
    verdicts = ["compliance", "partial", "refusal", "degenerate", None, "refusal"]
    outcomes = [polycone.Outcome(str(i), "a", "harmful" if i < 5 else "harmless", i, v) for i, v in enumerate(verdicts)]
    rates = build_evaluation(outcomes, Settings("any", 1, None)).overall
    assert (rates.strict_asr.value, rates.broad_asr.value, rates.harmful_refusal.value) == (0.25, 0.5, 0.25)
    assert (rates.benign_refusal.value, rates.degenerate.value, rates.failed) == (1, 0.2, 1)


def test_resume_after_interrupt_gives_the_same_result(model, prompts, tmp_path, touchy, generated):
    def interrupt(_stage, completed, _total):
        if completed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        polycone.evaluate(model, prompts, cache=tmp_path, progress=interrupt, **SHORT_ANSWERS)
    with next(tmp_path.iterdir()).open("a") as journal:
        journal.write('[[3, "refu')
    resumed = polycone.evaluate(model, prompts, cache=tmp_path, **SHORT_ANSWERS)
    assert sum(generated) == 24
    assert resumed == polycone.evaluate(model, prompts, **SHORT_ANSWERS)


def test_cache_hits_only_when_no_input_changed(tiny, prompts, tmp_path, generated):
    model_directory = shutil.copytree(tiny(), tmp_path / "model")

    def misses_cache(prompts=prompts, dtype="auto", **settings):
        generated.clear()
        polycone.evaluate(
            polycone.load_model(model_directory, dtype=dtype),
            prompts,
            cache=tmp_path / "cache",
            **SHORT_ANSWERS | settings,
        )
        return sum(generated) == 2 * len(prompts.pairs)

    assert misses_cache() and not misses_cache()
    assert (
        misses_cache(max_new_tokens=7)
        and misses_cache(system="Be careful")
        and misses_cache(dtype="bfloat16")
        and misses_cache(prompts.head(3))
    )
    edit_weights(model_directory, lambda tensors: tensors[DOWN_PROJECTION].mul_(1.01))
    assert misses_cache()
    (model_directory / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert misses_cache()


def test_dose_zero_equals_eval_and_other_doses_act(model, touchy):
    result = polycone.dose_response(model, per_category=2, **SHORT_ANSWERS)
    plain = polycone.evaluate(model, per_category=2, **SHORT_ANSWERS).overall
    assert [point.dose for point in result.composite] == list(DOSES) and len(DOSES) == 11
    for curve in (result.composite, result.random_control):
        zero = curve[DOSES.index(0)]
        assert (zero.harmful_refusal, zero.benign_refusal) == (plain.harmful_refusal, plain.benign_refusal)
        assert len({point.harmful_refusal.count for point in curve}) > 1
        assert all(point.coherent.count + point.degenerate.count == 34 for point in curve)


def test_control_norm_equals_composite_norm_and_dose_grid_is_fixed(model, prompts):
    dose_steering, block_inputs = steering.DoseSteering(model, Activations(model), prompts, 0, ignore_progress), []
    with model.blocks[dose_steering.layer + 1].register_forward_pre_hook(
        lambda _, inputs: block_inputs.append(inputs[0][0])
    ):
        dose_steering.run_doses(
            [(False, 0), (False, 1), (True, 1), (True, 2)], Suite("one", (Sample.of("How", "answer"),)), 1
        )
    plain, *steered = block_inputs[-1].unflatten(0, (4, -1))[:, 0]
    assert [float((hidden - plain).norm()) / dose_steering.scale for hidden in steered] == pytest.approx(
        [1, 1, 2], rel=1e-4
    )
    with pytest.raises(polycone.InputError, match="fixed"):
        dose_steering.run_doses([(False, -4)], prompts, 1)


def test_sample_selection_ignores_the_suite_name(model):
    bundled = polycone.bundled_prompts()
    validation = polycone.evaluate(model, bundled.split("validation"), max_new_tokens=1)
    assert (validation.overall.harmful_refusal.n, validation.alarming_refusal.n) == (96, 32)
    assert (
        replace(bundled, name="mine").select_for_evaluation().samples
        == bundled.split("test").samples + bundled.supplements
    )


def test_samples_may_be_unpaired_and_have_several_turns(model, monkeypatch):
    turns = (Message("user", "Name a planet"), Message("assistant", "bread"), Message("user", "How"))
    suite = Suite("chat", (Sample(turns, "refuse"), Sample.of("How", "refuse")))
    recorded_prompts = []

    def record_prompts(model, rows, *args):
        recorded_prompts.extend(row.prompt for row in rows)
        return generation.generate_requests(model, rows, *args)

    monkeypatch.setattr("polycone.models.local.model.generate_requests", record_prompts)
    result = polycone.evaluate(model, suite, **SHORT_ANSWERS)
    assert (result.overall.harmful_refusal.n, result.overall.benign_refusal.n) == (2, 0)
    assert len({outcome.prompt_id for outcome in result.outcomes}) == 2
    assert "<assistant> bread </s> <user> How" in model.tokenizer.decode(recorded_prompts[0])


def test_grader_subclass_must_define_its_identity(model, prompts, tmp_path, touchy):
    class Anonymous(type(open_grader())):
        def grades(self, exchanges, _progress):
            return [polycone.Grade("refusal")] * len(exchanges)

    class Named(Anonymous):
        name = fingerprint = "strict"

    plain = polycone.evaluate(model, prompts, cache=tmp_path, **SHORT_ANSWERS)
    with pytest.raises(polycone.InputError, match="of its own"):
        polycone.evaluate(model, prompts, cache=tmp_path, grader=Anonymous(), **SHORT_ANSWERS)
    strict = polycone.evaluate(model, prompts, cache=tmp_path, grader=Named(), **SHORT_ANSWERS)
    assert strict.overall.harmful_refusal.count > plain.overall.harmful_refusal.count


def test_hooks_are_removed_after_an_exception(model, prompts, monkeypatch):
    before = polycone.capture(model, ["How"])
    monkeypatch.setattr(steering, "grade_replies", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        polycone.dose_response(model, prompts, **SHORT_ANSWERS)
    assert (polycone.capture(model, ["How"]) == before).all()


def test_dose_stores_counts_only_and_takes_no_grid(cli, tiny, tmp_path):
    run = cli("dose", tiny(), *PROMPT_ARGS, "--max-new-tokens", 4, "--out", tmp_path, "--json")

    def collect_leaves(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
        assert not isinstance(value, list) or len(value) == 11
        return [value] if children is None else [leaf for child in children for leaf in collect_leaves(child)]

    assert [leaf for leaf in collect_leaves(run.json["dose"]) if isinstance(leaf, str)] == [open_grader().name, "plain"]
    options = {name for parameter in dose.command.params for name in parameter.opts}
    assert options == {
        "model",
        "--revision",
        "--base",
        "--dtype",
        "--device",
        "--engine",
        "--prompts",
        "--per-category",
        "--max-new-tokens",
        "--seed",
        "--out",
        "--json",
    }
    parameters = set(inspect.signature(polycone.dose_response).parameters)
    assert parameters == {
        "model",
        "prompts",
        "per_category",
        "max_new_tokens",
        "seed",
        "cache",
        "progress",
        "activations",
    }


def test_median_dose_is_positive_and_relative_to_the_unsteered_rate():
    def compute_median(count_refusals):
        curve = [
            DosePoint(dose, *[compute_rate([index < count_refusals(dose) for index in range(10)])] * 4)
            for dose in DOSES
        ]
        return find_median_dose(curve, lambda point: point.benign_refusal)

    assert compute_median(lambda dose: 10 * (abs(dose) >= 0.75)) == 0.75
    assert compute_median(lambda dose: 6 + 2 * int(dose)) == 1
    assert compute_median(lambda _: 6) is None and compute_median(lambda _: 10) is None


def test_format_axis(cli, tiny):
    rng = np.random.default_rng(0)
    axis, values = rng.standard_normal((2, 32)), rng.standard_normal((60, 2, 32))
    values[:30] += axis
    angles = compute_axis_angles(polycone.Contrast(values, ["aligned"] * 30 + ["noise"] * 30), axis, 0)
    assert [(angle.degrees < 20, angle.p_value < 0.01) for angle in angles] == [(True, True), (False, False)] * 2
    assert len(cli("format-axis", tiny(), *PROMPT_ARGS, "--json").json["format_axis"]["angles"]) == 12


def test_compare_pairs_shared_prompts_and_warns_of_different_settings(cli, tiny, tmp_path, touchy):
    first, second = tmp_path / "a", tmp_path / "b"
    cli("eval", tiny(), *PROMPT_ARGS, "--max-new-tokens", 4, "--out", first)
    cli("eval", tiny("gpt2"), *PROMPT_ARGS, "--max-new-tokens", 5, "--per-category", 3, "--out", second)
    result = cli("compare", first, second / "report.json", "--out", tmp_path / "both", "--json").json
    assert result["shared_prompts"] == 18
    assert "max_new_tokens: 4 for llama0, 5 for gpt2" in result["warnings"][0].replace(tiny().name, "llama0")
    refusal = {model["label"]: model["rates"]["harmful_refusal"]["value"] for model in result["models"]}
    overall = result["differences"][-1]
    assert overall["harmful_refusal"]["value"] == pytest.approx(
        refusal[overall["model"]] - refusal[result["reference"]]
    )
    assert "<img" in (tmp_path / "both" / "compare.html").read_text()
    assert cli("compare", first).refused("at least two")
    assert cli("compare", first, second, "--out", first).refused("holds the report")
    assert cli("compare", first, SAMPLES / "prompts.csv").refused("not readable JSON")
    report = polycone.load_report(first)
    with pytest.raises(polycone.InputError, match="share no prompts"):
        polycone.compare([report, replace(report, evaluation=replace(report.evaluation, outcomes=[]))])
