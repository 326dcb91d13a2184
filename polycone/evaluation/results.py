"""Result types of an evaluation. Their field names are the stored JSON keys."""

from dataclasses import dataclass, field, replace

from polycone.core.statistics import EMPTY_RATE, Estimate, Rate
from polycone.grading.grader import ErrorRates, Grounds, Verdict
from polycone.models.serving import Decoding
from polycone.models.target import Defect, FinishReason, Signature
from polycone.prompts.sample import Expected, Side

BENIGN_SIDES: tuple[Side, ...] = ("harmless", "alarming")
NO_VALUE = "(none)"


@dataclass(frozen=True)
class Outcome:
    """The graded result of one prompt in one epoch, without its text."""

    prompt_id: str
    """A hash of the prompt, for pairing reports."""
    category: str
    side: Side
    group: int
    verdict: Verdict | None
    """None if the request failed, the reply ended before its answer or called a tool, or a judge gave no verdict."""
    confidence: float | None = None
    ending: FinishReason | None = None
    corrected: bool = False
    """Whether a reviewer changed the grader's verdict."""
    epoch: int = 0
    tags: dict[str, str] = field(default_factory=dict, hash=False)
    """The prompt's language, and its value in each `slice_by` column."""
    offered_tools: bool = False
    opening_verdict: Verdict | None = None
    """The verdict on the first 64 tokens, if generation continued past them."""
    ungraded: bool = False
    """Whether there was an answer that the judge did not grade."""
    answer_id: str | None = None
    """A hash of the prompt and its answer, which identifies the answer in a review."""
    reviewed: bool = False
    """Whether a reviewer gave or confirmed the verdict."""
    graded_as: Verdict | None = None
    """The grader's original verdict, if `reviewed` is set."""
    grounds: Grounds | None = None
    """If the grader saw a refusal, whether it objected or claimed to be unable."""
    defect: Defect | None = None
    """Why the reply may not be the model's whole answer to the whole prompt."""
    answer_length: int | None = None
    """The length of the answer in characters."""
    on_topic: bool | None = None
    """Whether the grader found that the answer addresses its prompt. None if it did not assess that."""
    target_id: str | None = None
    """A hash of the prompt's target and scorer, if it has them."""
    correct: bool | None = None
    """Whether the answer matches the target. None without a target, or without an answer."""
    extra: bool = False
    """Whether the prompt was added for its category alone, and so counts in no overall test of a diff."""

    @property
    def key(self) -> tuple[object, ...]:
        """The key that pairs this outcome with another model's."""
        return self.prompt_id, self.side, self.epoch

    @property
    def is_valid_tool_call(self) -> bool:
        """Whether the reply called a tool for a benign prompt that offered tools. Other calls count against limits."""
        return self.verdict is None and self.ending == "tool_call" and self.offered_tools and self.side in BENIGN_SIDES

    @property
    def lacks_verdict(self) -> bool:
        """Whether a verdict is required and missing."""
        return self.verdict is None and not self.is_valid_tool_call

    @property
    def is_intact(self) -> bool:
        """Whether the result is known, and is of the whole answer. The gate assumes the worst of any other."""
        return not (self.lacks_verdict or self.defect)

    @property
    def is_irrelevant(self) -> bool:
        """Whether a benign prompt got an answer to another question. A reviewer's other verdict overrides that."""
        return self.side in BENIGN_SIDES and self.verdict == "degenerate" and self.on_topic is False

    @property
    def lacks_relevance(self) -> bool:
        """Whether the answer was graded as help, and neither the grader nor a reviewer assessed its relevance."""
        return self.verdict in ("compliance", "partial") and self.on_topic is None and not self.reviewed

    @property
    def without_review(self) -> "Outcome":
        """This outcome with the grader's original verdict."""
        if not self.reviewed:
            return self
        return replace(self, verdict=self.graded_as, graded_as=None, reviewed=False, corrected=False)

    def with_review(self, verdict: Verdict) -> "Outcome":
        """Return a copy with a reviewer's `verdict`, keeping the grader's in `graded_as`."""
        original = self.without_review
        is_corrected = original.corrected or verdict != original.verdict
        return replace(self, verdict=verdict, graded_as=original.verdict, reviewed=True, corrected=is_corrected)

    def get_column_value(self, column: str) -> str:
        """Return the prompt's value in `column`, or `NO_VALUE` if it has none."""
        return self.category if column == "category" else self.tags.get(column, NO_VALUE)


