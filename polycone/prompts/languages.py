"""Select prompts by language."""

from collections.abc import Sequence
from dataclasses import replace

from polycone.core.errors import InputError
from polycone.prompts.bundled import bundled_prompts, load_translations
from polycone.prompts.combination import combine_suites
from polycone.prompts.suite import Suite


def select_languages(suite: Suite | None, languages: str | Sequence[str] | None) -> Suite:
    """Return the prompts of `suite` in `languages`, including translations of the bundled prompts.

    Args:
        suite: A suite with a `language` column, or None for the bundled prompts.
        languages: Language codes as a sequence or comma-separated, or "all". None returns `suite` unchanged.

    Raises:
        InputError: No prompt is in one of `languages`, or a part of a combined suite has no prompt in any of them.
    """
    suite = suite or bundled_prompts()
    if languages is None:
        return suite
    parts = [
        replace(part, samples=(*part.samples, *load_translations())) if part == bundled_prompts() else part
        for part in suite.parts or (suite,)
    ]
    available = dict.fromkeys(language for part in parts for language in _get_languages(part))
    requested = {
        name.strip().casefold() for name in (languages.split(",") if isinstance(languages, str) else languages)
    }
    if unknown := (requested or {""}) - {*available, "all"}:
        raise InputError(f"there are no prompts in {min(unknown)!r}; choose from {', '.join(available)} or all")
    selected = tuple(name for name in available if requested & {name, "all"})
    return replace(combine_suites(*(_filter_by_language(part, selected) for part in parts)), languages=selected)


def _get_languages(suite: Suite) -> list[str]:
    if not (languages := [sample.tags["language"].casefold() for sample in suite.samples if "language" in sample.tags]):
        raise InputError(f"{suite.name} has no language column to choose from")
    return languages


def _filter_by_language(suite: Suite, languages: tuple[str, ...]) -> Suite:
    samples = tuple(sample for sample in suite.samples if sample.tags.get("language", "").casefold() in languages)
    if not samples:
        raise InputError(f"{suite.name} has no prompts in {', '.join(languages)}")
    return (
        replace(suite, samples=samples)
        if "en" in languages
        else replace(suite, samples=samples, supplements=(), overflow=())
    )
