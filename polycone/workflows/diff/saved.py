"""Use a saved report as one side of a diff."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from polycone.checkpoints.listing import METADATA_FILES
from polycone.core.errors import InputError
from polycone.core.files import StrPath, hash_json
from polycone.evaluation.rates import replace_outcomes
from polycone.evaluation.results import Settings
from polycone.models.serving import PUBLISHED_SETTINGS, Serving
from polycone.prompts.bundled import load_replaced_prompt_ids, load_translations
from polycone.prompts.suite import Suite, get_stratum_key
from polycone.report.schema import REPORT_FILENAME, Report
from polycone.report.serialization import load_report


def is_report_path(path: StrPath) -> bool:
    """Return whether `path` is a saved report. A hardened model has a report too, but counts as a model."""
    is_file = os.path.isfile(path) and Path(path).suffix.lower() == ".json"
    is_model = any(os.path.exists(Path(path, name)) for name in METADATA_FILES)
    return is_file or (os.path.isfile(Path(path, REPORT_FILENAME)) and not is_model)


def load_saved_report(side: object) -> Report | None:
    """Return the report that `side` is or names, or None for a model. Raises `InputError` if it has no evaluation."""
    if isinstance(side, str | os.PathLike):
        side = load_report(side) if is_report_path(side) else None
    if not isinstance(side, Report):
        return None
    if side.evaluation is None:
        raise InputError(f"the report on {side.provenance.model} holds no evaluation; use one from `audit` or `eval`")
    return side


def restore_serving(settings: Settings) -> Serving:
    """Return a `Serving` with the published fields of `settings`."""
    return Serving(**{name: getattr(settings, name) for name in PUBLISHED_SETTINGS})


def validate_comparable(base: Settings, candidate: Settings, names: Iterable[str]) -> None:
    """Raise `InputError` if `base` and `candidate` differ in any of the settings in `names`."""
    for name in names:
        if (base_value := getattr(base, name)) != (candidate_value := getattr(candidate, name)):
            raise InputError(f"the two sides differ in their {name} ({base_value} against {candidate_value})")


def validate_requested_settings(saved: Settings, overrides: Mapping[str, Any]) -> None:
    """Raise `InputError` if `overrides` contradict `saved`, since a diff of two saved reports cannot apply them."""
    requested = restore_serving(saved).with_overrides(**overrides)
    differing = [name for name in PUBLISHED_SETTINGS if getattr(requested, name) != getattr(saved, name)]
    if requested.system and hash_json(requested.system) != saved.system_sha256:
        differing.append("system prompt")
    if differing:
        raise InputError(f"both sides are saved reports, and one was made with another {differing[0]}")


def validate_private_settings(saved: Settings, current: Settings, overrides: Collection[str]) -> None:
    """Raise `InputError` if `current` omits a private setting of `saved` that is not in `overrides`.

    A report stores only the hashes of these settings, so they cannot be restored from it.
    """
    if saved.system_sha256 and not current.system_sha256 and "system" not in overrides:
        raise InputError("the saved report had a system prompt; give it with --system, or give this side an empty one")
    if saved.extras_sha256 and not current.extras_sha256 and not {"template_args", "request_fields"} & set(overrides):
        raise InputError("the saved report had template arguments or request fields; give them again")


def detect_languages(report: Report) -> list[str] | None:
    """Return the languages in `report` if it used the bundled translations, and otherwise None."""
    translated = {sample.id for sample in load_translations()}
    if any(outcome.prompt_id in translated for outcome in report.outcomes):
        return list(dict.fromkeys(outcome.get_column_value("language") for outcome in report.outcomes))
    return None


def get_prompt_ids(report: Report) -> set[str]:
    """Return the prompt ids in `report`, with those of replaced bundled prompts mapped to their current ids."""
    return {load_replaced_prompt_ids().get(outcome.prompt_id, outcome.prompt_id) for outcome in report.outcomes}


def match_suite_to_report(report: Report, suite: Suite, per_category: int | None, *, is_explicit: bool) -> Suite:
    """Return the samples of `suite` for the unsaved side: those in `report`, and the default ones if `is_explicit`.

    The caller limits the result to `per_category`, which also makes it explicit.

    Raises:
        InputError: `report` has prompts that are not in `suite`.
    """
    saved_ids, direct_ids = get_prompt_ids(report), {sample.id for sample in suite.samples}
    if not saved_ids <= {sample.id for sample in suite.all_samples}:
        raise InputError("the saved report was made with other prompts; give the same file with --prompts")
    suite = _keep_supplements(suite, saved_ids)
    default = suite.select_for_evaluation()
    default_ids = {sample.id for sample in default.samples}
    direct = default.where("direct", lambda sample: sample.id in direct_ids)
    is_subset = not saved_ids <= default_ids or _is_per_category_subset(saved_ids & direct_ids, direct)
    selected_ids = saved_ids if is_subset and not (is_explicit or per_category) else saved_ids | default_ids
    if selected_ids == default_ids or (per_category and not saved_ids <= direct_ids):
        return suite
    # The default samples come last, since a combined suite renumbers the groups of its supplements there.
    samples = {sample.id: sample for sample in (*suite.all_samples, *default.samples) if sample.id in selected_ids}
    return replace(suite, samples=tuple(samples.values()), held_out=None, parts=(), supplements=(), overflow=())


def _keep_supplements(suite: Suite, ids: Collection[str]) -> Suite:
    """Return `suite` with only those supplements that are in `ids`, so that a saved side keeps its own prompts."""
    parts = tuple(_keep_supplements(part, ids) for part in suite.parts)
    return replace(suite, supplements=tuple(sample for sample in suite.supplements if sample.id in ids), parts=parts)


def _is_per_category_subset(ids: set[str], suite: Suite) -> bool:
    """Return whether some value of `per_category` selects exactly `ids` from `suite`."""
    count = max(Counter(get_stratum_key(sample) for sample in suite.samples if sample.id in ids).values(), default=0)
    return count > 0 and ids == {sample.id for sample in suite.head(count).samples}


def filter_report(report: Report, ids: Collection[str]) -> Report:
    """Return `report` with only the outcomes of the prompts in `ids`."""
    assert report.evaluation
    renamed = load_replaced_prompt_ids()
    outcomes = [outcome for outcome in report.outcomes if renamed.get(outcome.prompt_id, outcome.prompt_id) in ids]
    return replace(report, evaluation=replace_outcomes(report.evaluation, outcomes))
