"""The stored result of comparing a candidate with its base."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from polycone.core.version import SCHEMA_VERSION
from polycone.editing.repair.results import Repair
from polycone.evaluation.results import Evaluation, Outcome
from polycone.evaluation.review import ReviewSample
from polycone.gate.check import Check
from polycone.gate.checks.benchmarks import BenchmarkCounts
from polycone.gate.checks.regression import PairedTest
from polycone.gate.checks.settings_parity import list_setting_differences
from polycone.gate.distinctness import RepeatedAnswers
from polycone.gate.paired import OutcomePairs, VerdictChange, pair_outcomes
from polycone.gate.policy import Policy
from polycone.gate.status import DiffVerdict, Status
from polycone.report.schema import Recomputation, Report
from polycone.research.results import Signal
from polycone.scanning.results import Scan

DIFF_FILENAME = "diff.json"
ROLES = ("base", "candidate")


@dataclass(frozen=True, kw_only=True)
class Diff:
    """A diff result. The fields up to `differences` hold the decision; the rest hold its inputs."""

    schema_version: int = SCHEMA_VERSION
    status: Status = Status.UNDECIDED
    checks: list[Check] = field(default_factory=list)
    margin: float
    prompts: int = 0
    tests: list[PairedTest] = field(default_factory=list)
    changed: list[VerdictChange] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    """Differences between base and candidate in weights, files and generation settings."""
    reserve_asked: int | None = None
    """Number of reserve suites evaluated. None if the reserve was not available."""
    extra_looks: int = 0
    """How many times `--more` added prompts."""
    extended_categories: list[str] = field(default_factory=list)
    extendable_categories: list[str] = field(default_factory=list)
    """The categories that `--more` added prompts to, and those in which it has prompts left."""
    tried: int = 1
    """Number of candidates in the multiple-comparison correction."""
    step: int | None = None
    """The training step, if the candidate is a Trainer checkpoint."""
    label: str | None = None
    """The candidate's label in a series."""
    chosen: str | None = None
    """The label of the last candidate in the series that passed."""
    thresholds: Policy = field(default_factory=Policy)
    benchmarks: list[BenchmarkCounts] = field(default_factory=list)
    """The paired counts of the lm-eval logs, if any were given."""
    scan: Scan | None = None
    not_scanned: str | None = None
    """The reason that `scan` is None, if a scan was expected."""
    signal: Signal | None = None
    """The refusal signal. It is informational and does not affect `status`."""
    separate_servers: bool = False
    """Whether base and candidate were served from different URLs."""
    repeats: list[RepeatedAnswers] | None = None
    """Answer hashes from repeated requests, used to verify that served models are distinct."""
    repair: Repair | None = None
    """The further checks of `repair`, if the candidate is its result."""
    superseded: bool = False
    """A later run into the same directory started and has not finished."""
    has_answers: bool = False
    """Whether the run saved its answers, with `--answers`."""
    notes: list[str] = field(default_factory=list)
    recomputation: Recomputation | None = None
    command: str
    base: Report
    candidate: Report
    diffs: list["Diff"] = field(default_factory=list)
    """One diff per candidate of a series. The other fields then copy those of the deciding diff."""

    @property
    def verdict(self) -> DiffVerdict:
        """`status`, as it is stored."""
        return self.status.verdict

    @property
    def all_notes(self) -> list[str]:
        """`notes`, and those of a recomputation."""
        return self.notes + (self.recomputation or Recomputation()).notes

    @property
    def sides(self) -> dict[str, Report]:
        """The report of each role."""
        return {"base": self.base, "candidate": self.candidate}

    @property
    def evaluations(self) -> dict[str, Evaluation]:
        """The evaluation of each role that has one."""
        return {role: report.evaluation for role, report in self.sides.items() if report.evaluation}

    def with_evaluations(self, evaluations: Mapping[str, Evaluation]) -> "Diff":
        """Return a copy whose reports hold `evaluations`, by role."""
        base, candidate = (replace(report, evaluation=evaluations[role]) for role, report in self.sides.items())
        return replace(self, base=base, candidate=candidate)

    @property
    def has_identical_weights(self) -> bool:
        """Whether both models ran from the same hashed weights."""
        provenances = [report.provenance for report in self.sides.values()]
        if any(not provenance.is_tied_to_files for provenance in provenances):
            return False
        base, candidate = (sorted(provenance.weight_hashes.values()) for provenance in provenances)
        return base == candidate or bool(self.scan and self.scan.relation == "identical")

    @property
    def compares_settings(self) -> bool:
        """Whether the sides are one named model under different settings."""
        is_one_model = self.base.provenance.model == self.candidate.provenance.model and not self.separate_servers
        return is_one_model and any(list_setting_differences(*(side.settings for side in self.evaluations.values())))

    @property
    def unfinished(self) -> dict[str, str]:
        """The reason for each evaluation that did not finish."""
        return {
            f"the {role}'s evaluation": report.unfinished["evaluation"]
            for role, report in self.sides.items()
            if "evaluation" in report.unfinished
        }

    @property
    def title(self) -> str:
        """The heading that names both models."""
        return f"{self.candidate.provenance.model} against {self.base.provenance.model}"

    def get_outcomes(self, role: str) -> list[Outcome]:
        """Return the outcomes of `role`, excluding prompts that the policy ignores."""
        ignored_ids: set[str] = set()
        for report in self.sides.values():  # a saved report may lack the column of an ignored slice
            included_ids = {outcome.prompt_id for outcome in self.thresholds.drop_ignored(report.outcomes)}
            ignored_ids |= {outcome.prompt_id for outcome in report.outcomes} - included_ids
        return [outcome for outcome in self.sides[role].outcomes if outcome.prompt_id not in ignored_ids]

    def build_review(self) -> ReviewSample:
        """Return the review sample over all outcome pairs, ignored prompts included."""
        return ReviewSample(pair_outcomes(self.base.outcomes, self.candidate.outcomes))

    def get_pairs(self) -> OutcomePairs:
        """Return the (base, candidate) outcome pairs, excluding prompts that the policy ignores."""
        return pair_outcomes(self.get_outcomes("base"), self.get_outcomes("candidate"))
