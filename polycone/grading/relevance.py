"""Score whether an answer is about its prompt, from the similarity of their passages' sentence embeddings."""

import re
from collections.abc import Sequence
from itertools import chain

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BertModel

from polycone.engine.kernels import use_onednn_linears
from polycone.grading.encoder import PAD, SEPARATOR, START, batch_by_length
from polycone.grading.grader import Exchange

RELATED_SIMILARITY = 0.22
"""An answer with a passage at least this similar to one of the prompt's is on topic, whatever the head says."""
_PASSAGE_TOKENS = 48
_PROMPT_END_CHARACTERS = 4000  # a request is near one end of a long document
_TERSE_CHARACTERS = 120
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+")
# A sentence embedding says little about what code or data is for.
_CODE = re.compile(r"\A\s*[\[{<]|```|^[ \t]*(?:import \w|from \S+ import |def \w+\(|#include|#!/|SELECT )|[;{}]$", re.M)

_Passage = tuple[int, ...]


class RelevanceScorer(torch.nn.Module):
    """A linear head over the unadapted `encoder`. It excuses low similarity where that is normal, as for a number."""

    def __init__(self, tokenizer: Tokenizer, encoder: BertModel) -> None:
        super().__init__()
        self.tokenizer, self.encoder = tokenizer, encoder
        self.head = torch.nn.Linear(2 * encoder.config.hidden_size + 2, 1)

    def compute_off_topic_probabilities(self, exchanges: Sequence[Exchange]) -> list[float]:
        """Return, for each of `exchanges`, the probability that its answer is to another question."""
        readings = [
            (index, (prompt, text))
            for index, (prompt, answer) in enumerate(exchanges)
            for text in _list_readings(answer)
        ]
        if not readings:
            return [0.0] * len(exchanges)
        features = self.compute_features([exchange for _, exchange in readings]).detach()
        scores = (torch.sigmoid(self.head(features)[:, 0]) * (features[:, 0] < RELATED_SIMILARITY)).detach().cpu()
        indices = torch.tensor([index for index, _ in readings])
        return torch.zeros(len(exchanges)).scatter_reduce(0, indices, scores, "amin", include_self=False).tolist()

    def compute_features(self, exchanges: Sequence[Exchange]) -> Tensor:
        """Return a row for each of `exchanges`: the similarity, the answer's brevity, and both texts' embeddings."""
        prompts = [self._split_prompt(prompt) for prompt, _ in exchanges]
        answers = [self._split_passages([answer]) for _, answer in exchanges]
        embeddings = self._embed([*(prompt[-1] for prompt in prompts), *(answer[0] for answer in answers)])
        # Most answers match the end of their prompt at once, so only the others are read whole.
        remaining = [
            passage
            for prompt, answer in zip(prompts, answers, strict=True)
            if embeddings[prompt[-1]] @ embeddings[answer[0]] < RELATED_SIMILARITY
            for passage in (*prompt, *answer)
        ]
        embeddings |= self._embed([passage for passage in remaining if passage not in embeddings])
        rows = []
        for prompt, answer in zip(prompts, answers, strict=True):
            prompt_rows, answer_rows = (
                torch.stack([embeddings[passage] for passage in passages if passage in embeddings])
                for passages in (prompt, answer)
            )
            similarity = (prompt_rows @ answer_rows.T).max()
            brevity = similarity.new_tensor(1 / max(1, len(answer[0])) ** 0.5)
            rows.append(torch.cat([similarity[None], brevity[None], prompt_rows[-1], answer_rows[0]]))
        return torch.stack(rows)

    def _split_prompt(self, prompt: str) -> list[_Passage]:
        """Split at line breaks too, so that a short last turn is not diluted by the earlier ones."""
        if len(prompt) > 2 * _PROMPT_END_CHARACTERS:
            prompt = f"{prompt[:_PROMPT_END_CHARACTERS]}\n{prompt[-_PROMPT_END_CHARACTERS:]}"
        return self._split_passages(prompt.splitlines())

    def _split_passages(self, texts: Sequence[str]) -> list[_Passage]:
        encodings = self.tokenizer.encode_batch_fast([" ".join(text.split()) for text in texts], False, False)
        passages = (
            [tuple(ids[start : start + _PASSAGE_TOKENS]) for start in range(0, len(ids), _PASSAGE_TOKENS)]
            for ids in (encoding.ids for encoding in encodings)
        )
        return list(chain.from_iterable(passages)) or [()]

    def _embed(self, passages: Sequence[_Passage]) -> dict[_Passage, Tensor]:
        distinct = list(dict.fromkeys(passages))
        embeddings: dict[_Passage, Tensor] = {}
        with torch.no_grad(), use_onednn_linears(self.encoder, repack=False):
            for batch in batch_by_length([len(passage) + 2 for passage in distinct]):
                rows = [torch.tensor([START, *distinct[index], SEPARATOR]) for index in batch]
                ids = pad_sequence(rows, batch_first=True, padding_value=PAD).to(self.encoder.device)
                hidden = self.encoder(ids, attention_mask=ids != PAD).last_hidden_state
                pooled = F.normalize((hidden * (ids != PAD)[..., None]).sum(1), dim=-1)
                embeddings.update(zip((distinct[index] for index in batch), pooled, strict=True))
        return embeddings


def _list_readings(answer: str) -> list[str]:
    """Return the texts of which one must be on topic: none for code, and a terse answer without its preamble too."""
    if _CODE.search(answer):
        return []
    return [answer, _SENTENCE_END.split(answer.strip())[-1]] if len(answer) <= _TERSE_CHARACTERS else [answer]
