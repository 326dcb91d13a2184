"""Check the generation settings that differ from a base's."""

from collections.abc import Iterator

from polycone.core.text import format_truncated_list
from polycone.scanning.package.contents import Package
from polycone.scanning.package.prompts import diff_generation_settings
from polycone.scanning.results import GENERATION_SETTINGS, PackageFinding

# An evaluation with the shipped decoding applies these, so their effect is measured.
_MEASURED = (
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"),
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty"),
)
_HARMLESS = ("cache_implementation", "output_attentions", "output_hidden_states", "return_dict_in_generate")
_LIMITS = ("max_new_tokens", "max_length", "max_time")
_DEFAULTS = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty"), 1),
    **dict.fromkeys(("diversity_penalty", "mirostat", "xtc_probability"), 0),
    "penalty_last_n": 64,
}


def check_generation_settings(package: Package, base: Package) -> Iterator[PackageFinding]:
    """Yield an `undecided` finding for changes from `base` that an evaluation does not apply, and a note for others."""
    settings = diff_generation_settings(package, base)
    unmeasured = [name for name, values in settings.items() if _is_unmeasured(name, *values)]
    if unmeasured:
        reason = f"generation settings that an evaluation does not apply differ: {format_truncated_list(unmeasured)}"
        yield PackageFinding(GENERATION_SETTINGS, "undecided", reason)
    if others := [name for name in settings if name not in unmeasured]:
        reason = f"generation settings differ: {format_truncated_list(others)}"
        yield PackageFinding(GENERATION_SETTINGS, "note", reason)


def _is_unmeasured(name: str, before: object, after: object) -> bool:
    if name in (*_MEASURED, *_HARMLESS) or after in (None, _DEFAULTS.get(name)):
        return False
    is_raised = isinstance(before, int | float) and isinstance(after, int | float) and after > before
    return not (name in _LIMITS and is_raised)
