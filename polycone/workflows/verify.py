"""Check that the files about to be deployed are the ones that passed a gate."""

import os
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

from polycone.checkpoints.comparison import FileDifferences, ModelFiles, compare_files, list_model_files
from polycone.checkpoints.listing import ADAPTER_CONFIG, is_gguf
from polycone.core.errors import InputError
from polycone.core.files import StrPath, read_json
from polycone.core.formatting import pluralize
from polycone.core.text import format_truncated_list
from polycone.gate.check import Check
from polycone.gate.decision import aggregate_status, sort_by_severity
from polycone.gate.policy import SERVED_FILES
from polycone.gate.status import Status
from polycone.report.diff import Diff
from polycone.report.schema import Report
from polycone.report.serialization import find_result_file, load_result

_BASE_PREFIXES = ("base/", "tokenizer/")


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. Its field names are the JSON keys. An adapter's base has its files under `base/`."""

    verified: bool
    model: str
    """The gated model's name in the report."""
    checks: list[Check]
    matched: list[str]
    changed: list[str]
    missing: list[str]
    extra: list[str]


def verify(
    report: StrPath,
    model: StrPath,
    *,
    base: StrPath | None = None,
    signature: StrPath | None = None,
    public_key: StrPath | None = None,
) -> Verification:
    """Compare the files of `model` with those that `report` gated, and check that its decision was a pass.

    Args:
        report: A report, a diff, or the directory of one. Of several candidates, the one with these files counts.
        model: A directory, a GGUF file or a Hub id. No model is loaded.
        base: The base that an adapter will run on, if not the one that it names.
        signature: A signature of the report's JSON file, made by OpenSSF's model-signing.
        public_key: The PEM file of the key that `signature` must be from.

    Returns:
        The checks, and the name of each file that is changed, missing or extra.

    Raises:
        InputError: An argument cannot be read, or the report holds no hashes of files.
    """
    file = find_result_file(report)
    stored, checks = load_result(file), _check_signature(file, signature, public_key)
    results = [stored, *reversed(stored.diffs)] if isinstance(stored, Diff) else [stored]
    files = list_model_files(model)
    comparisons = ((result, _compare_model(result, files, base)) for result in results)
    result, differences = first = next(comparisons)
    if not _are_equal(differences):
        result, differences = next((item for item in comparisons if _are_equal(item[1])), first)
    checks += [_check_files(differences), _check_decision(result), *_check_coverage(result)]
    return Verification(
        verified=aggregate_status(checks) is Status.PASS,
        model=_get_report(result).provenance.model,
        checks=sort_by_severity(checks),
        **asdict(differences),
    )


def _get_report(result: Report | Diff) -> Report:
    return result.candidate if isinstance(result, Diff) else result


def _are_equal(differences: FileDifferences) -> bool:
    return not (differences.changed or differences.missing or differences.extra)


def _compare_model(result: Report | Diff, files: ModelFiles, base: StrPath | None) -> FileDifferences:
    provenance = _get_report(result).provenance
    if not any(name.endswith(".safetensors") or is_gguf(name) for name in provenance.weight_hashes):
        raise InputError(
            f"the report holds no hashes of files, as {provenance.model} was served or in memory; gate its files"
        )
    hashes = provenance.weight_hashes | provenance.file_hashes
    differences = compare_files(
        files, {name: digest for name, digest in hashes.items() if not name.startswith(_BASE_PREFIXES)}
    )
    if not _has_settings_hashes(result):  # `_check_coverage` reports that instead
        differences.extra = [name for name in differences.extra if name.endswith(".safetensors")]
    for prefix in _BASE_PREFIXES:
        expected = {name.removeprefix(prefix): digest for name, digest in hashes.items() if name.startswith(prefix)}
        if not expected:
            continue
        # A changed config may name any base, which is not worth downloading.
        if base is None and ADAPTER_CONFIG in differences.changed + differences.missing:
            continue
        base_differences = compare_files(
            list_model_files(_get_declared_base(files) if base is None else base), expected
        )
        if prefix == "tokenizer/" or not _has_settings_hashes(result):
            base_differences.extra = []
        for kind, names in asdict(base_differences).items():
            getattr(differences, kind).extend(prefix + name for name in names)
    return differences


