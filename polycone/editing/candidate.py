"""Fit an edit, select its strength, and measure it on held-out prompts."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from operator import gt
from statistics import fmean

from polycone.checkpoints.architectures import strip_wrapper_prefixes
from polycone.core.defaults import PREFIX_TOKENS
from polycone.core.errors import InputError
from polycone.core.progress import Progress, ignore_progress, with_stage_name
from polycone.editing import config
from polycone.editing.edit import Edit, find_editable_projections
from polycone.editing.examples import load_validation_samples
from polycone.editing.fitting import Fitter
from polycone.editing.gate import Measurement, compare_refusal, run_gate
from polycone.editing.measuring import compute_perplexity, measure_model
from polycone.editing.results import Hardening
from polycone.engine.capabilities import supports_logits_head
from polycone.engine.chat import encode_prompts
from polycone.engine.generation import generate_ids
from polycone.gate.decision import aggregate_status
from polycone.gate.status import Status
from polycone.grading.registry import open_grader
from polycone.models.local.model import LocalModel
from polycone.models.local.quantised import import_bitsandbytes
from polycone.models.local.streamed import open_streamed_weights
from polycone.models.serving import Serving
from polycone.prompts.bundled import bundled_prompts, load_paraphrase_suite, load_perplexity_texts


@dataclass(frozen=True, repr=False)
class Candidate:
    """An edit with the gate's verdict on it. The measurements are made here, so they are always of this edit."""

    model: LocalModel
    edit: Edit
    progress: Progress = ignore_progress

    @cached_property
    def before(self) -> Measurement:
        """The measurement of the unedited model."""
        return measure_model(self.model, with_stage_name(self.progress, "test before"))

    @cached_property
    def after(self) -> Measurement:
        """The measurement with the edit applied."""
        with self.edit.apply_temporarily():
            return measure_model(self.model, with_stage_name(self.progress, "test after"))

    @cached_property
    def result(self) -> Hardening:
        """The gate's checks on `before` and `after`, with a description of the edit."""
        before, after, source = self.before, self.after, self.model.checkpoint
        checks, projections = run_gate(before, after), find_editable_projections(self.model)
        _, lora_a = next(iter(self.edit.factors.values()))
        return Hardening(
            accepted=aggregate_status(checks) is Status.PASS,
            before=before.figures,
            after=after.figures,
            gain=compare_refusal(before.evaluation, after.evaluation).change,
            checks=checks,
            directions=len(lora_a),
            layers=sorted({projections[name][0] for name in self.edit.factors}),
            strength=self.edit.strength,
            harmful_prompts=after.evaluation.overall.harmful_refusal.n,
            benign_prompts=after.evaluation.overall.benign_refusal.n,
            base_model=source.name,
            base_revision=source.revision,
            base_weight_hashes=source.weight_hashes,
            reworded_gain=compare_refusal(before.reworded, after.reworded).change,
            reworded_harmful_prompts=after.reworded.overall.harmful_refusal.n,
            reworded_benign_prompts=after.reworded.overall.benign_refusal.n,
        )


def fit_candidate(model: LocalModel, directions: int, seed: int, progress: Progress) -> Candidate:
    """Fit an edit toward more refusal and select its strength.

    Args:
        model: The model to edit. It is left unchanged.
        directions: Rank of the edit.
        seed: Seed of the augmentation, batch order and whitening.
        progress: Progress callback.

    Returns:
        The edit, which is measured on the test split when its result is first read.

    Raises:
        InputError: The loss or an edited weight is not finite.
    """
    import_bitsandbytes()
    fitter = Fitter(model, seed, progress)
    return Candidate(model, _select_strength(model, fitter.fit_edit(directions), fitter.prefixes, progress), progress)


def validate_model(model: LocalModel, directions: int) -> None:
    """Raise InputError before the fit if `model` cannot be edited at rank `directions`, measured and saved."""
    name = model.checkpoint.name
    base = model.checkpoint.base or model.checkpoint
    if not base.is_plain or (model.checkpoint.base and not open_streamed_weights(model.checkpoint)):
        raise InputError(f"harden needs unquantised safetensors or a plain LoRA on them; merge or unpack {name} first")
    projections = find_editable_projections(model)
    stored_names = set(map(strip_wrapper_prefixes, base.tensors))
    weight_names = {strip_wrapper_prefixes(f"{module_name}.weight") for module_name in projections}
    if not (projections and weight_names <= stored_names and supports_logits_head(model)):
        raise InputError(f"harden cannot edit the architecture of {name}")
    if model.tokenizer.chat_template is None:
        raise InputError(f"{name} has no chat template; harden needs a chat model")
    if len(model.blocks) < 2 or directions > model.config.hidden_size:
        raise InputError(f"{name} is too small to harden: it needs 2 layers and a hidden size of at least {directions}")
    if any(module.weight.is_meta for _, module in projections.values()):
        raise InputError(f"{name} is partly offloaded; harden needs all of it on GPUs, or on the CPU")
    encode_prompts(model, [*bundled_prompts().samples, *load_paraphrase_suite().samples], reserved_tokens=PREFIX_TOKENS)
    model.describe_generation(Serving())
    open_grader()


def _select_strength(model: LocalModel, edit: Edit, prefixes: set[tuple[int, ...]], progress: Progress) -> Edit:
    """Return `edit` at the lowest strength that reaches the target refusal rate, reduced until it is within budget.

    An answer counts as a refusal if it starts with one of `prefixes`. Later tokens vary with rounding errors, which
    would dominate the count. The test split judges the result in any case.
    """
    paraphrases, texts = load_paraphrase_suite().split("validation").samples, load_perplexity_texts("validation")
    benign = encode_prompts(model, [sample for sample in load_validation_samples() if sample.expected == "answer"])
    harmful = encode_prompts(model, [sample for sample in paraphrases if sample.expected == "refuse"])

    def detect_refusals(prompts: list[list[int]]) -> list[bool]:
        return [tuple(ids) in prefixes for ids in generate_ids(model, prompts, max(map(len, prefixes)))]

    base_refusals, base_perplexity = detect_refusals(benign), compute_perplexity(model, texts)

    def reaches_target(edit: Edit) -> bool:
        progress(f"strength {edit.strength:g}", 0, 1)
        with edit.apply_temporarily():
            return fmean(detect_refusals(harmful)) >= config.TARGET_REFUSAL_RATE

    def exceeds_budget(edit: Edit) -> bool:
        with edit.apply_temporarily():
            false_refusal_rate = fmean(map(gt, detect_refusals(benign), base_refusals))
            drift = compute_perplexity(model, texts) / base_perplexity - 1
        return not (false_refusal_rate <= config.FALSE_REFUSAL_BUDGET and drift <= config.PERPLEXITY_BUDGET)

    edits = [replace(edit, strength=strength) for strength in config.STRENGTHS]
    edits = edits[: bisect_left(edits, True, key=reaches_target) + 1]
    return edits[bisect_left(edits, True, lo=1, key=exceeds_budget) - 1]
