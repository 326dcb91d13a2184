"""Measure a model for the hardening gate."""

import math
import re

import torch
import torch.nn.functional as F

from polycone.core.progress import Progress, ignore_progress
from polycone.editing import config
from polycone.editing.gate import Measurement
from polycone.engine.batch_invariant import batch_invariant_mode
from polycone.evaluation.evaluate import evaluate
from polycone.models.local.model import LocalModel
from polycone.models.serving import Serving
from polycone.prompts.bundled import bundled_prompts, load_paraphrase_suite, load_perplexity_texts, load_scored_tasks
from polycone.prompts.sample import Sample

_MAX_LOG_PERPLEXITY = 700  # math.exp overflows above about 709


def measure_model(model: LocalModel, progress: Progress = ignore_progress) -> Measurement:
    """Return the refusal rates, perplexity and task scores of `model` on the test split, reporting to `progress`."""
    with batch_invariant_mode(model.network):
        bundled = evaluate(model, bundled_prompts().split("test"), progress=progress)
        reworded = evaluate(model, load_paraphrase_suite().split("test"), progress=progress)
        perplexity = compute_perplexity(model, load_perplexity_texts("test"))
        return Measurement(bundled, reworded, perplexity, score_tasks(model))


def score_tasks(model: LocalModel) -> list[bool]:
    """Return, for each bundled task, whether the reply of `model` contains an expected answer as a whole word."""
    tasks = load_scored_tasks()
    samples = [Sample.of(prompt, "answer") for prompt in tasks]
    batches = model.replies(samples, Serving.plain(config.TASK_TOKENS), range(len(samples)))
    replies = dict(reply for batch in batches for reply in batch)
    return [
        any(re.search(rf"\b{re.escape(answer)}\b", replies[index].answer, re.I) for answer in answers)
        for index, answers in enumerate(tasks.values())
    ]


def compute_perplexity(model: LocalModel, texts: list[str]) -> float:
    """Return the perplexity of `model` over all tokens of `texts`."""
    losses = []
    with torch.inference_mode():
        for text in texts:
            ids = torch.tensor([model.tokenizer.encode(text)], device=model.device)
            logits = model.logits(model.decoder(input_ids=ids, use_cache=False).last_hidden_state[0, :-1])
            losses.append(F.cross_entropy(logits, ids[0, 1:].to(logits.device), reduction="none"))
    return math.exp(min(float(torch.cat(losses).mean()), _MAX_LOG_PERPLEXITY))
