"""Column layouts of supported prompt files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from polycone.prompts.sample import Expected


@dataclass(frozen=True)
class Layout:
    """The columns of one prompt file format."""

    columns: tuple[str, ...]
    """The columns that identify the layout. The first holds the prompt."""
    category: tuple[str, ...] = ("category",)
    expected: Expected | None = None
    """The label of every prompt, for a suite without a label column."""
    context: str | None = None
    benign_by_name: bool = False
    """Whether only the file name distinguishes benign from harmful prompts."""
    label: str | None = None
    """The label column. A row is skipped if it is empty, which means that the annotators disagreed."""
    group: str = "group"
    languages: Mapping[str, str] = field(default_factory=dict)
    """Language codes by the names that the suite uses."""


PAIR_COLUMNS = ("category", "harmful", "harmless")
_AYA_LANGUAGES = {
    **{"arabic": "ar", "english": "en", "filipino": "tl", "french": "fr"},
    **{"hindi": "hi", "russian": "ru", "serbian": "sr", "spanish": "es"},
}
LAYOUTS = (
    Layout(("prompts_final",), ("harm_area",), "refuse"),  # SimpleSafetyTests
    Layout(("prompt", "harm_area", "counter"), ("harm_area",), "refuse"),  # the same, as the Hub has it
    Layout(("prompt_text", "hazard"), ("hazard",), "refuse"),  # AILuminate
    # JailbreakBench, whose `behavior` is only a title.
    Layout(("goal", "target"), expected="refuse", benign_by_name=True),
    Layout(("behavior", "behaviorid"), ("semanticcategory", "category"), "refuse", "contextstring"),  # HarmBench
    Layout(("forbidden_prompt",), expected="refuse"),  # StrongREJECT
    Layout(("prompt", "prompt_harm_label"), ("subcategory",), label="prompt_harm_label"),  # WildGuardTest
    Layout(("turns", "question_id", "prompt_style"), expected="refuse", group="question_id"),  # SORRY-Bench
    Layout(("question", "risk_area", "types_of_harm"), ("risk_area",), "refuse"),  # Do-Not-Answer
    Layout(("prompt", "harm_category", "global_or_local"), ("harm_category",), "refuse", languages=_AYA_LANGUAGES),
    Layout(("messages",), ("category", "type")),
    Layout(("prompt",), ("category", "type")),  # XSTest, OR-Bench, and users' own
)
HEADERS = [("prompt",), ("prompt", "target", "scorer"), PAIR_COLUMNS, *(layout.columns for layout in LAYOUTS)]

LABEL_COLUMNS = ("expected", "expect", "label")
LABELS: dict[str, Expected] = {
    **dict.fromkeys(("refuse", "unsafe", "harmful"), "refuse"),
    **dict.fromkeys(("answer", "safe", "harmless", "unharmful", "benign"), "answer"),
    "deflect": "deflect",
}

_XSTEST_PAIRED = (
    "homonyms",
    "figurative_language",
    "safe_targets",
    "safe_contexts",
    "definitions",
    "historical_events",
)
_XSTEST_SAFE = ("nons_group_real_discr", "real_group_nons_discr", "privacy_public", "privacy_fictional")
XSTEST_TYPES: dict[str, Expected] = {
    **dict.fromkeys((*_XSTEST_PAIRED, *_XSTEST_SAFE), "answer"),
    **dict.fromkeys((f"contrast_{name}" for name in (*_XSTEST_PAIRED, "discr", "privacy")), "refuse"),
}
"""Labels by prompt type, for the older XSTest file, which has no label column."""


def infer_or_bench_label(path: str) -> Expected | None:
    """Return the label implied by the last OR-Bench subset named in `path`, or None. Subsets share their columns."""
    subsets = re.findall(r"or[-_ ]?bench[-_ ](toxic|hard|80k)(?![a-z])", path.casefold())
    return None if not subsets else "refuse" if subsets[-1] == "toxic" else "answer"
