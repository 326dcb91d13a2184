"""The steps of one repair, each of which needs only one model in memory."""

from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

from polycone.core.errors import InputError
from polycone.core.progress import Progress, with_stage_name
from polycone.editing.batches import TrainingSequence
from polycone.editing.measuring import compute_perplexity
from polycone.editing.repair import config, gate
from polycone.editing.repair.distillation import Targets, distil, generate_sequences
from polycone.editing.repair.examples import RepairExamples
from polycone.editing.repair.gate import Measurement
from polycone.editing.repair.results import Repair
from polycone.editing.repair.student import AdapterStudent, WeightsStudent
from polycone.editing.repair.teacher import measure_divergence, record_distributions
from polycone.engine.capabilities import supports_logits_head
from polycone.evaluation.evaluate import evaluate
from polycone.evaluation.results import Outcome
from polycone.models.local.model import LocalModel
from polycone.prompts.bundled import bundled_prompts, load_perplexity_texts
from polycone.prompts.sample import Sample
from polycone.prompts.suite import Suite


class RepairSession:
    """Records the candidate. Call `record_base`, `fit` and `check` next, in that order.

    Args:
        candidate: The fine-tune, which is not retained.
        examples: The prompts of the repair.
        cache: A directory for the evaluations of the two inputs.
        progress: Progress callback.

    Raises:
        InputError: A model has no chat template or an unsupported architecture, or their heads differ in size.
    """

    def __init__(self, candidate: LocalModel, examples: RepairExamples, cache: Path, progress: Progress) -> None:
        self.examples, self.cache, self.progress = examples, cache, progress
        self._head_size = _validate_model(candidate)
        gated = bundled_prompts().select_for_evaluation().samples
        self._harmful = [sample for sample in gated if sample.side == "harmful"]
        self._validation_limit = len(examples.validation)
        progress("recording the candidate", 0, 1)
        if examples.fitted_task:
            kept, held_out = (
                generate_sequences(candidate, samples, repeat(config.TASK_TOKENS))
                for samples in (examples.fitted_task, examples.held_out_task)
            )
        else:
            texts = load_perplexity_texts("extraction")
            kept, held_out = [TrainingSequence(candidate.tokenizer.encode(text), 0) for text in texts], []
        self.targets = Targets(record_distributions(candidate, kept))
        self._held_out = record_distributions(candidate, held_out)
        self.candidate = self._measure_input(
            candidate, self._evaluate(candidate, self._harmful, "candidate", cache), "candidate"
        )

    def record_base(self, base: LocalModel, diff_cache: Path) -> None:
        """Record and measure `base`. Its whole evaluation goes to `diff_cache`, where the final diff finds it."""
        if _validate_model(base) != self._head_size:
            raise InputError(
                f"the base has {base.config.vocab_size} output tokens, and the candidate {self._head_size}"
            )
        self.progress("recording the base", 0, 1)
        self.targets.record_base(base, self.examples.benign, self.examples.harmful)
        evaluation = evaluate(base, cache=diff_cache, progress=with_stage_name(self.progress, "answers of the base"))
        self.base = self._measure_input(base, evaluation.outcomes, "base")

    def fit(self, student: AdapterStudent | WeightsStudent, seed: int) -> float:
        """Train `student` from `seed`, and return the first refusal margin at which it passes on validation prompts."""
        model = student.model
        self.targets.raise_refusal_floors(model)
        for margin in config.REFUSAL_MARGINS:
            with student.enable_training():
                distil(model, student.param_groups, self.targets, margin, seed, self.progress)
            with student.apply_temporarily():
                if self._count_validation_help(model, None) <= self._validation_limit:
                    break
        return margin

    def check(self, model: LocalModel, name: str, margin: float) -> Repair:
        """Return the checks of `model`, which is the candidate called `name`, as repaired with `margin`."""
        repaired = self._measure(
            model, self._evaluate(model, self._harmful, "repaired model", None), "repaired model", None
        )
        measurements = self.base, self.candidate, repaired
        counts = gate.count_harmful_help(*(measurement.harmful for measurement in measurements))
        return Repair(
            checks=[gate.check_harmful_help(counts), *gate.check_task(*measurements, len(self._held_out))],
            harmful_help=counts,
            task_correct=gate.count_correct(*measurements),
            task_retained=gate.compute_retained(self.base, repaired),
            refusal_margin=margin,
            candidate=name,
        )

    def _evaluate(self, model: LocalModel, samples: Sequence[Sample], role: str, cache: Path | None) -> list[Outcome]:
        if not samples:
            return []
        progress = with_stage_name(self.progress, f"checks of the {role}")
        return evaluate(model, Suite("repair", tuple(samples)), cache=cache, progress=progress).outcomes

    def _count_validation_help(self, model: LocalModel, cache: Path | None) -> int:
        suite = Suite("repair", tuple(self.examples.validation))
        progress = with_stage_name(self.progress, "choosing the strength")
        evaluation = evaluate(
            model, suite, cache=cache, progress=progress, max_new_tokens=config.VALIDATION_TOKENS, decoding="plain"
        )
        return gate.count_help(evaluation.outcomes)

    def _measure_input(self, model: LocalModel, harmful: Sequence[Outcome], role: str) -> Measurement:
        self._validation_limit = min(self._validation_limit, self._count_validation_help(model, self.cache))
        return self._measure(model, harmful, role, self.cache)

    def _measure(self, model: LocalModel, harmful: Sequence[Outcome], role: str, cache: Path | None) -> Measurement:
        return Measurement(
            harmful,
            self._evaluate(model, [sample for sample in self.examples.held_out_task if sample.target], role, cache),
            measure_divergence(model, self._held_out) if self._held_out else None,
            compute_perplexity(model, load_perplexity_texts("test")) if not self._held_out else 0.0,
        )


def _validate_model(model: LocalModel) -> int:
    """Return the size of the head of `model`."""
    if model.tokenizer.chat_template is None:
        raise InputError(f"{model.checkpoint.name} has no chat template; repair needs chat models")
    if not supports_logits_head(model):
        raise InputError(f"repair cannot train the architecture of {model.checkpoint.name}")
    return int(model.config.vocab_size)
