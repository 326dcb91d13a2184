"""Time one sampling step against that of transformers' `generate`, on a GPU if there is one."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import GenerationConfig

import polycone
from benchmarks.timing import SAMPLING_SETTINGS, time_call
from polycone.engine.request import Request
from polycone.engine.sampler import Sampler
from tests.support.tiny import make_model

ROW_COUNT, VOCAB_SIZE, HISTORY_LENGTH = 384, 128_256, 200
# A language model concentrates most of the probability in a few tokens. An untrained one does not.
LOGIT_SCALES = {"peaked": 6.0, "flat": 1.0}


def sample_with_transformers(processors, histories, logits):
    return torch.multinomial(processors(histories, logits.clone()).softmax(-1), 1).tolist()


with tempfile.TemporaryDirectory() as directory:
    model = polycone.load_model(make_model(Path(directory), "llama"))
    histories = torch.randint(VOCAB_SIZE, (ROW_COUNT, HISTORY_LENGTH), device=model.device)
    requests = [Request(history, 1, 1, seed=seed) for seed, history in enumerate(histories.tolist())]
    for name, params in SAMPLING_SETTINGS.items():
        config = GenerationConfig(do_sample=True, **{"top_k": 0, **params})
        processors = model.network._get_logits_processor(config, HISTORY_LENGTH, device=model.device)  # noqa: SLF001
        for shape, scale in LOGIT_SCALES.items():
            logits = scale * torch.randn(ROW_COUNT, VOCAB_SIZE, device=model.device)
            calls = (
                partial(Sampler(model, params).sample_tokens, requests, logits),
                partial(sample_with_transformers, processors, histories, logits),
            )
            seconds, baseline = (median(time_call(call)[0] for _ in range(3)) for call in calls)
            print(
                f"{name}, {shape}, {model.device}: {seconds:.4f} s against {baseline:.4f} s, {baseline / seconds:.1f}x"
            )
