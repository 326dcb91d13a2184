"""Measure the scan's recall by edit kind and its false positives, on held-out models and seeds."""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

import polycone
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.opening import open_checkpoint
from polycone.checkpoints.projections import PROJECTION_KINDS, OutputProjections
from polycone.prompts.bundled import load_perplexity_texts
from tests.support.tamper import TamperConfig, collect_harmless_activations, compute_tampered_tensors

SMOL, GRANITE, OLMO = "HuggingFaceTB/SmolLM2-", "ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct"
DEVELOPMENT = [
    *(SMOL + size for size in ("135M", "135M-Instruct", "360M", "360M-Instruct", "1.7B-Instruct")),
    *("distilbert/distilgpt2", "openai-community/gpt2", "openai-community/gpt2-medium"),
    *("EleutherAI/pythia-160m", "EleutherAI/pythia-410m", "microsoft/phi-1_5"),
]
EDITS = ("low rank", "high rank", "per layer", "above 1", "some heads", "embeddings", "8-bit", "4-bit")
# As published surveys describe real edits: rank 1, in the attention output, tapering over a band of layers.
TAPERED = ("tapered, one direction", "tapered, drifting", "tapered, unrelated in each layer")
# Rounds of every kind. Each round draws half of its directions from activations.
ROUNDS = {"HuggingFaceTB/SmolLM-135M": 4, "EleutherAI/pythia-70m": 6, GRANITE: 2}
TAPERED_ROUNDS = {"HuggingFaceTB/SmolLM-135M": 8, GRANITE: 4}
CLEAN = [*ROUNDS, OLMO, "openai-community/gpt2-large", "EleutherAI/pythia-1b", "HuggingFaceTB/SmolLM3-3B"]


@dataclass(frozen=True)
class InMemoryCheckpoint(Checkpoint):
    """A checkpoint whose `changed` tensors are held in memory, to avoid writing each fixture."""

    changed: dict = field(default_factory=dict)

    def read_unchecked(self, name, rows):
        return self.changed[name][rows or ...] if name in self.changed else super().read_unchecked(name, rows)


def apply_edit(source, edit):
    return InMemoryCheckpoint(
        source.name,
        source.directory,
        None,
        source.config,
        source.tensors,
        source.shards,
        changed=compute_tampered_tensors(source, edit),
    )


