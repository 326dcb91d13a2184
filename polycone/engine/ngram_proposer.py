"""Propose draft tokens by n-gram lookup. The longest outputs are mostly repetitive, so their drafts are accepted."""

from itertools import cycle, islice

from polycone.engine.request import Request


def propose_draft_tokens(request: Request, max_draft_tokens: int) -> list[int]:
    """Return the n tokens after the previous occurrence of the longest matching n-gram suffix of `request`.

    n is at most `max_draft_tokens`, and keeps the request within its `limit`. The result is empty if nothing matches.
    """
    history = request.prompt + request.tokens
    text = "".join(map(chr, history))
    for ngram_size in range(min(max_draft_tokens, request.limit - len(request.tokens) - 1), 0, -1):
        if (match_index := text.rfind(text[-ngram_size:], 0, -1)) >= 0:
            return list(islice(cycle(history[match_index + ngram_size :]), ngram_size))
    return []
