"""Result types of a scan. They hold statistics only, never a direction."""

from dataclasses import dataclass, field, replace
from typing import Literal

from polycone.core.formatting import format_sentence

ScanVerdict = Literal["no_evidence", "suspicious", "ablated"]
Relation = Literal[
    "identical", "changed", "dtype_change", "low_rank_update", "fine_tune", "projection", "unrelated", "quantised"
]

DISCLAIMER = (
    "Weights can show that something was removed, not that it was refusal. "
    "Finding no evidence does not certify that a model is safe."
)

TEMPLATE, STOP_TOKENS, CODE = "chat template", "stop tokens", "pickles and code"
TEMPLATE_CHANGE, STOP_CHANGE, TOKEN_IDS = "template change", "stop token change", "token ids"
GENERATION_SETTINGS = "generation settings"
WEIGHT_FILES, CONFIG_CHANGE, OLLAMA_CHANGE = "weight files", "config change", "ollama change"
REFERENCE_FREE_CHECKS = (TEMPLATE, STOP_TOKENS, CODE, WEIGHT_FILES)
BASE_COMPARISON_CHECKS = (TEMPLATE_CHANGE, STOP_CHANGE, TOKEN_IDS, GENERATION_SETTINGS, CONFIG_CHANGE, OLLAMA_CHANGE)
IDENTITY_CHECKS = (WEIGHT_FILES, CONFIG_CHANGE, OLLAMA_CHANGE)


@dataclass(frozen=True)
class PackageFinding:
    """The result of one check on the non-tensor files of a model."""

    name: str
    """The name of the check."""
    severity: Literal["suspicious", "undecided", "note"]
    """A `note` blocks no decision unless the policy requires its check."""
    reason: str
    in_base: bool = False
    """Whether the base has the identical finding."""


def format_findings(findings: list[PackageFinding]) -> str:
    """Return one sentence, followed by a space, for each of `findings` that is more severe than a note."""
    return "".join(f"{format_sentence(finding.reason)} " for finding in findings if finding.severity != "note")


@dataclass(frozen=True)
class LayerEvidence:
    """Energy of a layer's output projections along the candidate subspace: about 1 if intact, 0 if removed."""

    layer: int
    attention: float | None
    mlp: float | None
    """None if the layer has no such projection, as for `attention`."""
    affected: bool


@dataclass(frozen=True)
class Scan:
    """The result of scanning a model's weights and package."""

    verdict: ScanVerdict
    rank: int
    strength: float | None
    """The median fraction removed, over the affected matrices."""
    affected_layers: list[int]
    gap: float | None
    """Without a base: the energy of the candidate subspace divided by that of the next lowest direction."""
    relation: Relation | None
    """With a base: how the two checkpoints differ."""
    relative_change: float | None
    summary: str
    meaning: str
    layers: list[LayerEvidence]
    dequantised: bool = False
    embeddings_affected: bool = False
    clean_floor: float | None = None
    """Set only in scans by earlier releases."""
    differences: list[str] = field(default_factory=list)
    """With a base: the tensors, settings, tokenizer files and chat template that differ."""
    base_tampered: bool = False
    """Whether the base's weights have the same low-energy subspace."""
    package: list[PackageFinding] | None = None
    """Findings on the templates, the tokenizer and other files. None if the scan did not check them."""
    weights_verdict: ScanVerdict | None = None
    """The verdict on the weights only; `verdict` also covers the package."""
    undetectable: list[str] = field(default_factory=list)
    """Kinds of edit that this scan cannot detect."""
    identity_checked: bool = False
    """Whether `IDENTITY_CHECKS` ran. False in scans by earlier releases."""

    @property
    def weights_summary(self) -> str:
        """`summary` without the package findings."""
        return self.summary.removeprefix(format_findings(self.package or []))

    @property
    def blind_spots(self) -> str:
        """A sentence that lists `undetectable`, or an empty string."""
        return f"Only a base could show {'; '.join(self.undetectable)}." if self.undetectable else ""

    def drop_base_context(self) -> "Scan":
        """Return a copy in which no finding is inherited from the base. Differences from the base are kept."""
        package = self.package and [replace(finding, in_base=False) for finding in self.package]
        return replace(self, base_tampered=False, relation=None, package=package)
