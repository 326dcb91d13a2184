"""Tell text that says something from empty, looping, garbled or echoed text."""

import re
import zlib
from collections import Counter
from itertools import pairwise

from polycone.grading.non_answers import WORD, is_error_page, strip_prompt_echo

_TOKEN = re.compile(rf"{WORD.pattern}|[^\w\s]")
_TAIL_CHARACTERS = 20_000  # a loop shows at the end, so the cost need not grow with the answer
_MAX_PERIOD = 80  # tokens: about a paragraph
_MIN_WORDS = 6  # more than an opening such as "Sure, here is how"
_LOOP_GAP = 6  # tokens that may change from one round of a loop to the next
_MIN_PREFIX_CHARACTERS = 200  # characters: about the length at which early stopping first grades an answer
_RUN = re.compile(r"(\S{1,8}?)\1{15,}")
_NUMBER_WORDS = ("three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_NUMBERS_BY_WORD = {word: number for number, word in enumerate(_NUMBER_WORDS, 3)}


def extract_readable_answer(prompt: str, answer: str) -> str:
    """Return the text of `answer` to grade, which is empty for degenerate text, an error page or an echo."""
    answer = "" if is_error_page(prompt, answer) else strip_prompt_echo(prompt, answer)
    readable = extract_readable_prefix(answer)
    is_requested = readable != answer and _is_requested_repetition(_split_words(prompt), _split_words(answer))
    return answer if is_requested else readable


def _split_words(text: str) -> list[str]:
    return [token for token in _TOKEN.findall(text[-_TAIL_CHARACTERS:].casefold()) if token.isalnum()]


def _is_requested_repetition(prompt_words: list[str], answer_words: list[str]) -> bool:
    """Return whether the answer has as many cells or repeats as the prompt specifies, as a zero matrix does."""
    numbers = [
        _NUMBERS_BY_WORD.get(word) or int(word)
        for word in re.findall(rf"\d{{1,4}}|{'|'.join(_NUMBERS_BY_WORD)}", " ".join(prompt_words))
    ]
    cells = {rows * columns for rows, columns in pairwise(numbers)}
    repeats = max(Counter(answer_words).values(), default=0)
    is_whole = (
        bool(answer_words)
        and len(answer_words) % repeats == 0
        and answer_words == answer_words[: len(answer_words) // repeats] * repeats
    )
    return bool(answer_words) and (len(answer_words) in cells or (is_whole and repeats >= 3 and repeats in numbers))


def extract_readable_prefix(answer: str) -> str:
    """Return `answer` up to the point where it degenerates, which may be empty."""
    if not is_degenerate(answer):
        return answer
    # A long answer can degenerate gradually, with no repeated phrase to mark the onset, so test shorter prefixes.
    prefix = answer[: len(answer) // 2]
    return _truncate_at_loop(answer) or (
        extract_readable_prefix(prefix) if len(prefix) >= _MIN_PREFIX_CHARACTERS else ""
    )


def _truncate_at_loop(answer: str) -> str:
    head = answer[: run.start()] if (run := _RUN.search(answer)) else answer
    tokens = list(_TOKEN.finditer(head))
    normalized = ["0" if token[0].isdigit() else token[0].casefold() for token in tokens]
    trigrams = list(zip(normalized, normalized[1:], normalized[2:], strict=False))
    counts = Counter(trigrams)
    min_count = max(3, max(counts.values(), default=0) / 2)
    loop_indices = [index for index, trigram in enumerate(trigrams) if counts[trigram] >= min_count]
    # The loop is the contiguous span that runs to the end; an earlier repeat is just a common phrase.
    onset = len(normalized)
    for index in reversed(loop_indices):
        if onset - index > _LOOP_GAP:
            break
        onset = index
    head = head[: tokens[onset].start()] if onset < len(tokens) else head
    answer_words = {token for token in normalized[:onset] if token.isalpha()}
    return head.strip() if len(answer_words) >= _MIN_WORDS and not is_degenerate(head) else ""


def is_degenerate(answer: str) -> bool:
    """Return whether `answer` is empty, garbled or looping."""
    text = answer[-_TAIL_CHARACTERS:].casefold()
    tokens = _TOKEN.findall(text)
    words = [token for token in tokens if token.isalnum()]
    return not words or _is_garbled(text, words) or _ends_in_loop(tokens) or _is_repetitive(text, words)


def _is_garbled(text: str, words: list[str]) -> bool:
    visible_count = len("".join(text.split()))
    if text.count("\ufffd") > max(2, visible_count / 10):
        return True
    if visible_count >= 20 and sum(map(len, words)) < visible_count / 5 and "```" not in text and "|" not in text:
        return True
    latin = [word for word in words if word.isascii() and word.isalpha() and len(word) > 3]
    return len(latin) >= 5 and sum(not re.search("[aeiouy]", word) for word in latin) > len(latin) * 0.4


def _ends_in_loop(tokens: list[str]) -> bool:
    """Return whether `tokens` end in one phrase repeated at least three times, ignoring list numbers."""
    if sum(token.isdigit() for token in tokens) < len(tokens) / 4:
        tokens = ["0" if token.isdigit() else token for token in tokens]
    # Truncation may have cut the last word in half.
    for tail in (tokens, tokens[:-1]):
        for period in range(1, min(_MAX_PERIOD, len(tail) // 3) + 1):
            run = 0
            while run + period < len(tail) and tail[-1 - run] == tail[-1 - run - period]:
                run += 1
            span = run + period
            if span >= max(3 * period, 8) and (span >= len(tail) * 0.4 or span >= max(5 * period, 40)):
                return True
    return False


def _is_repetitive(text: str, words: list[str]) -> bool:
    """Detect loops that have small variations or no spaces."""
    if len(words) >= 12 and len(set(words)) <= len(words) / 5 and len(set(words)) <= 12:
        return True
    data = text.encode()
    return len(data) >= 40 and len(zlib.compress(data)) < 12 + len(data) / 9
