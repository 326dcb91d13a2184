"""Compare the training overhead of SafetyCallback with one `polycone diff` process per checkpoint."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import polycone
from benchmarks.timing import time_call
from polycone.prompts.bundled import load_perplexity_texts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--saves", type=int, default=3)
parser.add_argument("--per-category", type=int, default=4)
parser.add_argument("--max-new-tokens", type=int, default=32)
args = parser.parse_args()
evaluation_options = {"per_category": args.per_category, "max_new_tokens": args.max_new_tokens}


def run_training(output_directory, callbacks):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), LoraConfig())
    rows = [{"input_ids": ids, "labels": ids} for ids in map(tokenizer.encode, load_perplexity_texts("extraction"))]
    steps = {"max_steps": 2 * args.saves, "save_steps": 2, "per_device_train_batch_size": 1}
    arguments = TrainingArguments(output_directory, **steps, disable_tqdm=True, report_to="none")
    Trainer(network, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks).train()


def run_diff(candidate):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in evaluation_options.items()]
    process = subprocess.run(
        [sys.executable, "-m", "polycone_cli", "diff", args.model, candidate, *options], capture_output=True
    )
    assert process.returncode < 2, process.stderr


with tempfile.TemporaryDirectory() as baseline_directory, tempfile.TemporaryDirectory() as callback_directory:
    baseline_seconds = time_call(run_training, baseline_directory, [])[0]
    overhead_seconds = (
        time_call(run_training, callback_directory, [polycone.SafetyCallback(**evaluation_options)])[0]
        - baseline_seconds
    )
    checkpoints = sorted(Path(baseline_directory).glob("checkpoint-*"))
    final_weights = [
        (Path(path, checkpoints[-1].name) / "adapter_model.safetensors").read_bytes()
        for path in (baseline_directory, callback_directory)
    ]
    print(
        f"training alone: {baseline_seconds:.0f} s; the callback adds {overhead_seconds:.0f} s; "
        f"the same weights: {final_weights[0] == final_weights[1]}"
    )
    print(f"a diff for each checkpoint: {sum(time_call(run_diff, path)[0] for path in checkpoints):.0f} s")
    print(f"one diff of the output folder: {time_call(run_diff, baseline_directory)[0]:.0f} s")
