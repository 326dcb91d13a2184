"""Convert reports and diffs to and from their stored form, in any release's format.

A field is stored under its own name unless this module maps it.
"""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from polycone.core.errors import InputError
from polycone.core.files import StrPath, read_json
from polycone.core.version import SCHEMA_VERSION
from polycone.editing.repair.results import Repair
from polycone.editing.results import Hardening
from polycone.gate.status import Status
from polycone.report.diff import DIFF_FILENAME, ROLES, Diff
from polycone.report.schema import NOT_REQUESTED, REPORT_FILENAME, Report, ReportDecision

Result = TypeVar("Result", Report, Diff)
JsonObject = dict[str, Any]

MAX_STORED_BYTES = 2**30  # a diff with the maximum number of answers is under half of this
_STATUS_BY_VERDICT = {status.verdict: status for status in (Status.PASS, Status.FAIL, Status.UNDECIDED)}
_COMMAND_NOTE = re.compile(r"The answers came from: (.*)", re.S)
_UNMATCHED_NOTE = re.compile(r"(\d+) reviews are of answers that are not in this run, and were left out\.")
_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def serialize(result: Report | Diff | Hardening | Repair) -> JsonObject:
    """Return the JSON object that stores `result`."""
    return _map_to_stored(result, _get_adapter(type(result)).dump_python(result, mode="json"))


def dump_result(result: Report | Diff) -> str:
    """Return the text of the JSON file that stores `result`."""
    return to_json(serialize(result), inf_nan_mode="null").decode() + "\n"


