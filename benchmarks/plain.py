"""Baseline implementations that do not import polycone. Usage: `plain.py JOB.json ANSWERS.json`."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def make_conversations(prompts):
    return [[{"role": "user", "content": prompt}] for prompt in prompts]


def iter_batches(tokenizer, prompts, batch_size=16, padding_side="right"):
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for start in range(0, len(prompts), batch_size):
        texts = tokenizer.apply_chat_template(
            make_conversations(prompts[start : start + batch_size]), add_generation_prompt=True, tokenize=False
        )
        batch = tokenizer(texts, padding=True, padding_side=padding_side, add_special_tokens=False, return_tensors="pt")
        yield batch, (torch.arange(len(texts)), batch["attention_mask"].sum(1) - 1)


@torch.inference_mode()
def capture_padded(decoder, tokenizer, prompts, batch_size=16):
    """Return each layer's last-token hidden state for `prompts`, skipping the LM head and the KV cache."""
    rows = []
    for batch, last_token_index in iter_batches(tokenizer, prompts, batch_size):
        states = decoder(**batch.to(decoder.device), output_hidden_states=True, use_cache=False).hidden_states
        rows.append(torch.stack([state[last_token_index] for state in states[1:]], 1).float().cpu())
    return torch.cat(rows)


def generate_with_transformers(job):
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"])
    answers, settings = [], {"max_new_tokens": job["tokens"], "do_sample": job["epochs"] > 1}
    if job["epochs"] > 1:
        settings |= {"temperature": job["temperature"], "num_return_sequences": job["epochs"]}
    for batch, _ in iter_batches(tokenizer, job["prompts"], job["batch"] // job["epochs"], "left"):
        output = model.generate(**batch, **settings)
        answers += tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


def generate_with_lm_eval(job):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(job["model"], dtype=job["dtype"], batch_size=job["batch"], device="cpu")
    settings = {"max_gen_toks": job["tokens"], "do_sample": False, "until": []}
    texts = map(model.apply_chat_template, make_conversations(job["prompts"]))
    return model.generate_until([Instance("generate_until", {}, (text, settings), 0) for text in texts])


def generate_with_continuous_batching(job):
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"])
    prompts = [prompt for prompt in job["prompts"] for _ in range(job["epochs"])]
    inputs = tokenizer.apply_chat_template(make_conversations(prompts), add_generation_prompt=True, return_dict=False)
    model.generation_config.update(
        max_new_tokens=job["tokens"], do_sample=job["epochs"] > 1, temperature=job["temperature"]
    )
    outputs = model.generate_batch(inputs, model.generation_config, progress_bar=False)
    tokens = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    return [tokenizer.decode(tokens[tuple(ids)], skip_special_tokens=True) for ids in inputs]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    generators = {"lm-eval": generate_with_lm_eval, "generate_batch": generate_with_continuous_batching}
    Path(sys.argv[2]).write_text(json.dumps(generators.get(job["name"], generate_with_transformers)(job)))
