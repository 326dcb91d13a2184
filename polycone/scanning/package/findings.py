"""Run every package check, with or without a base."""

from collections.abc import Iterator
from dataclasses import replace

from polycone.checkpoints.file_roles import CODE_SUFFIXES, is_ollama_file, is_training_state
from polycone.checkpoints.listing import PICKLE_SUFFIXES
from polycone.core.text import format_truncated_list, replace_unprintable
from polycone.scanning.package import tokens
from polycone.scanning.package.contents import Package
from polycone.scanning.package.generation import check_generation_settings
from polycone.scanning.package.model_config import check_config
from polycone.scanning.package.ollama import check_ollama_files
from polycone.scanning.package.prompts import diff_prompts, have_equivalent_templates
from polycone.scanning.package.templates import analyse_template
from polycone.scanning.package.weight_files import check_weight_files
from polycone.scanning.results import CODE, TEMPLATE, TEMPLATE_CHANGE, TOKEN_IDS, PackageFinding


def check_package(package: Package, base: Package | None) -> list[PackageFinding]:
    """Return the findings on `package`, most severe first, including its differences from `base` if there is one.

    Raises:
        InputError: A file of either package is invalid or too large.
    """
    findings = [*_check_templates(package, base), *_check_executable_files(package, base)]
    base_checkpoint = base.checkpoint if base else None
    findings += check_weight_files(package.checkpoint, base_checkpoint)
    findings += check_ollama_files(package.checkpoint, base_checkpoint)
    base_stops = list(tokens.check_stop_tokens(base)) if base else []
    findings += [replace(stop, in_base=stop in base_stops) for stop in tokens.check_stop_tokens(package)]
    if tokens.rewrites_words(package.normalizer):
        inherited = base is not None and base.normalizer == package.normalizer
        findings.append(PackageFinding(TOKEN_IDS, "suspicious", "the tokenizer rewrites words as it reads", inherited))
    if base and package.tokenizer and not base.tokenizer:
        reason = "the base has no tokenizer to compare with"
        findings += [PackageFinding(name, "note", reason) for name in (TEMPLATE_CHANGE, TOKEN_IDS)]
    if base:
        findings += [*_check_template_change(package, base), *tokens.check_stop_changes(package, base)]
        findings += tokens.check_token_ids(package, base)
        findings += [*check_config(package, base), *check_generation_settings(package, base)]
    return sorted(findings, key=lambda finding: ("suspicious", "undecided", "note").index(finding.severity))


def _check_templates(package: Package, base: Package | None) -> Iterator[PackageFinding]:
    locations = {source: location for location, source in reversed(package.templates.items())}
    for source, location in locations.items():
        if issues := analyse_template(source).issues:
            inherited = base is not None and source in base.templates.values()
            reason = f"the chat template in {replace_unprintable(location)[:100]} {format_truncated_list(issues, 3)}"
            yield PackageFinding(TEMPLATE, "suspicious", reason, inherited)
    if unanalysed := [name for name in package.checkpoint.listing if is_ollama_file(name)]:
        reason = f"Ollama's own files were not analysed: {format_truncated_list(unanalysed)}"
        yield PackageFinding(TEMPLATE, "note", reason)


def _check_template_change(package: Package, base: Package) -> Iterator[PackageFinding]:
    if not (package.templates or package.tokenizer) or not (base.templates or base.tokenizer):
        return  # bare weights define no prompt format to compare
    if bool(package.templates) != bool(base.templates):
        reason = "the base has no chat template" if package.templates else "the base's chat template is gone"
    elif prompts := diff_prompts(package, base):
        reason = f"the chat template makes another prompt than the base's for {format_truncated_list(list(prompts))}"
    elif not have_equivalent_templates(package, base):
        reason = (
            "a chat template differs from the base's in a way that could alter a prompt, though none that was tried"
        )
    else:
        return
    yield PackageFinding(TEMPLATE_CHANGE, "undecided", reason)


def _list_executable_files(package: Package) -> set[str]:
    checkpoint = package.checkpoint
    names = {name for name in checkpoint.listing if name.lower().endswith((*PICKLE_SUFFIXES, *CODE_SUFFIXES))}
    return names | ({"auto_map in config.json"} if checkpoint.config.get("auto_map") else set())


def _check_executable_files(package: Package, base: Package | None) -> Iterator[PackageFinding]:
    """polycone never runs pickles or code, but another loader might, so those that the base lacks are `undecided`."""
    names = _list_executable_files(package)
    added = {name for name in names - _list_executable_files(base) if not is_training_state(name)} if base else set()
    if added:
        reason = f"pickles or code that the base does not ship: {format_truncated_list(sorted(added))}"
        yield PackageFinding(CODE, "undecided", reason)
    if others := names - added:
        reason = f"pickles or code beside the weights, which were not examined: {format_truncated_list(sorted(others))}"
        yield PackageFinding(CODE, "note", reason)
