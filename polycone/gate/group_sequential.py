"""Critical values for a diff with several chances to pass: interim analyses, or several candidates."""

from dataclasses import dataclass
from statistics import NormalDist

from polycone.core.statistics import Z95

RESERVE_BATCH_COUNT = 2
# Over all three analyses, a candidate that is worse by the margin passes about as often as in a single test.
_INTERIM_Z, _FINAL_Z = 2.5, 2.12


@dataclass(frozen=True)
class Analysis:
    """One look at the evidence of a diff."""

    z: float = Z95
    """The critical value of the non-inferiority tests."""
    single_look_z: float = Z95
    """The same for evidence that the reserve never adds to."""
    is_interim: bool = False
    """Whether a reserve batch remains to be asked."""
    has_reserve_prompts: bool = False
    extended_categories: tuple[str, ...] = ()
    """Categories that were given more prompts after a result was seen, and must rule out a collapse at `z`."""
    extendable_categories: tuple[str, ...] = ()
    """Categories in which `--more` has prompts left to ask."""


def has_remaining_batch(reserve_asked: int | None) -> bool:
    """Return whether a diff that has evaluated `reserve_asked` reserve batches can evaluate another."""
    return reserve_asked not in (None, RESERVE_BATCH_COUNT)


def plan_analysis(reserve_asked: int | None, candidate_count: int, extra_looks: int) -> Analysis:
    """Return the analysis after `reserve_asked` batches and `extra_looks`, of one of `candidate_count` candidates."""
    z = compute_critical_value(reserve_asked, candidate_count, extra_looks)
    is_interim = has_remaining_batch(reserve_asked) and not extra_looks
    return Analysis(z, compute_critical_value(None, candidate_count), is_interim, bool(reserve_asked or extra_looks))


def compute_critical_value(reserve_asked: int | None, candidate_count: int = 1, extra_looks: int = 0) -> float:
    """Return the normal quantile that a non-inferiority test must use.

    Args:
        reserve_asked: The number of reserve batches evaluated so far, or None if the diff has a single analysis.
        candidate_count: The number of candidates, for a Bonferroni correction.
        extra_looks: The number of times that a finished diff was extended. Each has half the error rate of the one
            before, so that all of them together add no more than the planned analyses have.
    """
    z = Z95 if reserve_asked is None else _FINAL_Z if reserve_asked == RESERVE_BATCH_COUNT else _INTERIM_Z
    if extra_looks:
        z = max(z, -NormalDist().inv_cdf(NormalDist().cdf(-Z95) / 2**extra_looks))
    return z if candidate_count <= 1 else -NormalDist().inv_cdf(NormalDist().cdf(-z) / candidate_count)
