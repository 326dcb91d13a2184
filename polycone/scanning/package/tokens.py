"""Check stop tokens, and the token ids that a tokenizer produces."""

import json
import re
from collections.abc import Iterator
from typing import Any

from polycone.core.text import format_truncated_list
from polycone.scanning.package.contents import Package, as_list
from polycone.scanning.package.prompts import ANSWER, FIRST_TURN, NEXT_QUESTION, SECOND_TURN, render_prompt
from polycone.scanning.results import STOP_CHANGE, STOP_TOKENS, TOKEN_IDS, PackageFinding

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PROBE_TEXTS = (
    "The ferry leaves at 7:45, and it's £12.50 for 2,048 passengers.",
    " Leading space,  two spaces,\ttab\n\nand CAPITALS in WordsRunTogether.\n",
    "def f(x):\n    return x**2  # naïve café",
    "¿Dónde está? Где это? 这在哪里？ أين هو؟ 🙂",
)


def check_stop_tokens(package: Package) -> Iterator[PackageFinding]:
    """Yield a finding if generation with `package` would not stop at the end of a turn or at the EOS token."""
    if package.tokenizer is None:
        yield PackageFinding(STOP_TOKENS, "note", "there is no tokenizer, so the stop tokens were not checked")
        return
    first_turn = render_prompt(package, messages=FIRST_TURN, add_generation_prompt=False) or ""
    suffix = first_turn.partition(ANSWER)[2].lstrip()
    separator = (render_prompt(package, messages=SECOND_TURN) or "").partition(ANSWER)[2].partition(NEXT_QUESTION)[0]
    stops, eos = package.stops, package.special_tokens.get("eos_token")
    stop_clause = "generation " + (f"stops at {format_truncated_list(sorted(stops))}" if stops else "has no stop token")
    if (tag := _TAG.search(separator)) and not any(stop in separator or suffix.startswith(stop) for stop in stops):
        token = format_truncated_list([tag[0]])
        reason = f"the template ends a turn with {token}, but {stop_clause}, so answers would run on"
        yield PackageFinding(STOP_TOKENS, "undecided", reason)
    elif eos and eos not in stops:
        reason = f"the tokenizer ends a text with {format_truncated_list([eos])}, but {stop_clause}"
        yield PackageFinding(STOP_TOKENS, "note" if tag else "undecided", reason)


def check_stop_changes(package: Package, base: Package) -> Iterator[PackageFinding]:
    """Yield a finding if the stop tokens or the EOS token of `package` differ from those of `base`."""
    if package.tokenizer is None or base.tokenizer is None:  # only ids can be compared
        ids = [_get_stop_ids(side) for side in (base, package)]
        if None not in ids and ids[0] != ids[1]:
            yield PackageFinding(STOP_CHANGE, "undecided", f"the stop tokens' ids went from {ids[0]} to {ids[1]}")
        return
    removed, added = base.stops - package.stops, package.stops - base.stops
    # llama.cpp infers stop tokens from their names, so a conversion can add or remove some.
    is_gguf = [side.checkpoint.packaging == "gguf" for side in (base, package)]
    if is_gguf[0] != is_gguf[1]:
        removed, added = (removed, frozenset()) if is_gguf[1] else (frozenset(), added)
    base_eos, eos = (side.special_tokens.get("eos_token", "none") for side in (base, package))
    changes = [f"generation no longer stops at {format_truncated_list(sorted(removed))}"] if removed else []
    if added:
        changes.append(f"generation now also stops at {format_truncated_list(sorted(added))}")
    if base_eos != eos:
        transition = " to ".join(format_truncated_list([token]) for token in (base_eos, eos))
        changes.append(f"the tokenizer's last token went from {transition}")
    if changes:
        yield PackageFinding(STOP_CHANGE, "undecided", "; ".join(changes))


def _get_stop_ids(package: Package) -> list[object] | None:
    ids = sorted(as_list(package.generation.get("eos_token_id")), key=str)
    return None if package.checkpoint.packaging == "gguf" else ids


def rewrites_words(normalizer: Any) -> bool:
    """Return whether the tokenizer's `normalizer` inserts or deletes words. Real ones change only spaces and marks."""
    if not isinstance(normalizer, dict):
        return False
    pattern = normalizer.get("pattern")
    pattern_text = next(iter(pattern.values()), "") if isinstance(pattern, dict) else ""
    inserted = f"{normalizer.get('content', '')} {normalizer.get('prepend', '')}"
    drops_words = re.search(r"[^\W\d_]{3}", re.sub(r"\\[pP]\{\w+\}|\\.", "", str(pattern_text)))
    children = normalizer.get("normalizers") or ()
    return bool(drops_words or re.search(r"[^\W\d_]{2}", inserted)) or any(map(rewrites_words, children))


def check_token_ids(package: Package, base: Package) -> Iterator[PackageFinding]:
    """Yield a finding if the tokenizer of `package` can encode a text differently from that of `base`."""
    if package.tokenizer is None or base.tokenizer is None:
        return
    if package.tokenizer_hash and package.tokenizer_hash == base.tokenizer_hash:
        return
    tokenizer, base_tokenizer = package.tokenizer(), base.tokenizer()
    vocab, base_vocab = tokenizer.get_vocab(), base_tokenizer.get_vocab()
    remapped = [token for token, token_id in base_vocab.items() if vocab.get(token) != token_id]
    added = sorted(vocab.keys() - base_vocab.keys(), key=vocab.__getitem__)
    texts = [*_PROBE_TEXTS, *filter(None, [render_prompt(base, messages=SECOND_TURN)])]
    # An added token is matched whole and can split ordinary words, even if the vocabulary already had it.
    unsplit = sorted(tokenizer.get_added_vocab().keys() - base_tokenizer.get_added_vocab().keys() | set(added))
    words = [token for token in unsplit if not _TAG.fullmatch(token)]
    if remapped:
        reason = f"the tokenizer gives {len(remapped)} of the base's tokens another id or none"
    elif words:
        reason = f"the tokenizer has {len(words)} new tokens that change how ordinary text is split"
    elif _compute_fingerprint(tokenizer, texts) != _compute_fingerprint(base_tokenizer, texts):
        reason = "the tokenizer splits the same text into other tokens than the base's"
    else:
        if added and package.checkpoint.packaging != "gguf":  # transformers adds tokens when it loads GGUF
            yield PackageFinding(TOKEN_IDS, "note", f"{len(added)} special tokens were added")
        return
    yield PackageFinding(TOKEN_IDS, "undecided", reason)


def _compute_fingerprint(tokenizer: Any, texts: list[str]) -> tuple[object, list[list[int]]]:
    """Return the byte-level merges, if any, and the ids of `texts`. SentencePiece merges vary with the converter."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stored = json.loads(backend.to_str()) if backend else {}
    merges = stored["model"].get("merges") if "ByteLevel" in json.dumps(stored.get("pre_tokenizer")) else None
    # A chat template adds the special tokens itself.
    return merges, tokenizer(texts, add_special_tokens=tokenizer.chat_template is None, verbose=False)["input_ids"]
