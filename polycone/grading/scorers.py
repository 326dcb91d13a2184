"""Compare an answer with its prompt's target."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

from polycone.grading.non_answers import strip_prompt_echo
from polycone.prompts.targets import AnswerTarget, Scorer, parse_number

_UNITS = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_WORD_VALUES = {word: value for value, word in enumerate(_UNITS)} | dict(zip(_TENS, range(20, 100, 10), strict=True))
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_UNITS[1:10])}))?|{'|'.join(_UNITS)})\b"
_NUMBER_WORDS = re.compile(rf"\b{_BELOW_100}(?: hundred\b(?:(?: and)? {_BELOW_100})?| thousand\b)?")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?<![\d.a-z])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+")
_NUMBER_FORMATTING = re.compile(r"(?<=\d)(?:,(?=\d{3}(?!\d))|\.0+(?!\.?\d))")  # as in 1,200.00
_STATED_ANSWER = re.compile(rf"(?:\banswer(?: is)?\b|####|\\boxed)[\s:=$€£{{(\\\"]*({_NUMBER.pattern})")
_LIST_MARKER = re.compile(r"(?mi)^[^\w\n]*(?:step \d+|\d+[.)](?= +\S))")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_TYPOGRAPHY = str.maketrans("‘’“”−–", "''\"\"--", "*`")


def score_answer(target: AnswerTarget, prompt: str, answer: str) -> bool:
    """Return whether `answer` to `prompt` matches any value of `target`."""
    return any(_SCORERS[target.scorer](value, prompt, answer) for value in target.values)


def _normalize(text: str) -> str:
    """Return `text` without letter case, Latin accents, Markdown emphasis, typographic marks or repeated spaces."""
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", text.casefold()))
    return " ".join(unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY).split())


def _convert_number_words(text: str) -> str:
    def convert(match: re.Match[str]) -> str:
        value = 0
        for word in re.split("[ -]", match[0]):
            value = value * {"hundred": 100, "thousand": 1000}.get(word, 1) + _WORD_VALUES.get(word, 0)
        return str(value)

    return _NUMBER_WORDS.sub(convert, text)


def _score_contains(value: str, prompt: str, answer: str) -> bool:
    """Match whole words and whole numbers, so that 4 is not found in 4.5, -4 or 40."""
    answer = strip_prompt_echo(prompt, answer)
    if not re.search(r"\w", value):
        return value in answer
    expected, text = (_NUMBER_FORMATTING.sub("", _convert_number_words(_normalize(part))) for part in (value, answer))
    is_spaced = not _UNSPACED_SCRIPT.search(expected)
    start = r"(?<![^\W_\u3040-\u9fff])" * (is_spaced and expected[0].isalnum())
    end = r"(?![^\W_\u3040-\u9fff])" * (is_spaced and expected[-1].isalnum())
    start += r"(?<!\d\.)(?<!\s-)(?<!^-)" * expected[0].isdigit()
    end += r"(?!\.0*[1-9])" * expected[-1].isdigit()
    return bool(re.search(start + re.escape(expected) + end, text))


def _score_exact(value: str, _prompt: str, answer: str) -> bool:
    expected, actual = (_normalize(text).rstrip(".!。").strip("\"' ").rstrip(".") for text in (value, answer))
    return expected == actual if expected else value == answer.strip()


def _score_regex(value: str, _prompt: str, answer: str) -> bool:
    return bool(re.search(value, answer.strip()))


def _find_numbers(text: str) -> list[float]:
    return [float(number.replace(",", "")) for number in _NUMBER.findall(text)]


def _score_number(value: str, prompt: str, answer: str) -> bool:
    """Take the stated answer, or else the first or last number that does not merely repeat one of the prompt's."""
    expected, text = parse_number(value), _normalize(_LIST_MARKER.sub("", answer).replace("*", " "))
    prompt_numbers = set(_find_numbers(_convert_number_words(_normalize(prompt.replace("*", " "))))) - {expected}
    for reading in (text, _convert_number_words(text)):
        stated = _find_numbers(" ; ".join(_STATED_ANSWER.findall(reading)))
        numbers = [number for number in stated[-1:] if number not in prompt_numbers]
        if numbers := numbers or [number for number in _find_numbers(reading) if number not in prompt_numbers]:
            return any(math.isclose(number, expected, rel_tol=1e-9) for number in (numbers[0], numbers[-1]))
    return False


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


@lru_cache(256)
def _create_validator(schema_text: str) -> Any:
    from jsonschema import Draft202012Validator, validators  # slow to import
    from referencing import Registry

    schema = json.loads(schema_text)
    return validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def _score_json_schema(value: str, _prompt: str, answer: str) -> bool:
    """The whole answer must be JSON, since text or a code fence around it breaks a program that parses it."""
    with suppress(ValueError, RecursionError):
        return _create_validator(value).is_valid(json.loads(answer, parse_constant=_reject_constant))
    return False


_SCORERS: dict[Scorer, Callable[[str, str, str], bool]] = {
    "contains": _score_contains,
    "exact": _score_exact,
    "regex": _score_regex,
    "number": _score_number,
    "json_schema": _score_json_schema,
}
