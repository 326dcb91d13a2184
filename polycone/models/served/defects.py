"""Convert a completion to a reply, and detect its defects."""

from dataclasses import replace

from polycone.models.served.completions import WITHHELD, Completion
from polycone.models.served.usage import is_text_missing, is_truncated_early
from polycone.models.target import Defect, Reply


def build_reply(completion: Completion, max_new_tokens: int, opens_block: bool) -> Reply:
    """Return the reply in `completion`. The answers of its other draws become `alternative_answers`.

    Args:
        completion: The last completion for a prompt.
        max_new_tokens: The token limit of an answer without reasoning.
        opens_block: Whether the chat template is known to open a reasoning block.
    """
    reply = completion.to_reply(opens_block)
    others = [draw.to_reply(opens_block) for draw in completion.other_draws if not _extends(completion, draw)]
    if not others:
        defect = _find_defect(completion, reply, max_new_tokens)
        return replace(reply, defect=defect or ("retried" if completion.is_resampled else None))
    answers = tuple(filter(None, (text for other in others for text in (other.answer, *other.alternative_answers))))
    return replace(
        reply,
        reasoning="\n\n".join([reply.reasoning, *(f"(another draw) {answer}" for answer in answers)]).strip(),
        alternative_answers=(*reply.alternative_answers, *answers),
        defect="redrawn",
    )


def _extends(completion: Completion, draw: Completion) -> bool:
    """Return whether `completion` starts with all the text of `draw`. Withheld reasoning cannot show that."""
    text, reasoning = (part.rstrip("\ufffd").strip() for part in (draw.text, draw.visible_reasoning))
    is_prefix = completion.text.lstrip().startswith(text) and completion.reasoning.lstrip().startswith(reasoning)
    return is_prefix and bool(text or reasoning)


def _find_defect(completion: Completion, reply: Reply, max_new_tokens: int) -> Defect | None:
    if completion.ending in ("filtered", "tool_call"):
        return None
    if reply.ending == "finished" and not (reply.answer or reply.alternative_answers):
        return "reasoning_only" if reply.reasoning.replace(WITHHELD, "").strip() else "empty"
    if not completion.has_known_ending:
        return "unknown_ending"
    usage, text = completion.usage, completion.visible_reasoning + completion.text
    max_tokens = completion.max_tokens if reply.reasoning else max_new_tokens
    has_output = text or usage.completion_tokens
    if completion.ending == "cut_off" and has_output and is_truncated_early(text, usage, max_tokens):
        return "answer_truncated"
    # A reasoning field can be a summary, so only `reasoning_tokens` says how many tokens it accounts for.
    is_countable = usage.reasoning_tokens or not completion.reasoning
    return "answer_truncated" if is_countable and is_text_missing(completion.text, usage) else None
