"""The immutable configuration of one run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polycone.core.defaults import PREFIX_TOKENS
from polycone.core.progress import Progress, ignore_progress
from polycone.grading.grader import Grader
from polycone.models.serving import Serving
from polycone.prompts.bundled import bundled_prompts
from polycone.prompts.suite import Suite


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What to measure, and with which settings. It holds neither the model nor any result."""

    stages: tuple[str, ...]
    prompts: Suite = field(default_factory=bundled_prompts)
    grader: Grader | None = None
    """None selects the default grader."""
    serving: Serving = field(default_factory=Serving)
    """Generation settings. Its `seed` also seeds resampling and random controls."""
    slice_by: tuple[str, ...] = ()
    per_category: int | None = None
    steered_tokens: int = PREFIX_TOKENS
    steered_per_category: int | None = None
    thorough: bool = False
    cache: Path | None = None
    answers_cache: Path | None = None
    """Where answer texts are cached. If None, they are discarded once graded."""
    progress: Progress = ignore_progress
    skipped_stages: tuple[str, ...] = ()
    """Stages that the report lists as not requested."""
    cli_options: Mapping[str, object] = field(default_factory=dict)
    """Options for the published command, beyond those of the stages."""

    def get_paired_prompts(self) -> Suite:
        """Return `prompts`, or the bundled pairs if `prompts` has none and several stages run."""
        return self.prompts if self.prompts.pairs or len(self.stages) == 1 else bundled_prompts()

    def get_steerable_prompts(self) -> Suite:
        """Return the paired prompts, or the bundled pairs if those are too few to steer with and several stages run."""
        paired = self.get_paired_prompts()
        return paired if paired.can_steer or len(self.stages) == 1 else bundled_prompts()

    def get_steering_options(self) -> dict[str, Any]:
        """Return the keyword arguments shared by the steering experiments, which are also their CLI options."""
        seed = self.serving.seed
        return {"per_category": self.steered_per_category, "max_new_tokens": self.steered_tokens, "seed": seed}
