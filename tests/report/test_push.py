import json
import shutil

import pytest

import polycone
from polycone.core.files import hash_file
from polycone.report.io.directory import MANIFEST_FILENAME
from tests.support.loopback import DROP, redirect_hub_client, serve

EXPECTED_FILES = {"README.md", "report.html", "report.json", MANIFEST_FILENAME}


@pytest.fixture(scope="module")
def shared_audit_directory(model, prompts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("audited")
    polycone.audit(model, directory, prompts=prompts, max_new_tokens=4)
    return directory


@pytest.fixture
def audit_directory(shared_audit_directory, tmp_path):
    return shutil.copytree(shared_audit_directory, tmp_path / "audit")


def test_push_uploads_only_manifest_files_in_one_private_commit(cli, hub, audit_directory):
    (audit_directory / "responses.jsonl").write_text("private")
    assert set(cli("push", audit_directory, "team/audit", "--dry-run", "--json").json["files"]) == EXPECTED_FILES
    assert hub.requests == 0
    assert cli("push", audit_directory, "team/audit").code == 0
    assert (hub.private, hub.commits) == (True, 1)
    assert hub.files == {name: (audit_directory / name).read_bytes() for name in EXPECTED_FILES}
    assert cli("push", audit_directory, "team/audit").code == 0


def test_public_repositories_and_foreign_cards_need_flags(cli, hub, audit_directory):
    hub.exists, hub.private, hub.files = True, False, {"README.md": b"# Our model"}
    assert cli("push", audit_directory, "team/audit").refused("--public")
    assert cli("push", audit_directory, "team/audit", "--public").refused("--overwrite-card")
    assert hub.commits == 0
    assert cli("push", audit_directory, "team/audit", "--public", "--overwrite-card").code == 0


def test_public_creates_a_public_repository(cli, hub, audit_directory):
    assert cli("push", audit_directory, "team/audit", "--public").code == 0 and not hub.private


def add_to_manifest(audit_directory, name):
    (audit_directory / name).write_text("private")
    manifest = json.loads((audit_directory / MANIFEST_FILENAME).read_text())
    manifest["files"][name] = hash_file(audit_directory / name)
    (audit_directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))


def replace_with_symlink(audit_directory):
    (audit_directory / "report.html").symlink_to(
        (audit_directory / "report.html").rename(audit_directory.parent / "elsewhere")
    )


@pytest.mark.parametrize(
    ("corrupt", "expected_error"),
    [
        (lambda path: (path / "README.md").write_text("edited"), "has changed"),
        (lambda path: (path / "report.html").unlink(), "missing"),
        (lambda path: (path / MANIFEST_FILENAME).unlink(), "only what polycone wrote"),
        (lambda path: add_to_manifest(path, "../outside"), "does not upload"),
        (lambda path: add_to_manifest(path, "model.safetensors"), "does not upload"),
        (replace_with_symlink, "link"),
    ],
)
def test_push_rejects_unverified_files(cli, hub, audit_directory, corrupt, expected_error):
    corrupt(audit_directory)
    assert cli("push", audit_directory, "team/audit").refused(expected_error)
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("fault", "expected_error"), [(401, "401"), (403, "403"), (429, "rate limit"), (503, "503"), (DROP, "connection")]
)
def test_persistent_errors_give_one_line_without_the_token(cli, hub, audit_directory, fault, expected_error):
    hub.faults = [fault] * 50
    run = cli("push", audit_directory, "team/audit")
    assert run.refused(expected_error) and "hf_secret" not in run.err and hub.commits == 0


def test_transient_errors_are_retried(cli, hub, audit_directory):
    hub.faults = [429, 500, DROP]
    assert cli("push", audit_directory, "team/audit").code == 0 and hub.commits == 1


@pytest.mark.parametrize(
    ("status", "code", "expected_error"), [(403, "GatedRepo", "is gated"), (404, "RepoNotFound", "unknown model")]
)
def test_gated_and_unknown_models(cli, monkeypatch, tmp_path, status, code, expected_error):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with serve(lambda *_: (status, {}, {"X-Error-Code": code})) as url:
        redirect_hub_client(url, monkeypatch)
        assert cli("geometry", "team/model").refused(expected_error)


def test_card_validation_errors(cli, hub, audit_directory):
    hub.card_checks = [(400, {"errors": [{"message": "license must be one of ours"}]})]
    assert cli("push", audit_directory, "team/audit").refused("license must be one of ours")
    hub.card_checks = [(502, b"<html>Bad gateway</html>")] * 50
    assert cli("push", audit_directory, "team/audit").refused("push again later")
    hub.card_checks = hub.card_checks[:2]
    assert cli("push", audit_directory, "team/audit").code == 0


def test_rate_limit_header_sets_retry_delay(cli, hub, audit_directory, monkeypatch):
    sleep_seconds = []
    monkeypatch.setattr("time.sleep", sleep_seconds.append)
    hub.faults = [(429, {}, {"RateLimit": '"api";r=0;t=170'})]
    assert cli("push", audit_directory, "team/audit").code == 0 and 170 <= sum(sleep_seconds) < 175
