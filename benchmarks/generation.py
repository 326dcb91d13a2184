"""Time greedy generation against batched `generate`, on the same prompts."""

import argparse

import torch

import polycone
from benchmarks.timing import SMALL_MODEL, time_call
from polycone.engine.chat import encode_prompts
from polycone.engine.generation import generate_ids
from polycone.engine.sampler import get_stop_token_ids


@torch.inference_mode()
def generate_with_transformers(model, sequences, max_new_tokens, batch_size, **settings):
    stop_ids, answers = get_stop_token_ids(model), []
    model.tokenizer.pad_token = model.tokenizer.eos_token
    for start in range(0, len(sequences), batch_size):
        batch = model.tokenizer.pad(
            {"input_ids": sequences[start : start + batch_size]}, padding_side="left", return_tensors="pt"
        )
        output = model.network.generate(
            **batch.to(model.device),
            max_new_tokens=max_new_tokens,
            pad_token_id=min(stop_ids),
            **{"do_sample": False, **settings},
        )
        answers += [
            [token for token in row if token not in stop_ids]
            for row in output[:, batch["input_ids"].shape[1] :].tolist()
        ]
    return answers


def compare_generation(model, sequences, max_new_tokens, batch_sizes):
    seconds, actual = time_call(generate_ids, model, sequences, max_new_tokens)
    for batch_size in batch_sizes:
        baseline_seconds, expected = time_call(generate_with_transformers, model, sequences, max_new_tokens, batch_size)
        match_count = sum(a == b for a, b in zip(actual, expected, strict=True))
        print(
            f"{len(sequences)} prompts: {seconds:.2f} s; "
            f"generate in batches of {batch_size}: {baseline_seconds:.2f} s;",
            end=" ",
        )
        print(f"{baseline_seconds / seconds:.2f}x, {match_count} identical", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tokens", type=int, default=64)
    max_new_tokens = parser.parse_args().new_tokens
    model = polycone.load_model(SMALL_MODEL, dtype="float32")
    sequences = encode_prompts(model, polycone.bundled_prompts().select_for_evaluation().samples[::3])
    generate_ids(model, sequences[:2], 2), generate_with_transformers(model, sequences[:2], 2, 2)
    compare_generation(model, sequences[::8], max_new_tokens, [16])
    compare_generation(model, sequences, max_new_tokens, [16, 128])
