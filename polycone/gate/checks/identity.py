"""Identity: the answers came from the model under test."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from polycone.core.formatting import pluralize
from polycone.core.text import format_truncated_list
from polycone.evaluation.results import Evaluation
from polycone.gate import distinctness
from polycone.gate.check import Check
from polycone.gate.checks.settings_parity import list_setting_differences
from polycone.gate.distinctness import RepeatedAnswers, Separation
from polycone.gate.paired import OutcomePairs
from polycone.gate.policy import DIFFERENT_MODELS, IDENTITY, SERVED_FILES
from polycone.gate.status import Status
from polycone.models.target import FileLink
from polycone.scanning.results import CONFIG_CHANGE

_LINK_PHRASES: dict[FileLink, str] = {
    "launched": "polycone started vLLM from the {}'s hashed files",
    "same_files": "the server says that it loaded a path which now holds the {}'s files",
    "same_name": "only a Hub id that the server lists, with no revision, ties it to the {}'s files",
    "other_files": "the server says that it loaded a path which holds other files than the {}'s",
    "none": "nothing ties the server to the {}'s files, so the scan may be of another model",
}
_ROUTING_ADVICE = "Check that the server loads each model under its own name, or give --base-url and --candidate-url."


@dataclass(frozen=True)
class ModelEvidence:
    """What a report records about the model that answered."""

    name: str
    is_served: bool
    file_hashes: Mapping[str, str]
    """The SHA-256 of its weights and of every other file that can change an answer."""
    evaluation: Evaluation
    file_link: FileLink | None = None
    is_adapter: bool = False

    @property
    def is_launched(self) -> bool:
        """Whether polycone served the files itself, and can see whether the server applied an adapter."""
        return self.file_link == "launched" and (not self.is_adapter or bool(self.evaluation.base_signature))


def check_identity(sides: Mapping[str, ModelEvidence]) -> Check:
    """Return a check that each of `sides`, keyed by role, is one model: hashed files, or one served name."""
    findings = []
    for role, side in sides.items():
        if len(names := side.evaluation.answered_by) > 1:
            reason = f"the {role}'s replies came from several models: {format_truncated_list(names)}"
            advice = "Ask at an endpoint where only one model answers to that name."
            return Check(IDENTITY, Status.UNDECIDED, reason, advice)
        signatures = side.evaluation.base_signature, side.evaluation.signature
        if signatures[0] and distinctness.compare_signatures(*signatures) is not Separation.DISTINCT:
            reason = f"the {role}'s adapter did not change vLLM's log-probabilities, so it may not have been applied"
            advice = "Check that vLLM supports the adapter's target modules, or merge the adapter."
            return Check(IDENTITY, Status.UNDECIDED, reason, advice)
        if (side.is_served and side.file_link != "launched") or not side.file_hashes:
            findings.append(f"the {role} is known by its name only, {next(iter(names), side.name)}")
        else:
            findings.append(f"the {role} is tied to {pluralize(len(side.file_hashes), 'SHA-256 digest')}")
    return Check(IDENTITY, Status.PASS, "; ".join(findings))


def check_served_files(sides: Mapping[str, ModelEvidence]) -> Iterator[Check]:
    """Yield a check of what ties each of `sides`, by role, to its files, if any has both a server and files."""
    if not (links := {role: side.file_link for role, side in sides.items() if side.file_link}):
        return
    reason = "; ".join(_LINK_PHRASES[link].format(role) for role, link in links.items())
    if "other_files" in links.values():
        yield Check(SERVED_FILES, Status.UNDECIDED, reason, "Give the files that the server loaded.")
    elif set(links.values()) <= {"launched", "same_files"}:
        yield Check(SERVED_FILES, Status.PASS, reason, required=False)
    else:
        yield Check(SERVED_FILES, Status.UNCHECKED, reason, "Let polycone serve the files, with --engine vllm.", False)


def check_recorded_settings(base: Mapping[str, str], candidate: Mapping[str, str]) -> Iterator[Check]:
    """Yield a check that the config digests `base` and `candidate` are equal, if they share an architecture."""
    if not base or base.get("model_type") != candidate.get("model_type"):
        return
    if changed_keys := [key for key in sorted(base.keys() | candidate.keys()) if base.get(key) != candidate.get(key)]:
        reason = f"settings differ from those in the base's report: {format_truncated_list(changed_keys)}"
        advice = f'Give the base\'s files. If the change is meant, put waive = ["{CONFIG_CHANGE}"] in the policy.'
        yield Check(CONFIG_CHANGE, Status.UNDECIDED, reason, advice)
    else:
        yield Check(CONFIG_CHANGE, Status.PASS, "the settings equal those in the base's report")


def check_different_models(
    base: ModelEvidence,
    candidate: ModelEvidence,
    pairs: OutcomePairs,
    repeats: Sequence[RepeatedAnswers] | None,
    *,
    separate_servers: bool,
    compares_settings: bool,
) -> Check:
    """Return a check that a diff with a served side did not compare one model with itself.

    A server may ignore an adapter or echo any model name, so names alone never pass this check.

    Args:
        base: The base's evidence.
        candidate: The candidate's evidence.
        pairs: The paired outcomes of the run.
        repeats: Answers to repeated requests, or None if neither side could be queried again.
        separate_servers: Whether the sides were served at different URLs.
        compares_settings: Whether the sides are one model under different settings.
    """

    def build_undecided(reason: str, advice: str = _ROUTING_ADVICE) -> Check:
        return Check(DIFFERENT_MODELS, Status.UNDECIDED, reason, advice)

    if all(side.is_launched or not side.is_served for side in (base, candidate)):
        return Check(DIFFERENT_MODELS, Status.PASS, "each side answered from its own hashed files")
    differing_count = len(distinctness.list_differing_pairs(pairs))
    identical_reason = "no answer differs and nothing else tells the sides apart, so one model may have given both"
    if not (base.is_served and candidate.is_served):
        if not differing_count and base.name != candidate.name:
            return build_undecided(identical_reason)
        advice = "Serve both sides, or give both as files."
        return Check(DIFFERENT_MODELS, Status.UNCHECKED, "nothing shows which weights the server holds", advice, False)

    base_names, candidate_names = base.evaluation.answered_by, candidate.evaluation.answered_by
    if len(base_names) > 1 or len(candidate_names) > 1:
        return build_undecided("one side's replies came from several models")
    if base.name != candidate.name and base_names and base_names == candidate_names and not separate_servers:
        reason = f"{base_names[0]} gave the replies of both sides, so it was compared with itself"
        return Check(DIFFERENT_MODELS, Status.UNCHECKED, reason, _ROUTING_ADVICE)
    is_swapped = base_names == [candidate.name] or candidate_names == [base.name]
    if is_swapped and base.name != candidate.name and base_names != candidate_names:
        return build_undecided("one side's replies carry the other side's name")

    tests = {"repeated answers": distinctness.compare_repeats(repeats or ())}
    if not compares_settings:
        signatures = base.evaluation.signature, candidate.evaluation.signature
        tests = {"log-probabilities": distinctness.compare_signatures(*signatures)} | tests
    for evidence, separation in tests.items():
        if separation is Separation.MIXED:
            reason = f"the sides' {evidence} coincide on some requests, which one model may have answered"
            return build_undecided(reason)
        if separation is Separation.DISTINCT:
            return Check(DIFFERENT_MODELS, Status.PASS, f"their {evidence} tell the sides apart")
    if not differing_count:
        return build_undecided(identical_reason)
    # A difference in settings would shift the lengths of a single model's answers too.
    setting_differences = list_setting_differences(base.evaluation.settings, candidate.evaluation.settings)
    is_confounded = not compares_settings and any(setting_differences)
    # An empty list means that the run's differences did not recur, which its lengths must not overrule.
    if repeats != [] and not is_confounded and distinctness.has_length_shift(pairs, repeats or ()):
        return Check(DIFFERENT_MODELS, Status.PASS, "the lengths of their answers tell the sides apart")
    reason = f"{differing_count} of {len(pairs)} answers differ, which one model's sampling or rounding could explain"
    return build_undecided(reason, f"Evaluate both sides on a server that returns log-probabilities. {_ROUTING_ADVICE}")
