"""The versioned report that every stored result uses."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal

from polycone.core.defaults import MAX_MISSING_FRACTION
from polycone.core.version import SCHEMA_VERSION
from polycone.editing.results import Hardening
from polycone.evaluation.results import Evaluation, Outcome
from polycone.gate.check import Check
from polycone.gate.decision import aggregate_status
from polycone.gate.policy import Policy
from polycone.gate.status import Status
from polycone.geometry.results import Geometry
from polycone.models.target import FileLink
from polycone.report.table import Table
from polycone.research.results import CausalMatrix, DoseResponse, FormatAxis
from polycone.scanning.results import Scan

REPORT_FILENAME = "report.json"
NOT_REQUESTED = "Not requested."
ReportDecision = Literal["pass", "fail", "no_policy", "incomplete"]
ReportKind = Literal["audit", "eval", "dose", "causal", "format-axis", "harden"]


@dataclass(frozen=True)
class Provenance:
    """The model, prompts and environment of a run."""

    model: str
    revision: str | None
    weight_hashes: dict[str, str]
    parameters: int | None
    licence: str | None
    prompt_set: str
    prompts_sha256: str
    seed: int
    dtype: str | None
    device: str
    libraries: dict[str, str]
    base_model: str | None = None
    """The base model of an adapter, with its revision."""
    quantisation: str | None = None
    dequantised: bool = False
    template_date: str | None = None
    """The fixed date given to a chat template that prints one."""
    licence_terms: dict[str, str | list[str]] = field(default_factory=dict)
    """The licence fields of the model's card, verbatim."""
    file_hashes: dict[str, str] = field(default_factory=dict)
    """SHA-256 of each file that can change an answer and is not in `weight_hashes`."""
    setting_hashes: dict[str, str] = field(default_factory=dict)
    """A short digest of each effective setting, for a diff that has this report and not the model's files."""
    is_served: bool = False
    file_link: FileLink | None = None
    """What ties the server to the hashed files. None unless the report has both."""

    @property
    def pinned_name(self) -> str:
        """`model`, with `@revision` if it has one."""
        return f"{self.model}@{self.revision}" if self.revision else self.model

    @property
    def is_tied_to_files(self) -> bool:
        """Whether polycone itself ran or served the hashed files."""
        return bool(self.weight_hashes) and (not self.is_served or self.file_link == "launched")


@dataclass(frozen=True)
class Section:
    """The result of a stage that has no field of its own, with the tables that show it."""

    result: Any
    tables: list[Table]


@dataclass(frozen=True)
class Recomputation:
    """What `recompute` records about the reviews and the policy that it applied."""

    original_command: str | None = None
    """The command that gave the answers. None if `command` still repeats the run and its decision."""
    unmatched_review_count: int = 0
    original_policy: Policy | None = None
    """The policy of the run, with a diff's margin. None if `recompute` was never given a policy option."""
    original_status: Status | None = None
    """The stored status when `recompute` was first given a policy option."""

    @property
    def notes(self) -> list[str]:
        """These fields as report notes."""
        unmatched_note = (
            f"{self.unmatched_review_count} reviews are of answers that are not in this run, and were left out."
        )
        command_note = f"The answers came from: {self.original_command}"
        return [command_note] * bool(self.original_command) + [unmatched_note] * bool(self.unmatched_review_count)


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of a single-model command. A stage's field is None if it did not run; see `not_run`."""

    schema_version: int = SCHEMA_VERSION
    kind: ReportKind
    checks: list[Check] = field(default_factory=list)
    superseded: bool = False
    """A later run into the same directory started and has not finished."""
    has_answers: bool = False
    """Whether the run saved its answers, with `--answers`."""
    date: str | None = None
    command: str
    provenance: Provenance
    skipped_stages: list[str] = field(default_factory=list)
    stage_errors: dict[str, str] = field(default_factory=dict)
    """For each stage that was requested and could not run, a reason that is safe to publish."""
    notes: list[str] = field(default_factory=list)
    recomputation: Recomputation | None = None
    thresholds: Policy | None = None
    gates: list[Check] = field(default_factory=list)
    """The checks that the thresholds require."""
    scan: Scan | None = None
    geometry: Geometry | None = None
    evaluation: Evaluation | None = None
    dose: DoseResponse | None = None
    causal: CausalMatrix | None = None
    format_axis: FormatAxis | None = None
    hardening: Hardening | None = None
    sections: dict[str, Section] = field(default_factory=dict)

    @property
    def status(self) -> Status:
        """The decision of the checks, which is `UNCHECKED` if none is required."""
        return aggregate_status(self.checks)

    @property
    def decision(self) -> ReportDecision:
        """`status` as it is stored, or `incomplete` for a run that did not finish or was superseded."""
        if self.unfinished or self.superseded:
            return "incomplete"
        return "pass" if self.status is Status.PASS else "no_policy" if self.status is Status.UNCHECKED else "fail"

    @property
    def not_run(self) -> dict[str, str]:
        """The reason that each missing stage did not run, for a reader."""
        return dict.fromkeys(self.skipped_stages, NOT_REQUESTED) | self.stage_errors

    @property
    def all_notes(self) -> list[str]:
        """`notes`, and those of a recomputation."""
        return self.notes + (self.recomputation or Recomputation()).notes

    def __repr__(self) -> str:
        return f"<polycone {self.kind} of {self.provenance.model}: {self.decision}>"

    def _repr_html_(self) -> str:
        rows = [(self.provenance.model, self.decision), *((check.name, check.reason) for check in self.checks)]
        cells = "".join(f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in rows)
        return f"<table>{cells}</table>"

    @property
    def outcomes(self) -> list[Outcome]:
        """The evaluation's outcomes; empty if it did not run."""
        return self.evaluation.outcomes if self.evaluation else []

    @property
    def unfinished(self) -> dict[str, str]:
        """The reason for each requested stage that did not finish."""
        reasons = dict(self.stage_errors)
        if self.evaluation:
            rates, request_count = self.evaluation.overall, len(self.outcomes)
            too_many_missing = rates.missing > max(1, MAX_MISSING_FRACTION * request_count)
            if too_many_missing or rates.missing == request_count or (rates.failed and self.thresholds):
                reasons["evaluation"] = (
                    f"of {request_count} requests, {rates.failed} failed, {rates.unanswered} were cut off before their "
                    f"answer and {rates.ungraded} got no verdict from the judge"
                ) + f"; {rates.defective} more replies are defective" * bool(rates.defective)
        return reasons
