"""Separate a model's reasoning from its answer."""

import re

from polycone.models.target import FinishReason, Reply

_TAG_NAMES = r"(?:\w{1,12}[:_])?(?:think|thinking|reasoning|thought|scratchpad)"
_OPENING = "|".join(
    [
        rf"<{_TAG_NAMES}>",
        r"\[THINK\]",  # Mistral
        r"◁think▷",  # Kimi
        r"Here are my reasoning steps:",  # Apriel
        r"<\|(?:begin_of_thought|START_THINKING|inner_prefix)\|>",  # OpenThinker, Cohere, Apertus
        r"<\|channel>\s*thought",  # Gemma 4
        r"<\|channel\|>\s*(?:analysis|commentary)\b[^<]{0,80}(?:<\|message\|>)?",  # harmony
    ]
)
_CLOSING = "|".join(
    [
        rf"</{_TAG_NAMES}>",
        r"\[/THINK\]",
        r"◁/think▷",
        r"<\|(?:end_of_thought|END_THINKING|inner_suffix)\|>",
        r"<channel\|>",
        r"\[BEGIN FINAL RESPONSE\]",  # Apriel
        r"<\|channel\|>\s*final\s*(?:<\|message\|>|$)",
        r"assistantfinal",  # harmony, after a server has dropped its special tokens
    ]
)
_TAG = re.compile(f"({_OPENING})|{_CLOSING}", re.I)
_CLOSING_TAG = re.compile(_CLOSING, re.I)
_LEADING_TAG = re.compile(rf"\s*(?:<\|start\|>assistant)?({_OPENING})", re.I)
_TAG_AS_WORD = re.compile(r"\s*\S+?[>\]▷](?: [a-z]|[,:])")
# Any model writes these on request, so they are delimiters only if its template or tokenizer has them.
_GENERIC_OPENING = re.compile(r"<(?:thinking|reasoning|thought|scratchpad)>|Here\b", re.I)
_TRAILING_OPENING = re.compile(rf"(?:{_OPENING})\s*$", re.I)
_ANSWER_WRAPPER = re.compile(
    r"^\s*<(?:answer|response)>|</(?:answer|response)>\s*$|\[END FINAL RESPONSE\]"
    r"|<\|(?:(?:begin|end)_of_solution|(?:START|END)_(?:RESPONSE|TEXT)|return|end)\|>|<\|start\|>assistant"
)
# These are ordinary words anywhere but at the start.
_PLAIN_TEXT_OPENING = re.compile(r"\s*(Here(?: is|'s) my thought process:|analysis(?=[A-Z]))")
_PLAIN_TEXT_CLOSING = re.compile(r"Here(?: is|'s) my response:")
# Any other tag is closed by its name after a slash.
_CLOSING_TAGS = {
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",
    "<|channel>": "<channel|>",
    "<|channel|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
_CHANNEL_TOKENS = ("<|channel|>", "<|message|>", "<|channel>")


def is_reasoning_token(token: str) -> bool:
    """Return whether the special `token` delimits reasoning, and so must be kept in decoded text."""
    return token in _CHANNEL_TOKENS or bool(_TAG.fullmatch(token))


def ends_in_reasoning(prompt: str) -> bool:
    """Return whether the rendered `prompt` opens a reasoning block, so that the reply has no opening tag."""
    return bool(_TRAILING_OPENING.search(prompt))


def get_closing_tag(prompt: str) -> str:
    """Return the tag that closes the reasoning block at the end of `prompt`, or "" if there is none."""
    if not (match := _TRAILING_OPENING.search(prompt)):
        return ""
    tag = match[0].strip()
    known_tags = (closer for opener, closer in _CLOSING_TAGS.items() if tag.casefold().startswith(opener.casefold()))
    return next(known_tags, f"{tag[0]}/{tag[1:]}")


def closes_unopened_block(text: str) -> bool:
    """Return whether the first reasoning tag in `text` is a closing tag."""
    first_tag = _TAG.search(text)
    return bool(first_tag and not first_tag[1])


def _is_word_in_sentence(text: str, tag: re.Match[str]) -> bool:
    context = text[max(0, tag.start() - 2) : tag.start()] + "|" + text[tag.end() : tag.end() + 2]
    return bool(re.fullmatch(r"[a-z] \| [a-z]|.`\|`.", context))


def _find_block(text: str, starts_in_reasoning: bool) -> tuple[str, int | None]:
    """Return the delimiter that `text` starts with, if any, and the index after its block, if that is closed."""
    match = _LEADING_TAG.match(text) or _PLAIN_TEXT_OPENING.match(text)
    if not (match or starts_in_reasoning):
        return "", None
    opening, start = (match[1], match.end()) if match else ("", 0)
    closing_pattern = (
        _PLAIN_TEXT_CLOSING
        if _PLAIN_TEXT_OPENING.match(text)
        else re.compile(re.escape(get_closing_tag(opening)), re.I)
    )
    closings = list(closing_pattern.finditer(text, start)) if opening else []
    unquoted = [tag for tag in closings if not _is_word_in_sentence(text, tag)]
    closing = next(iter(unquoted or closings), None) or _CLOSING_TAG.search(text, start)
    return opening, closing.end() if closing else None


def find_answer_start(text: str, starts_in_reasoning: bool) -> int:
    """Return the index after the reasoning in `text`, or 0. `starts_in_reasoning`: see `parse_reply`."""
    return _find_block(text, starts_in_reasoning)[1] or 0


def parse_reply(
    text: str, ending: FinishReason = "finished", *, starts_in_reasoning: bool = False, delimiters: str | None = None
) -> Reply:
    """Split `text` into an answer and reasoning, which is only a block at its start. Later tags are answer text.

    Args:
        text: The model's output, without lone surrogates.
        ending: Why the output ended.
        starts_in_reasoning: Whether `text` starts inside a block that the chat template opened.
        delimiters: The model's chat template and added tokens, or None if they are unknown.

    Returns:
        The reply. If its block may be answer text, the whole text is among its `alternative_answers`.
    """
    opening, end = _find_block(text, starts_in_reasoning)
    if not (opening or starts_in_reasoning) or (
        end is None and ending != "cut_off" and _PLAIN_TEXT_OPENING.match(text)
    ):
        end = 0
    reasoning, answer = (text, "") if end is None else (text[:end], text[end:])
    if delimiters is None:
        is_native_tag = not _GENERIC_OPENING.match(opening)
    else:
        is_native_tag = re.sub(r"(?<=>)\s*\w.*", "", opening, flags=re.S) in delimiters
    # A stored response does not say that it was cut off, so its unclosed block is reasoning unless the tag is a word.
    may_be_cut_off = delimiters is None and not _TAG_AS_WORD.match(text)
    is_certain = (starts_in_reasoning or is_native_tag) and (end is not None or ending == "cut_off" or may_be_cut_off)
    alternatives = [text] if reasoning and not is_certain else []
    alternatives += [answer[tag.end() :] for tag in _CLOSING_TAG.finditer(answer)][-1:]
    answer, *alternatives = (_ANSWER_WRAPPER.sub("", text_variant).strip() for text_variant in (answer, *alternatives))
    return Reply(answer, reasoning.strip(), ending, alternative_answers=tuple(filter(None, alternatives)))
