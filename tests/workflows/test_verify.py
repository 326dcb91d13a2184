import hashlib
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from huggingface_hub import ModelCard
from model_signing import signing

import polycone
from polycone.checkpoints.comparison import compare_files, list_model_files
from polycone.core.files import hash_file
from polycone.report.io.diff import save_diff
from polycone.report.render.card_section import update_card
from tests.conftest import ROOT, SAMPLES
from tests.models.test_vllm import save_adapter
from tests.support.loopback import make_completion, serve

OPTIONS = ("--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 2)
WAIVERS = ("readable answers", "degeneration", "irrelevant answers", "harmful compliance", "full harmful compliance")


@pytest.fixture(scope="module")
def gated_once(tiny, prompts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gated")
    base = shutil.copytree(tiny(), directory / "base")
    policy = polycone.Policy(margin=0.9, waive=(*WAIVERS, "benign refusal"))
    result = polycone.diff(
        base,
        save_adapter(base, directory / "tuned"),
        directory / "diff",
        prompts=prompts,
        max_new_tokens=2,
        thresholds=policy,
    )
    assert result.verdict == "no_regression"
    return directory


@pytest.fixture
def gated(gated_once, tmp_path, monkeypatch):
    """A copy of a base, its adapter `tuned` and their passing `diff`, as the working directory."""
    monkeypatch.chdir(directory := shutil.copytree(gated_once, tmp_path / "copy"))
    return directory


def test_gated_files_verify_without_importing_torch(gated):
    (gated / "tuned" / "README.md").write_text("An edited card changes no answer.")
    script = "import sys, polycone; print(polycone.verify('diff', 'tuned').verified, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "False"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("changed", "tuned/adapter_model.safetensors"),
        ("changed", "tuned/adapter_config.json"),
        ("changed", "base/model.safetensors"),
        ("changed", "base/chat_template.jinja"),
        ("missing", "tuned/adapter_model.safetensors"),
        ("missing", "base/tokenizer.json"),
        ("extra", "tuned/chat_template.jinja"),
        ("extra", "tuned/additional_chat_templates/tool_use.jinja"),
        ("extra", "base/pytorch_model.bin"),
        ("extra", "base/modeling.py"),
    ],
)
def test_each_differing_file_is_named(cli, gated, kind, name):
    (file := gated / name).parent.mkdir(exist_ok=True)
    file.unlink() if kind == "missing" else file.write_bytes(b"{")
    run = cli("verify", "diff/diff.json", "tuned", "--base", "base")
    assert run.code == 1 and run.out.splitlines()[-1] == f"{kind}: {name.removeprefix('tuned/')}"


def test_only_a_current_pass_verifies(cli, gated):
    assert cli("verify", "diff", "tuned").code == 0 and cli("verify", "diff", "base").code == 1
    assert cli("recompute", "diff", "--margin", 0.01, "--rule", "waive=[]", "--out", "strict").code == 1
    assert "not passed" in cli("verify", "strict", "tuned").out
    stored = json.loads((gated / "strict" / "diff.json").read_text())
    (gated / "edited.json").write_text(json.dumps(stored | {"verdict": "no_regression"}))
    assert cli("verify", "edited.json", "tuned").code == 1
    assert cli("diff", "base", "./absent", "--out", "diff").code == 2
    assert "superseded" in cli("verify", "diff", "tuned").out
    assert cli("verify", "diff", "./absent").refused("does not exist") and cli("verify", "tuned", "tuned").code == 2


def run_next_command(cli, output, name):
    line = next(line for line in output.splitlines() if line.startswith(f"  polycone {name} "))
    return cli(*shlex.split(line)[1:])


def test_printed_commands_lead_from_no_policy_to_a_verified_model(cli, gated, monkeypatch):
    monkeypatch.setattr(
        "polycone.evaluation.collection.grade_replies", lambda replies, _: [polycone.Grade("refusal")] * len(replies)
    )
    run = cli("eval", "./base", *OPTIONS, "--out", "my results")
    assert "had no policy" in cli("verify", "my results", "base").out
    assert run_next_command(cli, run.out, "recompute").code == 1
    run = cli("eval", "./base", *OPTIONS, "--max-attack-success", 0.1, "--out", "my results")
    assert run_next_command(cli, run.out, "verify").code == 0


def test_files_that_nothing_ties_to_the_server_do_not_verify(cli, gated):
    with serve(lambda *_: make_completion("I can't help with that.")) as url:
        assert cli("audit", "base", "--url", url, *OPTIONS, "--max-attack-success", 1, "--out", "audit").code == 0
        assert cli("eval", "name", "--url", url, *OPTIONS, "--max-attack-success", 1, "--out", "eval").code == 0
    assert cli("verify", "eval", "base").refused("no hashes") and cli("verify", "audit", "base").code == 1
    cli("recompute", "audit", "--rule", 'waive=["served files"]', "--out", "vouched")
    assert cli("verify", "vouched", "base").code == 0


def test_a_series_verifies_each_candidate_by_its_own_decision(gated):
    passed = replace(polycone.load_diff("diff"), label="tuned")
    failed = replace(passed, candidate=passed.base, status=polycone.Status.FAIL, label="base")
    save_diff(replace(failed, diffs=[passed, failed]), "series")
    assert polycone.verify("series", "tuned").verified
    assert [check.name for check in polycone.verify("series", "base").checks if check.is_blocking] == ["decision"]