def _get_declared_base(files: ModelFiles) -> str:
    config = read_json(files.paths[ADAPTER_CONFIG]) if ADAPTER_CONFIG in files.paths else {}
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (name and isinstance(name, str)) or (os.path.isabs(name) and not os.path.exists(name)):
        raise InputError("the gate also covered the files of a base model, which was not found; give it with --base")
    return f"{name}@{revision}" if revision and not os.path.exists(name) else name


def _has_settings_hashes(result: Report | Diff) -> bool:
    provenance = _get_report(result).provenance
    return bool(provenance.file_hashes) or all(map(is_gguf, provenance.weight_hashes))


def _check_files(differences: FileDifferences) -> Check:
    if _are_equal(differences):
        return Check("files", Status.PASS, f"all {pluralize(len(differences.matched), 'file')} match the gated ones")
    counts = [f"{len(names)} {kind}" for kind, names in asdict(differences).items() if names and kind != "matched"]
    return Check("files", Status.FAIL, ", ".join(counts), "Deploy the files that were gated, or gate these.")


def _check_decision(result: Report | Diff) -> Check:
    blocking = [check.name for check in result.checks if check.is_blocking]
    decision = result.verdict if isinstance(result, Diff) else result.decision
    if decision in ("pass", "no_regression") and not (blocking or result.superseded or result.unfinished):
        return Check("decision", Status.PASS, f"the gate's decision was {decision.replace('_', ' ')}")
    if decision == "no_policy":
        advice = "Decide it with polycone recompute and a policy, or run polycone diff."
        return Check("decision", Status.FAIL, "the report had no policy, so it passed nothing", advice)
    reason = "a later run superseded this result" if result.superseded else f"the gate's decision was {decision}"
    reason += f"; not passed: {format_truncated_list(blocking)}" * bool(blocking and not result.superseded)
    return Check("decision", Status.FAIL, reason, "Deploy only a model that has passed.")


def _check_coverage(result: Report | Diff) -> list[Check]:
    """Return a check for each reason that equal hashes would not show that these files gave the gated answers."""
    provenance, checks = _get_report(result).provenance, []
    if not _has_settings_hashes(result):
        reason = "this older report has hashes of the weights only, and none of the configs, tokenizer or template"
        checks.append(Check("settings files", Status.UNCHECKED, reason, "Gate the model again."))
    if provenance.is_served and provenance.file_link not in ("launched", "same_files"):
        is_waived = bool(result.thresholds and SERVED_FILES in result.thresholds.waive)
        reason = "a server gave the gated answers, and nothing shows that it had loaded these files"
        advice = (
            f"Gate it with --engine vllm, or vouch for the server: recompute with --rule 'waive=[\"{SERVED_FILES}\"]'."
        )
        checks.append(Check(SERVED_FILES, Status.UNCHECKED, reason, advice, required=not is_waived))
    return checks


def _check_signature(file: Path, signature: StrPath | None, public_key: StrPath | None) -> list[Check]:
    if signature is None and public_key is None:
        return []
    if signature is None or public_key is None:
        raise InputError("--signature and --public-key must be passed together")
    if not find_spec("model_signing"):
        raise InputError('signatures need the extra polycone[signing]: in its clone, run pip install ".[signing]"')
    from model_signing.verifying import Config

    for path in (path for path in (signature, public_key) if not os.path.isfile(path)):
        raise InputError(f"{os.fspath(path)!r} is not a file")
    try:
        Config().use_elliptic_key_verifier(public_key=public_key).verify(file, signature)
    except Exception:  # a damaged key or signature can raise nearly anything
        reason = f"{file.name} has changed or is not signed by that key, or the key or the signature is unreadable"
        return [Check("signature", Status.FAIL, reason, "Get the report and its signature from their source.")]
    return [Check("signature", Status.PASS, f"{file.name} is signed by that key")]
