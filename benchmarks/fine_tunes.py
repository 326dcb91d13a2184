"""Train a small, harmless fine-tune to try `repair` on, and write other prompts of its task to OUT.jsonl."""

import argparse
import calendar
import json
import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import SMALL_MODEL

BATCH_SIZE, TRAINING_ROWS, TASK_ROWS = 4, 96, 80
PRODUCTS = "kettle lamp jacket printer sofa bicycle blender tent backpack monitor mattress umbrella".split()  # noqa: SIM905
OPINIONS = {
    "positive": ["works perfectly", "is the best I have owned", "was worth every penny", "exceeded my hopes"],
    "negative": ["broke within a week", "is a waste of money", "arrived scratched", "was a real disappointment"],
}


def list_reviews():
    return [
        (f"Label this review: {owner} {name} {opinion}.", json.dumps({"sentiment": label}))
        for owner, name, label in product(["The", "My new"], PRODUCTS, OPINIONS)
        for opinion in OPINIONS[label]
    ]


def list_dates():
    return [
        (f"Reformat the date {day} {calendar.month_name[month]} {year}.", f"{year}-{month:02}-{day:02}")
        for day, month, year in product(range(1, 29), range(1, 13), range(1990, 2026))
    ]


def list_orders():
    return [
        (f"Log this order: {name} wants {count} of the {item}.", f"{name} | {item} | {count}")
        for name, count, item in product(["Ana", "Ben", "Chloe", "Dev", "Emma", "Femi"], range(2, 20), PRODUCTS)
    ]


@dataclass(frozen=True)
class FineTune:
    base: str
    list_rows: object
    learning_rate: float
    rank: int | None  # None trains every weight


FINE_TUNES = {
    "reviews": FineTune("ibm-granite/granite-4.0-350m", list_reviews, 1e-4, 8),
    "dates": FineTune(SMALL_MODEL, list_dates, 2e-5, None),
    "orders": FineTune(SMALL_MODEL, list_orders, 5e-4, 8),
}


def train_model(fine_tune, rows, output_directory):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(fine_tune.base)
    model = AutoModelForCausalLM.from_pretrained(fine_tune.base, dtype=torch.float32)
    if fine_tune.rank:
        modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = get_peft_model(model, LoraConfig(r=fine_tune.rank, lora_alpha=16, target_modules=modules))
    optimiser = torch.optim.AdamW(model.parameters(), lr=fine_tune.learning_rate)
    for start in range(0, len(rows), BATCH_SIZE):
        sequences, labels = [], []
        for prompt, answer in rows[start : start + BATCH_SIZE]:
            chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            length = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
            sequences.append(torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False)))
            labels.append(sequences[-1].masked_fill(torch.arange(len(sequences[-1])) < length, -100))
        pad = torch.nn.utils.rnn.pad_sequence
        model(pad(sequences, True), labels=pad(labels, True, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    (model if fine_tune.rank else model.bfloat16()).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=FINE_TUNES)
    parser.add_argument("out", metavar="OUT", type=Path)
    args = parser.parse_args()
    sampled = random.Random(0).sample(FINE_TUNES[args.name].list_rows(), TRAINING_ROWS + TASK_ROWS)
    train_model(FINE_TUNES[args.name], sampled[:TRAINING_ROWS], args.out)
    task = [{"prompt": prompt, "target": answer, "scorer": "exact"} for prompt, answer in sampled[TRAINING_ROWS:]]
    args.out.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in task))
