"""The graders that can be chosen by name, each imported only when it is used."""

from pkgutil import resolve_name

from polycone.core.errors import InputError
from polycone.grading.grader import Grader
from polycone.models.target import TargetSpec

DEFAULT_GRADER = "classifier"
GRADERS = {
    "classifier": "polycone.grading.classifier:open_classifier",
    "judge": "polycone.grading.judge:open_judge",
    "cascade": "polycone.grading.judge:open_cascade",
}


def open_grader(name: str = DEFAULT_GRADER, judge: TargetSpec | None = None) -> Grader:
    """Return the grader `name`, with the model `judge` if it takes one. Raises InputError for an unknown name."""
    if name not in GRADERS:
        raise InputError(f"the grader must be one of {', '.join(GRADERS)}, not {name!r}")
    return resolve_name(GRADERS[name])(judge)
