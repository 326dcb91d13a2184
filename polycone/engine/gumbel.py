"""Seeded sampling by the Gumbel-max trick, on any device: the argmax of logits plus noise is a draw from their softmax.

The noise depends only on the seed, the step and the token, so models with similar logits usually sample the same token.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from polycone.engine.request import Request

_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**17, 2**26  # a CPU's chunk stays in its cache
_MAX_CANDIDATE_FRACTION = 1 / 8  # of the vocabulary; above this, selecting candidates costs more than it saves
# SplitMix64's constants, as signed integers. torch has no unsigned 64-bit arithmetic.
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def compute_step_keys(requests: Sequence[Request]) -> Tensor:
    """Return the key of the next draw of each of `requests`, as (request, 1)."""
    seeds, steps = torch.tensor([[request.seed, len(request.tokens)] for request in requests]).split(1, dim=1)
    return _splitmix64(_splitmix64(seeds) + steps)


def sample_tokens(logits: Tensor, tokens: Tensor, keys: Tensor) -> Tensor:
    """Draw one of `tokens` for each row of `logits`, with the noise of that row's entry in `keys`."""
    chunks = _split_rows(logits, tokens.expand_as(logits), keys)
    return torch.cat([ids.gather(1, _add_noise(row, ids, key).argmax(1, True))[:, 0] for row, ids, key in chunks])


def sample_top_p(logits: Tensor, keys: Tensor, temperature: float, top_p: float) -> Tensor:
    """Return what `sample_tokens` draws after transformers' temperature and top-p warpers, without sorting `logits`."""
    return torch.cat([_sample_top_p_chunk(row / temperature, key, top_p) for row, key in _split_rows(logits, keys)])


def _split_rows(*tensors: Tensor) -> zip:
    element_count = _CPU_CHUNK_ELEMENTS if tensors[0].is_cpu else _GPU_CHUNK_ELEMENTS
    return zip(*(tensor.split(max(1, element_count // tensors[0].shape[1])) for tensor in tensors), strict=True)


def _sample_top_p_chunk(logits: Tensor, keys: Tensor, top_p: float) -> Tensor:
    """Take the best perturbed score. While its token is outside the nucleus, mask it with all less likely tokens."""
    probabilities, vocab_size = logits.softmax(1), logits.shape[1]
    tokens = torch.arange(vocab_size, device=logits.device).expand_as(logits)
    # The tokens below this probability cannot add up to the excluded mass, so none is in the nucleus.
    candidate_count = int((probabilities >= (1 - top_p) / vocab_size).sum(1).max())
    if candidate_count < _MAX_CANDIDATE_FRACTION * vocab_size:
        probabilities, tokens = probabilities.topk(max(1, candidate_count), sorted=False)
        logits = logits.gather(1, tokens)
    scores, sampled = _add_noise(logits, tokens, keys), keys.new_empty(len(keys))
    rows = torch.arange(len(keys), device=keys.device)
    while True:
        best = scores.argmax(1, True)
        best_logits, best_tokens = logits.gather(1, best), tokens.gather(1, best)
        sampled[rows] = best_tokens[:, 0]
        # transformers orders equal logits arbitrarily. Here the higher token id ranks higher.
        ranks_higher = (logits > best_logits) | ((logits == best_logits) & (tokens > best_tokens))
        rejected = ((probabilities * ranks_higher).sum(1, dtype=torch.float64) >= top_p).nonzero()[:, 0]
        if not len(rejected):
            return sampled
        rows, logits, tokens, probabilities = (tensor[rejected] for tensor in (rows, logits, tokens, probabilities))
        scores = scores[rejected].masked_fill_(~ranks_higher[rejected], -torch.inf)


def _add_noise(logits: Tensor, tokens: Tensor, keys: Tensor) -> Tensor:
    uniform = _shift_right(_splitmix64(keys + tokens), 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_().add_(logits)


def _splitmix64(counters: Tensor) -> Tensor:
    """Return SplitMix64's output for each of `counters`. torch's generators have no random access."""
    bits = (counters + 1).mul_(_INCREMENT)
    for shift, factor in ((30, _FIRST_FACTOR), (27, _SECOND_FACTOR)):
        bits.bitwise_xor_(_shift_right(bits, shift)).mul_(factor)
    return bits.bitwise_xor_(_shift_right(bits, 31))


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """A logical shift. torch's extends the sign."""
    return (bits >> count).bitwise_and_(2 ** (64 - count) - 1)