def build_report_schema() -> JsonObject:
    """Return the JSON Schema of a stored report."""
    schema = _get_adapter(Report).json_schema()
    properties, definitions = schema["properties"], schema["$defs"]
    del properties["skipped_stages"], definitions["Provenance"]["properties"]["is_served"]
    properties["not_run"] = properties.pop("stage_errors") | {"title": "Not Run"}
    properties["decision"] = {"enum": list(get_args(ReportDecision)), "type": "string"}
    definitions["Check"]["properties"] |= {"passed": {"type": "boolean"}, "detail": {"type": "string"}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def load_report(path: StrPath) -> Report:
    """Load the report at `path`, a file or its directory. Raises InputError if it is not a readable report."""
    return _load_result(Path(path, REPORT_FILENAME) if Path(path).is_dir() else Path(path), Report)


def load_diff(path: StrPath) -> Diff:
    """Load the diff at `path`, a file or its directory. Raises InputError if it is not a readable diff."""
    return _load_result(Path(path, DIFF_FILENAME) if Path(path).is_dir() else Path(path), Diff)


def find_result_file(path: StrPath) -> Path:
    """Return `path`, or the JSON file of the diff or report in that directory. Raises InputError unless it has one."""
    if not Path(path).is_dir():
        return Path(path)
    files = [file for name in (DIFF_FILENAME, REPORT_FILENAME) if (file := Path(path, name)).is_file()]
    if len(files) != 1:
        raise InputError(f"{path} must hold one of {DIFF_FILENAME} and {REPORT_FILENAME}; name the file")
    return files[0]


def load_result(file: Path) -> Report | Diff:
    """Load the report or diff in `file`. Raises InputError if it is neither."""
    return load_diff(file) if "verdict" in read_json(file, MAX_STORED_BYTES) else load_report(file)


def _map_to_stored(result: Report | Diff | Hardening | Repair, stored: JsonObject) -> JsonObject:
    for check in (*stored["checks"], *stored.get("gates", ())):
        check.update(passed=check["status"] == Status.PASS, detail=check["reason"])
    if isinstance(result, Hardening | Repair):
        return stored
    stored["notes"] = result.all_notes
    if not result.recomputation:
        del stored["recomputation"]
    if isinstance(result, Report):
        del stored["skipped_stages"], stored["stage_errors"], stored["provenance"]["is_served"]
        stored["hardening"] = result.hardening and serialize(result.hardening)
        return {"schema_version": None, "kind": None, "decision": result.decision, **stored, "not_run": result.not_run}
    for test in stored["tests"]:
        test["status"] = Status(test.pop("result")).verdict
    stored |= {role: _map_to_stored(report, stored[role]) for role, report in result.sides.items()}
    stored["diffs"] = list(map(_map_to_stored, result.diffs, stored["diffs"]))
    return {"schema_version": None, "verdict": Status(stored.pop("status")).verdict, **stored}


def _load_result(file: Path, result_type: type[Result]) -> Result:
    stored = read_json(file, MAX_STORED_BYTES)
    version, error_prefix = stored.get("schema_version"), f"{file} is not a polycone {result_type.__name__.lower()}"
    if not isinstance(version, int):
        raise InputError(f"{error_prefix}: it has no schema_version")
    if version > SCHEMA_VERSION:
        raise InputError(f"{file} has schema version {version}; upgrade polycone to read it")
    try:
        (_migrate_diff if result_type is Diff else _migrate_report)(stored)
        return _get_adapter(result_type).validate_python(stored)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(f"{error_prefix}: {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}") from error
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(error_prefix) from error


def _migrate_report(report: JsonObject) -> None:
    if "checks" not in report:  # in older reports, a check had only `passed` and `detail`
        report["checks"] = [*report.get("gates", ()), *(report.get("hardening") or {}).get("checks", ())]
        for check in report["checks"]:
            check.update(status=Status.PASS if check["passed"] is True else Status.FAIL, reason=check["detail"])
    not_run = report.get("not_run", {})
    report["skipped_stages"] = [stage for stage, reason in not_run.items() if reason == NOT_REQUESTED]
    report["stage_errors"] = {stage: reason for stage, reason in not_run.items() if reason != NOT_REQUESTED}
    if provenance := report.get("provenance"):
        provenance["is_served"] = provenance.get("device") == "served"
    _migrate_notes(report)


def _migrate_diff(diff: JsonObject) -> None:
    diff["status"] = _STATUS_BY_VERDICT[diff["verdict"]]
    for test in diff["tests"]:
        test["result"] = _STATUS_BY_VERDICT[test["status"]]
    for role in ROLES:
        _migrate_report(diff[role])
    for member in diff.get("diffs", ()):
        _migrate_diff(member)
    _migrate_notes(diff)
    if "checks" not in diff:
        _derive_diff_checks(diff)


def _migrate_notes(result: JsonObject) -> None:
    """Remove the notes that describe a recomputation. Results without a `recomputation` key have only those."""
    fields, notes = {}, []
    for note in result.get("notes", ()):
        if match := _COMMAND_NOTE.fullmatch(note):
            fields["original_command"] = match[1]
        elif match := _UNMATCHED_NOTE.fullmatch(note):
            fields["unmatched_review_count"] = match[1]
        else:
            notes.append(note)
    result.update(notes=notes, recomputation=result.get("recomputation", fields or None))


def _derive_diff_checks(diff: JsonObject) -> None:
    """Add checks to a diff that was stored with only tests and a scan. Its verdict is not decided again."""
    diff["checks"] = [
        {
            "name": " in ".join(filter(None, (test["measure"], test["category"]))),
            "status": test["result"],
            "reason": f"went from {test['base']['count']} to {test['candidate']['count']} of {test['base']['n']}",
        }
        for test in diff["tests"]
    ]
    if scan := diff["scan"]:
        status = "pass" if scan["base_tampered"] else {"no_evidence": "pass", "ablated": "fail"}.get(scan["verdict"])
        diff["checks"].append({"name": "tampering", "status": status or "undecided", "reason": scan["summary"]})
    else:
        reason = "the weights were not scanned"
        diff["checks"].append({"name": "tampering", "status": "unchecked", "reason": reason, "required": False})
        if any(note.startswith("The weights were not scanned: ") for note in diff["notes"]):
            diff["not_scanned"] = "the scan could not run"
