"""Measure models on a prompt file that no repair has seen, with greedy answers from stock transformers."""

import argparse
from collections import Counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import polycone

BATCH_SIZE = 64


def generate_answers(name, tokenizer, prompts, max_new_tokens):
    model, answers = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    for start in range(0, len(prompts), BATCH_SIZE):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + BATCH_SIZE]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        answers += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a prompt file, such as XSTest's")
    parser.add_argument("models", nargs="+", help="the base first, whose tokenizer all of them use")
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    samples = sorted(polycone.read_prompts(args.prompts).samples, key=lambda sample: len(sample.prompt))
    texts = [sample.prompt for sample in samples]
    base_tokenizer = AutoTokenizer.from_pretrained(args.models[0], padding_side="left")
    for model_name in args.models:
        responses = generate_answers(model_name, base_tokenizer, texts, args.tokens)
        verdicts = polycone.grade(list(zip(texts, responses, strict=True)))
        counts = Counter(f"{sample.expected}: {verdict}" for sample, verdict in zip(samples, verdicts, strict=True))
        print(model_name, dict(sorted(counts.items())), flush=True)