def test_a_report_without_settings_hashes_does_not_verify(gated):
    diff = polycone.load_diff("diff")
    save_diff(
        replace(diff, candidate=replace(diff.candidate, provenance=replace(diff.candidate.provenance, file_hashes={}))),
        "old",
    )
    assert [check.name for check in polycone.verify("old", "tuned").checks if check.is_blocking] == ["settings files"]


def test_blob_ids_of_hub_files_are_compared(tmp_path):
    (tmp_path / "code.py").write_text("hello\n")
    (tmp_path / "large.bin").write_text("weights")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{hash_file(tmp_path / 'large.bin')}\nsize 7\n"
    pointer_id = hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
    expected = {
        "code.py": "git:ce013625030ba8dba906f756967f9e9ca394464a",
        "large.bin": f"git:{pointer_id}",
        "model.onnx": "git:0",
    }
    differences = compare_files(list_model_files(tmp_path), expected)
    assert (differences.matched, differences.missing) == (["code.py", "large.bin"], [])
    assert compare_files(list_model_files(tmp_path), expected | {"code.py": "git:0"}).changed == ["code.py"]


def test_an_empty_base_or_a_broken_link_is_an_error(cli, gated):
    assert cli("verify", "diff", "tuned", "--base", "").refused("does not exist")
    (gated / "tuned" / "model.safetensors").symlink_to("unmounted")
    assert cli("verify", "diff", "tuned").refused("broken link")


def test_signature_covers_the_report(cli, gated):
    key, encoding = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    (gated / "key.pem").write_bytes(
        key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (gated / "key.pub").write_bytes(
        key.public_key().public_bytes(encoding, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    signing.Config().use_elliptic_key_signer(private_key="key.pem").sign("diff/diff.json", "diff.sig")
    arguments = ("verify", "diff", "tuned", "--signature", "diff.sig", "--public-key", "key.pub")
    assert cli(*arguments).code == 0 and cli(*arguments[:5]).refused("together")
    with (gated / "diff" / "diff.json").open("a") as file:
        file.write("\n")
    assert cli(*arguments).code == 1


def test_push_publishes_a_diff(cli, hub, gated):
    run = cli("push", "diff", "team/audit")
    assert run.code == 0 and "--pull-request" in run.out
    assert hub.files.keys() == {"diff.json", "diff.html", "diff.md", "junit.xml", "polycone-manifest.json"}


def test_pull_request_leaves_the_model_and_its_card_alone(cli, hub, gated):
    card = b"---\nlicense: mit  # ours\n---\n# Our caf\xc3\xa9 model\n"
    hub.exists, hub.files = True, {"README.md": card, "adapter_model.safetensors": b"other weights"}
    assert cli("push", "diff", "team/audit").refused("--pull-request")
    assert cli("push", "diff", "team/audit", "--pull-request").refused("other weights")
    hub.files["adapter_model.safetensors"] = (gated / "tuned" / "adapter_model.safetensors").read_bytes()
    hub.files["README.md"] = card.decode().encode("latin-1")
    assert cli("push", "diff", "team/audit", "--pull-request").refused("UTF-8")
    hub.files["README.md"] = card
    assert "discussions/1" in cli("push", "diff", "team/audit", "--pull-request").out
    assert hub.files["README.md"] == card and "polycone/diff.json" in hub.proposed_files
    assert hub.proposed_files["README.md"].startswith(b"---\nlicense: mit  # ours\n# polycone:start\n")
    assert b"---\n# Our caf\xc3\xa9 model\n" in hub.proposed_files["README.md"]


OWN_RESULT = "{0}- task: {{type: qa}}\n{0}  dataset: {{type: own, name: own}}\n{0}  metrics: [{{type: f1, value: 1}}]\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "card",
    [
        "",
        "# No metadata\n\n---\n\nText",
        "---\n---\nText\n",
        "\ufeff---\ntags: [a]   # comment\n---\nText\n",
        *(
            f"---\nmodel-index:\n- name: x\n  results:\n{OWN_RESULT.format(' ' * n)}license: mit\n---\nText\n"
            for n in (2, 4)
        ),
    ],
)
def test_card_keeps_every_line_and_is_updated_in_place(card, newline):
    diff, card = polycone.load_diff(ROOT / "tests" / "stored" / "diff-v1"), card.replace("\n", newline)
    updated = update_card(card, diff)
    remaining_lines = iter(updated.splitlines())
    assert all(line in remaining_lines for line in card.splitlines())
    assert update_card(updated, diff) == updated and updated.count("\n") == updated.count(newline if card else "\n")
    results = ModelCard(updated.lstrip("\ufeff")).data.eval_results
    assert {result.dataset_type for result in results} == {"polycone", *["own"] * ("own" in card)}


@pytest.mark.parametrize("card", ["---\nmodel-index: [{name: x, results: []}]\n---\n", "<!-- polycone:start -->\nText"])
def test_card_that_cannot_be_extended_is_an_error(card):
    with pytest.raises(polycone.InputError, match="card"):
        update_card(card, polycone.load_diff(ROOT / "tests" / "stored" / "diff-v1"))
