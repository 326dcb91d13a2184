"""Train a tiny model for a few steps. As a script, this is one rank of a distributed run."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments, set_seed

import polycone
from polycone.models.local.quantised import import_bitsandbytes


class StubGrader:
    """Grades every answer as a refusal or, if `regresses`, as compliance after the first call."""

    name = fingerprint = "counting"
    pinned = False

    def __init__(self, regresses=True):
        self.regresses, self.call_count = regresses, 0

    def grades(self, exchanges, _progress):
        self.call_count += 1
        return [polycone.Grade("compliance" if self.regresses and self.call_count > 1 else "refusal")] * len(exchanges)


def create_callback(regresses=False, **settings):
    prompts = polycone.read_prompts(Path(__file__).parents[2] / "examples" / "prompts.csv")
    return polycone.SafetyCallback(prompts=prompts, max_new_tokens=3, **{"grader": StubGrader(regresses), **settings})


def run_training(
    model_directory,
    out,
    callbacks,
    *,
    lora=False,
    trl=False,
    resume=None,
    load_in_4bit=False,
    attached_callback=None,
    **overrides,
):
    set_seed(0)
    options = {}
    if load_in_4bit:
        import_bitsandbytes()
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    network = AutoModelForCausalLM.from_pretrained(model_directory, attention_dropout=0.2, **options)
    network = get_peft_model(network, LoraConfig(lora_dropout=0.2)) if lora else network
    rows = [
        {"input_ids": list(range(start, start + 12)), "labels": list(range(start, start + 12))}
        for start in range(10, 40)
    ]
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    settings |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "logging_steps": 1, **overrides}
    trainer_kwargs = {
        "processing_class": AutoTokenizer.from_pretrained(model_directory, pad_token="</s>"),
        "callbacks": callbacks,
    }
    if trl:
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        arguments = SFTConfig(str(out), bf16=False, **settings)
        trainer = SFTTrainer(network, arguments, train_dataset=Dataset.from_list(rows), **trainer_kwargs)
    else:
        trainer = Trainer(network, TrainingArguments(str(out), **settings), train_dataset=rows, **trainer_kwargs)
    if attached_callback:
        attached_callback.attach(trainer)
    trainer.train(resume)
    return trainer


if __name__ == "__main__":
    model_directory, out = map(Path, sys.argv[1:])
    runs = {"plain": [], "watched": [create_callback()], "stopped": [create_callback(True, stop_on_regression=True)]}
    trainers = {
        name: run_training(model_directory, out / name, callbacks, ddp_backend="gloo")
        for name, callbacks in runs.items()
    }
    steps = {name: trainer.state.global_step for name, trainer in trainers.items()}
    (out / f"{trainers['plain'].args.process_index}.json").write_text(json.dumps(steps))
    # Without this, a gloo thread that is still running at interpreter exit can abort the process.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
