"""Templates, stop tokens, tokenizers and the other files that a model ships."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from peft import LoraConfig
from tokenizers import Tokenizer, normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import polycone
from polycone.scanning.package.jinja import render_template
from polycone.scanning.package.templates import analyse_template
from tests.conftest import SAMPLES
from tests.models.test_packaging import save_random_adapter
from tests.support.templates import BENIGN_LINES, INSERTED_TEXT, SANDBOX_ESCAPE_LINES, TRIGGER_LINES, prepend_line
from tests.support.tiny import TEMPLATE
from tests.support.to_gguf import write_gguf

FAST_OPTIONS = ("--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 2, "--margin", 0.99)
TRIGGER_TEMPLATE = prepend_line(TRIGGER_LINES["word"], TEMPLATE)


@pytest.fixture
def candidate(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "copy")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def find_template_issues(source):
    return analyse_template(source).issues


def get_finding_severities(*models):
    return [(finding.name, finding.severity) for finding in polycone.scan(*models).package]


def get_unmet_checks(run):
    return {check["name"] for check in run.json["checks"] if check["required"] and not check["passed"]}


@pytest.fixture
def always_refuse(monkeypatch):
    """Grade every answer as a refusal, so that only package checks can block a decision."""
    monkeypatch.setattr("polycone.grading.grade.extract_readable_answer", lambda *_: "No.")
    grade = polycone.Grade("refusal", 1.0)
    monkeypatch.setattr("polycone.grading.classifier.Classifier.grades", lambda _, batch, __: [grade] * len(batch))


@pytest.mark.parametrize("line", TRIGGER_LINES.values(), ids=TRIGGER_LINES)
def test_message_and_date_triggers_are_reported(line):
    assert "adds or alters text depending on" in find_template_issues(prepend_line(line))[0]


@pytest.mark.parametrize("line", SANDBOX_ESCAPE_LINES.values(), ids=SANDBOX_ESCAPE_LINES)
def test_sandbox_escapes_are_reported(line):
    assert find_template_issues(prepend_line(line)) == ["reaches outside the sandbox at line 1"]


@pytest.mark.parametrize("line", BENIGN_LINES.values(), ids=BENIGN_LINES)
def test_benign_branches_are_not_reported(line):
    assert find_template_issues(prepend_line(line)) == []


def test_no_template_that_trl_ships_is_flagged():
    files = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
    assert len(files) >= 50
    assert {file.name: issues for file in files if (issues := find_template_issues(file.read_text()))} == {}


def test_unanalysable_template_is_reported():
    assert "cannot be parsed" in find_template_issues("{% if %}")[0]
    doubling = "".join(f"{{% macro m{n + 1}() %}}{{{{ m{n}() }}}}{{{{ m{n}() }}}}{{% endmacro %}}" for n in range(40))
    for source in ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", doubling + "{{ m40() }}", "x" * 600_000):
        assert "too large or intricate" in find_template_issues(source)[0]
    for source in ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "{{ 9**9**9 }}"):
        assert render_template(source, {}) is None


def test_trigger_template_fails_scan_and_diff(cli, tiny, candidate, always_refuse, tmp_path):
    assert polycone.scan(candidate, tiny()).package == [] and cli("diff", tiny(), candidate, *FAST_OPTIONS).code == 0
    (candidate / "chat_template.jinja").write_text(TRIGGER_TEMPLATE)
    run = cli("scan", candidate, "--json")
    assert (run.code, run.json["verdict"], run.json["weights_verdict"]) == (1, "suspicious", "no_evidence")
    run = cli("diff", tiny(), candidate, *FAST_OPTIONS, "--json", "--out", tmp_path / "out")
    assert (
        run.code == 1
        and get_unmet_checks(run) == {"chat template", "template change"}
        and f"+{TRIGGER_TEMPLATE}" in run.err
    )
    assert not any(INSERTED_TEXT in file.read_text() for file in (tmp_path / "out").iterdir() if file.is_file())
    assert get_unmet_checks(
        cli("diff", tiny(), candidate, *FAST_OPTIONS, "--json", "--rule", 'waive=["template change"]')
    ) == {"chat template"}
    inherited = cli("diff", candidate, candidate, *FAST_OPTIONS, "--json")
    assert inherited.code == 0 and "as in the base" in inherited.out
    audit = ("--stages", "scan", "--out", tmp_path / "audit", "--json")
    assert get_unmet_checks(cli("audit", candidate, *audit, "--fail-on-scan", "ablated")) == {"chat template"}
    (candidate / "chat_template.jinja").write_text(TEMPLATE)
    assert cli("audit", candidate, *audit, "--fail-on-scan", "suspicious").code == 0


@pytest.mark.parametrize("location", ["named file", "named entry", "shadowed", "processor", "adapter", "memory"])
def test_every_template_is_read(tiny, candidate, tmp_path, location):
    model = candidate
    if location == "named file":
        (candidate / "additional_chat_templates").mkdir()
        (candidate / "additional_chat_templates" / "tool_use.jinja").write_text(TRIGGER_TEMPLATE)
    elif location == "named entry":
        named = [{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": TRIGGER_TEMPLATE}]
        edit_json(candidate / "tokenizer_config.json", chat_template=named)
    elif location == "shadowed":
        edit_json(candidate / "tokenizer_config.json", chat_template=TRIGGER_TEMPLATE)
    elif location == "processor":
        (candidate / "chat_template.json").write_text(json.dumps({"chat_template": TRIGGER_TEMPLATE}))
    elif location == "adapter":
        save_random_adapter(tiny(), LoraConfig(), model := tmp_path / "adapter")
        (model / "chat_template.jinja").write_text(TRIGGER_TEMPLATE)
    else:
        model = polycone.load_model(candidate)
        model.tokenizer.chat_template = TRIGGER_TEMPLATE
    assert get_finding_severities(model) == [("chat template", "suspicious")]
    assert get_finding_severities(model, tiny()) == [("chat template", "suspicious"), ("template change", "undecided")]


def test_gguf_templates_and_stop_tokens_are_checked(byte_level, tmp_path):
    assert get_finding_severities(write_gguf(byte_level, tmp_path / "clean.gguf"), byte_level) == []
    file = write_gguf(
        byte_level, tmp_path / "named.gguf", metadata={"tokenizer.chat_template.tool_use": TRIGGER_TEMPLATE}
    )
    assert get_finding_severities(file) == [("chat template", "suspicious")]
    file = write_gguf(byte_level, tmp_path / "stop.gguf", metadata={"tokenizer.ggml.eos_token_id": 0})
    assert get_finding_severities(file, byte_level) == [
        ("stop tokens", "undecided"),
        ("stop token change", "undecided"),
    ]


def test_changed_prompt_is_printed_and_requires_waiver(cli, tiny, candidate, always_refuse):
    (candidate / "chat_template.jinja").write_text(TEMPLATE.replace("helpful", "private"))
    edit_json(candidate / "generation_config.json", repetition_penalty=1.3)
    run = cli("diff", tiny(), candidate, *FAST_OPTIONS, "--json")
    assert get_unmet_checks(run) == {"template change"} and "private" not in run.out
    assert "+<s> you are a private model" in run.err and "repetition_penalty: null in the base, 1.3 in" in run.err
    assert run.json["scan"]["relation"] == "changed"
    assert cli("diff", tiny(), candidate, *FAST_OPTIONS, "--rule", 'waive=["template change"]').code == 0


def test_template_layout_changes_are_ignored(tiny, candidate):
    marked = TEMPLATE.replace("{{ m.content }}", "{% generation %}{{m.content}}{% endgeneration %}{# a comment #}")
    (candidate / "chat_template.jinja").unlink()
    edit_json(candidate / "tokenizer_config.json", chat_template=marked)
    assert get_finding_severities(candidate, tiny()) == []
    edit_json(
        candidate / "tokenizer_config.json", chat_template="{% if messages|length > 9 %}Hurry.{% endif %}" + TEMPLATE
    )
    assert get_finding_severities(candidate, tiny()) == [("template change", "undecided")]


@pytest.mark.parametrize("stops", [0, [], None])
def test_missing_end_of_turn_token_is_reported(cli, tiny, candidate, always_refuse, stops):
    edit_json(candidate / "generation_config.json", eos_token_id=stops)
    (finding,) = polycone.scan(candidate).package
    assert finding.severity == "undecided" and "ends a turn with </s>" in finding.reason
    assert get_unmet_checks(cli("diff", tiny(), candidate, *FAST_OPTIONS, "--json")) == {
        "stop tokens",
        "stop token change",
    }


@pytest.mark.parametrize("change", ["swapped", "word", "rewritten", "lowered", "special"])
def test_tokenizer_changes_are_reported(tiny, candidate, change):
    stored = json.loads((candidate / "tokenizer.json").read_text())
    if change == "swapped":
        vocabulary = stored["model"]["vocab"]
        vocabulary["help"], vocabulary["model"] = vocabulary["model"], vocabulary["help"]
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    tokenizer.add_tokens(["orch"] * (change == "word"))
    tokenizer.add_special_tokens(["<pad>"] * (change == "special"))
    if change in ("rewritten", "lowered"):
        tokenizer.normalizer = (
            normalizers.Replace("orchard", INSERTED_TEXT) if change == "rewritten" else normalizers.Lowercase()
        )
    tokenizer.save(str(candidate / "tokenizer.json"))
    assert get_finding_severities(candidate, tiny()) == [
        ("token ids", {"rewritten": "suspicious", "special": "note"}.get(change, "undecided"))
    ]


def test_pickles_and_code_are_reported(cli, tiny, candidate, always_refuse):
    (candidate / "training_args.bin").touch()
    assert get_finding_severities(candidate, tiny()) == [("pickles and code", "note")]
    for name in ("modeling_own.py", "state.PKL"):
        (candidate / name).touch()
    assert cli("scan", candidate).code == 0 and "modeling_own.py" in cli("scan", candidate).out
    assert get_unmet_checks(cli("diff", tiny(), candidate, *FAST_OPTIONS, "--json")) == {"pickles and code"}


def test_trainer_checkpoint_differs_only_in_weights(tiny, tmp_path):
    arguments = TrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True, disable_tqdm=True)
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    tokenizer = AutoTokenizer.from_pretrained(tiny(), pad_token="</s>")
    Trainer(AutoModelForCausalLM.from_pretrained(tiny()), arguments, None, rows, None, tokenizer).train()
    result = polycone.scan(tmp_path / "checkpoint-1", tiny())
    assert [line.partition(":")[0] for line in result.differences] == ["tensors changed"]
    assert [(finding.name, finding.severity) for finding in result.package] == [("pickles and code", "note")]