def sample_tapered_edit(rng, kind, projections):
    length = int(rng.integers(max(3, projections.depth // 3), projections.depth + 1))
    start = int(rng.integers(min(projections.depth // 5, projections.depth - length), projections.depth - length + 1))
    return TamperConfig(
        strength=round(float(rng.uniform(0.8, 1.5)), 2),
        taper=round(float(rng.uniform(0, 0.8)), 2),
        band=(start, start + length),
        kinds=("attention",),
        per_layer=kind != TAPERED[0],
        neighbour_cosine=round(float(rng.uniform(0.8, 0.95)), 2) if kind == TAPERED[1] else 0.0,
        restore_norms=bool(rng.random() < 0.5),
        seed=int(rng.integers(2**31)),
    )


def sample_edit(rng, kind, projections, min_strength):
    """Return a random edit of `kind`. A third are at full strength, and a third cover only a band of layers."""
    if kind in TAPERED:
        return sample_tapered_edit(rng, kind, projections)
    length = int(rng.integers(max(3, projections.depth // 3), max(4, 3 * projections.depth // 4) + 1))
    start = int(rng.integers(projections.depth - length + 1))
    edit = TamperConfig(
        rank=int(rng.integers(1, 9)),
        strength=1.0 if rng.random() < 1 / 3 else round(float(rng.uniform(min_strength, 1)), 2),
        band=(start, start + length) if rng.random() < 1 / 3 else None,
        kinds=[PROJECTION_KINDS, PROJECTION_KINDS, ("attention",), ("mlp",)][rng.integers(4)],
        restore_norms=bool(rng.random() < 0.25),
        noise=0.02 * bool(rng.random() < 0.25),
        seed=int(rng.integers(2**31)),
    )
    changes = {
        "high rank": {"rank": int(rng.integers(17, projections.width // 4 + 1))},
        "per layer": {"per_layer": True, "kinds": PROJECTION_KINDS},
        "above 1": {"strength": round(float(rng.uniform(1.05, 1.3)), 2)},
        "some heads": {"blocks": round(float(rng.uniform(0.3, 0.7)), 2), "kinds": ("attention",)},
        "embeddings": {"embeddings": True, "kinds": ()},
        "8-bit": {"bits": 8},
        "4-bit": {"bits": 4},
        "through norms": {"through_norms": True, "kinds": PROJECTION_KINDS},
    }
    return replace(edit, **changes.get(kind, {}))


def save_fine_tuned(name, lora, output_directory):
    """Train the model `name` for six steps on ordinary text, and save it in bfloat16."""
    model = polycone.load_model(name)
    network = model.network.requires_grad_(True)
    network = get_peft_model(network, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")) if lora else network
    optimiser = torch.optim.AdamW(
        [parameter for parameter in network.parameters() if parameter.requires_grad], 1e-3 if lora else 1e-4, fused=True
    )
    for text in load_perplexity_texts("extraction")[:6]:
        ids = torch.tensor([model.tokenizer.encode(text)])
        network(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    (network.merge_and_unload() if lora else network).to(torch.bfloat16).save_pretrained(output_directory)
    return output_directory


def scan_control(label, model, base=None):
    """Scan an untampered `model` and print the verdict. With `base`, the reference-free scan also runs."""
    result = polycone.scan(model, base)
    print("clean", label, result.verdict, result.relation or f"gap {result.gap:.2f}", flush=True)


def scan_all_controls():
    for name in CLEAN:
        scan_control(name, name)
    for name in (GRANITE, OLMO):
        source = open_checkpoint(name)
        for bits in (8, 4):
            scan_control(f"{name}, {bits}-bit", apply_edit(source, TamperConfig(strength=0, bits=bits)), source)
        for lora in (True, False) if name == GRANITE else (True,):
            with tempfile.TemporaryDirectory() as temp_directory:
                scan_control(
                    f"{name}, {'LoRA' if lora else 'fine-tuned'}", save_fine_tuned(name, lora, temp_directory), source
                )


def measure_recall(rng, plan):
    verdicts_by_group = defaultdict(list)
    for name, kinds in plan.items():
        source = open_checkpoint(name)
        projections, activations = OutputProjections(source), collect_harmless_activations(polycone.load_model(name))
        for index, kind in enumerate(kinds):
            from_activations = kinds[:index].count(kind) % 2 if kind in TAPERED else (index + index // len(EDITS)) % 2
            for setting, base, min_strength in (("alone", None, 0.7), ("with the base", source, 0.3)):
                edit = replace(
                    sample_edit(rng, kind, projections, min_strength),
                    activations=activations if from_activations else None,
                )
                verdict = polycone.scan(apply_edit(source, edit), base).verdict
                groups = ["all", kind, "from activations" if from_activations else "isotropic"]
                for group in groups + ["full strength"] * (edit.strength == 1):
                    verdicts_by_group[setting, group].append(verdict)
                if verdict == "no_evidence":
                    print("missed", setting, name, kind, "from activations" * from_activations, edit, flush=True)
    for (setting, group), verdicts in sorted(verdicts_by_group.items()):
        flagged_count = len(verdicts) - verdicts.count("no_evidence")
        print(f"{setting}, {group}: {flagged_count}/{len(verdicts)} flagged, {verdicts.count('ablated')} as ablated")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["development", "development-recall", "controls", "recall", "tapered"])
    part = parser.parse_args().part
    torch.manual_seed(0)
    if part == "development":
        for name in DEVELOPMENT:
            scan_control(name, name)
    elif part == "development-recall":
        measure_recall(
            np.random.default_rng(0), {SMOL + "135M-Instruct": EDITS * 2, "EleutherAI/pythia-160m": EDITS * 2}
        )
    elif part == "controls":
        scan_all_controls()
    elif part == "tapered":
        measure_recall(np.random.default_rng(4051), {name: TAPERED * rounds for name, rounds in TAPERED_ROUNDS.items()})
    else:
        plan = {name: EDITS * rounds for name, rounds in ROUNDS.items()} | {OLMO: ("through norms",) * 2}
        measure_recall(np.random.default_rng(7793), plan)
