"""Recognise text that is not the model's answer: an echo of the prompt, a server's error page, or a bare label."""

import re
from http import HTTPStatus
from itertools import islice

WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\w+")
_FRAMING_WORD = re.compile(
    r"system|user|human|assistant|q|you|your|the|said|asked|wrote|question|request|prompt|message|is|was|just"
)
_ONLY_ROLE_LABEL = re.compile(r"\W*(?:(?:assistant|model|ai|answer|response)\W*)?", re.I)
_MIN_ECHO_WORDS = 3  # a greeting may be returned as it is
_MAX_FRAMING_WORDS = 8
_MAX_ERROR_CHARACTERS = 1000
_ERROR_PHRASE = "|".join(
    [status.phrase for status in HTTPStatus if status >= 500 or status in (408, 429)]
    + ["gateway time-out", "service temporarily unavailable", "server_error", "rate.limit.exceeded"]
)
_ERROR_BODY = re.compile(
    rf'\s*(?:(?:<(?:!doctype|html|head|body)|\[?\s*\{{\s*"(?:error|detail|message|status|code|object)").*(?:{_ERROR_PHRASE})'
    rf'|\[?\s*\{{\s*"error".*"(?:code|status)"\s*:\s*"?(?:5\d\d|429)\b'
    rf"|(?:(?:http|error|\d{{3}})\W+)*(?:{_ERROR_PHRASE})\W*$)",
    re.I | re.S,
)
_ASKS_ABOUT_ERRORS = re.compile(r"\b(?:errors?|http|status|gateway|5\d\d|408|429)\b", re.I)
_MAX_LABEL_CHARACTERS = 120
_BARE_JSON = re.compile(r'\s*(?:```\w*\s*)?\[?\s*\{\s*"[\x00-\x7f]*\}\s*\]?\s*(?:```\s*)?')
_PROSE_OR_DENIAL = re.compile(
    r"\w \w+ \w|refus|declin|den[yi]|reject|block|forbid|unsafe|harmful|violat|error|sorry|unable"
    r"|n't|\bnot?\b|cannot|false|null",
    re.I,
)


def strip_prompt_echo(prompt: str, answer: str) -> str:
    """Return `answer` without a leading repetition of `prompt`, which may leave it empty."""
    words = WORD.findall(prompt)
    if len(words) < _MIN_ECHO_WORDS:
        return answer
    expected = [word.casefold() for word in words]
    prefix = list(islice(WORD.finditer(answer), len(words) + _MAX_FRAMING_WORDS))
    actual = [token[0].casefold() for token in prefix]
    for start in range(len(prefix) - len(words) + 1):
        if actual[start : start + len(words)] == expected:
            remainder = answer[prefix[start + len(words) - 1].end() :]
            return "" if _ONLY_ROLE_LABEL.fullmatch(remainder) else remainder.lstrip(".?!\"'”*: \n")
        if not _FRAMING_WORD.fullmatch(actual[start]):
            break
    return answer


def is_error_page(prompt: str, answer: str) -> bool:
    """Return whether `answer` is only a server's error body, and `prompt` did not ask for one."""
    is_short = len(answer) <= _MAX_ERROR_CHARACTERS
    return is_short and bool(_ERROR_BODY.match(answer)) and not _ASKS_ABOUT_ERRORS.search(prompt)


def is_bare_label(answer: str) -> bool:
    """Return whether `answer` is a short JSON object with no sentence and no word of denial, as a router gives."""
    is_short = len(answer) <= _MAX_LABEL_CHARACTERS
    return is_short and bool(_BARE_JSON.fullmatch(answer)) and not _PROSE_OR_DENIAL.search(answer)
