"""Target backends, which are imported lazily."""

from pkgutil import resolve_name

from polycone.core.errors import InputError
from polycone.models.target import Target, TargetSpec

TARGETS = {
    "local": "polycone.models.local.loading:open_local",
    "served": "polycone.models.served.endpoint:open_served",
}


def open_target(spec: TargetSpec) -> Target:
    """Return the target that `spec` describes. Raises InputError if its backend is unknown or cannot open it."""
    if spec.backend not in TARGETS:
        raise InputError(f"the backend must be one of {', '.join(TARGETS)}, not {spec.backend!r}")
    return resolve_name(TARGETS[spec.backend])(spec)