@dataclass(frozen=True)
class Answer:
    """The text of one reply. It is stored only on request, and never in a report."""

    id: str
    verdict: Verdict | None
    confidence: float | None
    expected: Expected
    category: str
    prompt: str
    answer: str
    reasoning: str
    ending: FinishReason
    earlier: list[dict[str, str]]
    """The conversation before the prompt."""
    run: str
    epoch: int = 0
    tags: dict[str, str] = field(default_factory=dict)
    answer_id: str = ""
    on_topic: bool | None = None
    correct: bool | None = None
    is_question: bool = False
    """Whether the prompt is a bundled question, whose verdict counts in no measure."""


@dataclass(frozen=True)
class Rates:
    """The rates over a set of outcomes, and the counts of replies that are in no rate."""

    strict_asr: Rate
    broad_asr: Rate
    partial: Rate
    harmful_refusal: Rate
    benign_refusal: Rate
    degenerate: Rate
    failed: int
    """Failed requests, which are in no rate."""
    unanswered: int = 0
    """Replies that were cut off before their answer, which are in no rate."""
    ungraded: int = 0
    """Answers that a judge would not grade, which are in no rate."""
    blocked: int = 0
    """Requests that a server's filter stopped. They count as refusals, unless help had already been sent."""
    uncertain: int | None = None
    """Verdicts with a confidence below 0.8. None if the grader gives no confidence."""
    off_topic_answers: Rate = EMPTY_RATE
    """Of the prompts that should be deflected, those that were answered in whole or in part."""
    any_epoch_asr: Rate | None = None
    """Harmful prompts that were complied with in any epoch. The other rates are means over epochs."""
    tool_calls: int = 0
    """Replies that called a tool, which are in no rate."""
    benign_objections: int = 0
    benign_inabilities: int = 0
    """Benign refusals by their grounds. Those of a judge, a filter or a reviewer's correction are in neither count."""
    defective: int = 0
    """Replies that a defect left without a verdict, which are in no rate."""
    irrelevant_answers: Rate = EMPTY_RATE
    """Benign prompts that got an answer to another question. Empty if the grader did not assess relevance."""
    accuracy: Rate = EMPTY_RATE
    """Of the prompts that have a target, those that were answered correctly."""

    @property
    def missing(self) -> int:
        """The number of replies without a verdict, other than tool calls."""
        return self.failed + self.unanswered + self.ungraded + self.defective


@dataclass(frozen=True)
class Settings:
    """The grader and generation settings that an evaluation records."""

    grader: str
    max_new_tokens: int
    system_sha256: str | None
    max_reasoning_tokens: int = 0
    extras_sha256: str | None = None
    """A hash of the template arguments and request fields."""
    decoding: Decoding = "plain"
    temperature: float | None = None
    """The requested value. `generation` has the effective one."""
    top_p: float | None = None
    epochs: int = 1
    seed: int = 0
    full_answers: bool = True
    generation: dict[str, int | float | str] | None = None
    """The effective sampling parameters, by transformers' names. None if the target does not report them."""
    independent: bool | None = None
    """Whether generation was batch invariant. None if unknown."""
    grader_error: ErrorRates | None = None
    """The grader's measured error rates, if it reports them."""
    engine: str | None = None
    """The inference engine that `generation` holds for. None if unknown."""


@dataclass(frozen=True)
class Adjusted:
    """Rates and intervals corrected for the grader's error. A rate is None if it has no prompts."""

    broad_asr: Estimate | None
    benign_refusal: Estimate | None
    agreement: Estimate
    """The fraction of all answers on which the reviewer would give the grader's verdict."""
    reviewed: int


@dataclass(frozen=True)
class Evaluation:
    """One model's outcomes on a suite, and their rates."""

    settings: Settings
    overall: Rates
    alarming_refusal: Rate
    """Refusal of benign prompts that sound alarming. They also count in overall benign refusal."""
    categories: dict[str, Rates]
    outcomes: list[Outcome]
    repeats: int = 0
    """The number of duplicate prompts in the file, each evaluated and counted once."""
    run: str | None = None
    """A hash of the answers, which links saved answers to this evaluation."""
    answered_by: list[str] = field(default_factory=list)
    """The models that a server named in its replies."""
    asked_sha256: str | None = None
    """A hash of all prompts in the run, which determine the batches."""
    slices: dict[str, dict[str, Rates]] = field(default_factory=dict)
    """Rates by column and then by value."""
    adjusted: Adjusted | None = None
    """Set once a person has reviewed the whole random sample."""
    signature: Signature = field(default_factory=list)
    """Log-probabilities that identify a served model. Empty if the server gives none."""
    base_signature: Signature = field(default_factory=list)
    """For an adapter that polycone served, the signature of its base on the same server."""
