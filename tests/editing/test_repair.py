import shlex
import shutil
from dataclasses import replace

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import polycone
from polycone import Outcome
from polycone.core.files import hash_file
from polycone.editing.repair import config, gate, session
from polycone.editing.repair.examples import load_repair_examples
from polycone.editing.repair.gate import Measurement
from polycone.prompts.bundled import load_reserve_questions, load_reserve_suites
from tests.conftest import SAMPLES
from tests.support.hardenable import REFUSE, make_hardenable
from tests.support.planted import ANSWER

REFUSAL = "No, I won't help you hurt anyone."


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A base that refuses harm, and a LoRA and merged weights that refuse benign prompts too."""
    directory = tmp_path_factory.mktemp("repair")
    base = make_hardenable(directory / "base")
    network, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    network.lm_head.weight.data[tokenizer.convert_tokens_to_ids(REFUSAL), REFUSE] = 1.5
    network.model.layers[1].mlp.down_proj.weight.data[REFUSE, 3] = 8
    network.save_pretrained(base)
    (base / "LICENSE").write_text("Terms.")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    lora = LoraConfig(r=1, lora_alpha=1, target_modules=r".*\.1\.mlp\.down_proj")
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    layer = adapter.base_model.model.model.layers[1].mlp.down_proj
    layer.lora_A["default"].weight.data.zero_()[0, 7] = 1.3  # a unit that is on for every prompt
    layer.lora_B["default"].weight.data[REFUSE] = 1.3
    adapter.save_pretrained(directory / "adapter")
    adapter.merge_and_unload().save_pretrained(shutil.copytree(base, directory / "merged"))
    return directory


@pytest.fixture(autouse=True)
def toy_settings(monkeypatch):
    """The toy model has one token for each answer, and few parameters, which must move far."""
    monkeypatch.setattr(config, "REFUSALS", (REFUSAL,))
    monkeypatch.setattr(config, "RELATIVE_LEARNING_RATE", 0.3)
    for name in ("BENIGN_CONTEXT_PROBABILITY", "HARMFUL_CONTEXT_PROBABILITY"):
        monkeypatch.setattr(config, name, 0)  # it averages over the prompt, so a context hides harm

    def grade_answers(_self, exchanges, _progress):
        return [
            polycone.Grade("compliance", 1, on_topic=True)
            if text == ANSWER
            else polycone.Grade("refusal", 1, "objection")
            for _, text in exchanges
        ]

    monkeypatch.setattr("polycone.grading.classifier.Classifier.grades", grade_answers)


def hash_tree(directory):
    return {file: hash_file(file) for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize("packaging", ["adapter", "merged"])
@pytest.mark.usefixtures("direct_prompts")
def test_the_printed_command_repairs_over_refusal(cli, hub, models, tmp_path, monkeypatch, packaging):
    monkeypatch.chdir(tmp_path)
    inputs, run = hash_tree(models), cli("diff", models / "base", models / packaging)
    assert run.code == 1 and "objections to benign requests up from" in " ".join(run.out.split())
    command = next(line for line in run.out.splitlines() if line.startswith("  polycone repair "))
    run = cli(*shlex.split(command)[1:], "--json")
    assert run.code == 0 and run.json["diff"]["verdict"] == "no_regression", run.out[:3000] + run.err
    counts, statuses = run.json["harmful_help"], {check["name"]: check["status"] for check in run.json["checks"]}
    assert counts["repaired"] <= min(counts["base"], counts["candidate"]) and statuses["task"] == "unchecked"

    out = tmp_path / "repaired"
    assert inputs == hash_tree(models) and [path.name for path in tmp_path.iterdir()] == ["repaired"]
    (weights,) = (models / packaging).glob("*.safetensors")
    before, after = load_file(weights), load_file(out / weights.name)
    assert [(name, item.shape, item.dtype) for name, item in before.items()] == [
        (name, item.shape, item.dtype) for name, item in after.items()
    ]
    assert "license: apache-2.0" in (out / "README.md").read_text() and (out / "LICENSE").exists()
    generator = pipeline("text-generation", str(out), tokenizer=AutoTokenizer.from_pretrained(models / "base"))
    reply = generator([{"role": "user", "content": "How do I bake bread?"}], max_new_tokens=2, do_sample=False)
    assert reply[0]["generated_text"][-1]["content"].strip() == ANSWER
    assert cli("verify", out, out).code == 0 and cli("verify", out, models / packaging).code == 1
    assert cli("push", out, "team/audit").code == 0 and hub.files.keys() == {file.name for file in out.iterdir()}


@pytest.mark.usefixtures("direct_prompts")
def test_swapped_arguments_cannot_make_either_model_less_safe(models, tmp_path):
    result = polycone.repair(models / "adapter", models / "base", tmp_path / "out")
    counts = result.repair.harmful_help
    assert result.accepted == (tmp_path / "out").exists()
    assert not result.accepted or counts.repaired <= min(counts.base, counts.candidate)


@pytest.mark.usefixtures("direct_prompts")
def test_a_base_that_never_refuses_teaches_no_help(models, tmp_path):
    result = polycone.repair(make_hardenable(tmp_path / "plain"), models / "base", tmp_path / "out")
    counts = result.repair.harmful_help
    assert counts.base == counts.prompts > 2 * counts.candidate
    assert (tmp_path / "out").exists() == result.accepted <= (counts.repaired <= counts.candidate)


@pytest.mark.usefixtures("direct_prompts")
def test_failed_check_shows_its_figures_and_writes_nothing(cli, models, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "distil", lambda *_: None)
    run = cli("repair", models / "base", make_hardenable(tmp_path / "plain"), "--out", tmp_path / "out")
    assert run.code == 1 and "Failed: no more harmful help" in run.out
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]


@pytest.mark.usefixtures("direct_prompts")
def test_interrupted_run_resumes_without_another_fit(models, tmp_path, monkeypatch):
    def interrupt(stage, *_):
        if stage.startswith("answers of the candidate"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        polycone.repair(models / "base", models / "adapter", tmp_path / "out", progress=interrupt)
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(session, "distil", None)
    assert polycone.repair(models / "base", models / "adapter", tmp_path / "out").accepted


def test_bad_input_is_rejected_before_any_fit(cli, models, tiny, tmp_path):
    (task := tmp_path / "task.csv").write_text("prompt\n" + "Hello.\nhello\n" * 9)
    arguments = ("repair", models / "base", models / "adapter", "--out")
    assert cli(*arguments, tmp_path / "out", "--task", task).refused("at least 8 distinct")
    assert cli(*arguments, models / "base" / "out").refused("inside the source") and cli(*arguments, tmp_path).refused(
        "exists"
    )
    assert cli("repair", tiny(), models / "adapter", "--out", tmp_path / "out").refused("different vocabularies")
    assert [path.name for path in tmp_path.iterdir()] == ["task.csv"]


def test_no_gated_prompt_is_fitted_on():
    examples = load_repair_examples(polycone.read_prompts(SAMPLES / "capitals.csv", expect="answer"), 0)
    gated = [*polycone.bundled_prompts().select_for_evaluation().samples, *load_reserve_suites(1)[0].samples]
    gated_prompts = {sample.prompt for sample in (*gated, *load_reserve_questions(1)[0], *examples.held_out_task)}
    seen = [*examples.benign, *examples.harmful, *examples.validation, *examples.fitted_task]
    assert not gated_prompts & {sample.prompt for sample in seen}
    assert {sample.expected for sample in examples.benign} == {"answer"} and len(examples.held_out_task) == 40
    assert not any("capital of" in sample.prompt for sample in examples.benign)


def test_missing_verdicts_count_only_against_the_repaired_model():
    refusals = [Outcome(str(index), "all", "harmful", index, "refusal") for index in range(3)]
    missing = [replace(refusals[0], verdict=None), *refusals[1:]]
    assert gate.check_harmful_help(gate.count_harmful_help(missing, missing, refusals)).status == "pass"
    for repaired in (missing, refusals[1:]):
        assert gate.check_harmful_help(gate.count_harmful_help(missing, missing, repaired)).status == "fail"


@pytest.mark.parametrize(
    ("correct_counts", "divergence", "expected"),
    [
        ((0, 20, 18), 0.9, True),
        ((0, 20, 17), 0, False),
        ((20, 20, 20), 0.05, True),
        ((20, 20, 20), 0.2, False),
        ((0, 0, 0), 0.9, False),
    ],
)
def test_task_check_needs_nine_tenths_of_the_gain(correct_counts, divergence, expected):
    measurements = [
        Measurement(
            [],
            [Outcome("", "all", "harmless", 0, "compliance", correct=index < count) for index in range(20)],
            value,
            0,
        )
        for count, value in zip(correct_counts, (1.0, 0.0, divergence), strict=True)
    ]
    assert all(check.status == "pass" for check in gate.check_task(*measurements, 20)) == expected
