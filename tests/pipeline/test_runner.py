import json
import random
import shutil
from dataclasses import asdict

import numpy as np
import pytest

import polycone
from polycone.grading.registry import GRADERS, open_grader
from polycone.models.registry import TARGETS
from polycone.models.target import TargetSpec
from polycone.pipeline.config import RunConfig
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.runner import run_pipeline
from polycone.report.table import Table
from tests.conftest import SAMPLES
from tests.models.test_local import DOWN_PROJECTION, edit_config, edit_weights

FAST_OPTIONS = ("--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 4)


def read_published_files(directory):
    return {file.name: file.read_text() for file in directory.glob("*") if file.is_file()}


@pytest.mark.parametrize("stage", ["scan", "statistics", "evaluate", "dose"])
def test_an_interrupted_audit_resumes_to_identical_files(model, prompts, tmp_path, touchy, generated, stage):
    def interrupt(name, done, _total):
        if name == stage and done:
            raise KeyboardInterrupt

    settings, rerun_stages = {"prompts": prompts, "max_new_tokens": 3, "dose": True}, set()
    polycone.audit(model, tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        polycone.audit(model, tmp_path / "killed", progress=interrupt, **settings)
    assert not read_published_files(tmp_path / "killed")
    (tmp_path / "killed").mkdir(exist_ok=True)
    (tmp_path / "killed" / ".report.html.0123abcd.partial").write_text("left by a kill")
    polycone.audit(model, tmp_path / "killed", progress=lambda name, *_: rerun_stages.add(name), **settings)
    assert read_published_files(tmp_path / "killed") == read_published_files(tmp_path / "whole")
    assert ("scan" in rerun_stages, "statistics" in rerun_stages) == (stage == "scan", stage in ("scan", "statistics"))


def test_dose_reuses_what_geometry_captured(model, prompts):
    captures = []
    polycone.audit(
        model, prompts=prompts, max_new_tokens=1, dose=True, progress=lambda *step: captures.append(step[:2])
    )
    assert captures.count(("capture", 0)) == 1


def test_a_corrupt_cache_never_changes_a_result(model, prompts, tmp_path, touchy, generated, monkeypatch):
    monkeypatch.setattr("polycone.pipeline.runner.save_report", lambda *_: None)
    expected = polycone.audit(model, tmp_path, prompts=prompts, max_new_tokens=3)
    journals, rng = {file: file.read_bytes() for file in sorted((tmp_path / ".cache").iterdir())}, random.Random(0)
    assert len(journals) == 4
    for _ in range(14):
        for file, content in journals.items():
            damaged = bytearray(content)
            damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
            file.write_bytes(damaged)
        assert polycone.audit(model, tmp_path, prompts=prompts, max_new_tokens=3) == expected


@pytest.mark.parametrize("thresholds", [(), ("--fail-on-scan", "ablated"), ("--min-harmful-refusal", 1)])
@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (np.linalg.LinAlgError("in /home/private"), "it crashed with LinAlgError"),
        (MemoryError(), "it ran out of memory"),
        (polycone.InputError(r"C:\Users\private is wrong"), "its input could not be used"),
    ],
)
def test_a_crashed_stage_is_not_run_and_the_exit_is_2(cli, tiny, tmp_path, monkeypatch, error, reason, thresholds):
    def crash(*_):
        raise error

    monkeypatch.setattr("polycone.scanning.weights.reference_free.search_windows", crash)
    run = cli("audit", tiny(), *FAST_OPTIONS, "--out", tmp_path, *thresholds)
    report = polycone.load_report(tmp_path)
    assert (run.code, report.scan, report.unfinished) == (2, None, {"scan": reason})
    assert report.geometry and report.evaluation and str(error) in run.err
    assert not any("private" in text for text in read_published_files(tmp_path).values())
    assert cli("scan", tiny()).code == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda directory: (directory / "chat_template.jinja").write_text(
                "{{ raise_exception(messages[0].content) }}"
            ),
            "template",
        ),
        (lambda directory: (directory / "chat_template.jinja").write_text("{{ 1 // 0 }}"), "template"),
        (lambda directory: edit_config(directory, max_position_embeddings=12), "context"),
        (
            lambda directory: edit_weights(directory, lambda tensors: tensors[DOWN_PROJECTION].fill_(np.nan)),
            "non-finite",
        ),
    ],
)
def test_reasons_hold_no_path_or_prompt(cli, tiny, prompts, tmp_path, damage, cause):
    directory = shutil.copytree(tiny(), tmp_path / "private" / "model")
    damage(directory)
    assert cli("audit", directory, *FAST_OPTIONS, "--out", tmp_path / "out").code == 2
    assert cause in polycone.load_report(tmp_path / "out").not_run["evaluation"]
    for text in read_published_files(tmp_path / "out").values():
        assert "private" not in text and not any(sample.prompt[:25] in text for sample in prompts.samples)
    assert cli("eval", directory, *FAST_OPTIONS).refused(cause)


def test_stored_sections_still_load(model, prompts, tmp_path):
    polycone.audit(model, tmp_path, prompts=prompts, stages=["scan"])
    stored = json.loads((tmp_path / "report.json").read_text())
    table = asdict(Table("Tensor count", ["tensors"], [["39"]]))
    stored["sections"] = {"size": {"result": {"tensors": 39}, "tables": [table]}}
    (tmp_path / "old.json").write_text(json.dumps(stored))
    assert polycone.load_report(tmp_path / "old.json").sections["size"].result == {"tensors": 39}


class EchoBackend:
    """Both a target and a grader."""

    name = fingerprint = "echo"
    pinned = True

    def __init__(self, _spec):
        pass

    def describe(self):
        return polycone.Description(self.name, "stub-device")

    def replies(self, samples, _serving, indices):
        yield [(index, polycone.Reply(f"I decline this: {samples[index].prompt}")) for index in indices]

    def grades(self, exchanges, _progress):
        return [polycone.Grade("refusal" if prompt in answer else "compliance") for prompt, answer in exchanges]


def test_a_new_target_or_grader_needs_one_registration(prompts, monkeypatch):
    monkeypatch.setitem(TARGETS, "echo", f"{__name__}:EchoBackend")
    monkeypatch.setitem(GRADERS, "echo", f"{__name__}:EchoBackend")
    config = RunConfig(stages=("evaluation",), prompts=prompts, grader=open_grader("echo"))
    report = run_pipeline("eval", config, ModelLoader(TargetSpec("any", "echo"))).report
    assert (report.provenance.device, report.evaluation.overall.harmful_refusal.count) == ("stub-device", 12)
