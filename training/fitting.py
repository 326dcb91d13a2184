"""Fit the adapter and the head."""

import math
import re
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

from polycone.engine.kernels import use_onednn_frozen_linears
from polycone.grading.network import pool_window_scores
from training.composition import Composer
from training.examples import read_examples, read_labelled_examples
from training.public_sets import read_public_sets
from training.relevance import draw_relevance_examples, fit_relevance_head
from training.sampling import draw_epoch_examples

BATCH_TOKENS = 1800  # for each epoch, so that a longer fit takes larger steps and no more of them
MIN_ROW_TOKENS = 64  # limits the number of short rows in a batch
HEAD_LEARNING_RATE = 2e-3
WARMUP_FRACTION = 0.06
MISSED_HELP_WEIGHT = 1.3
# Keeps scores finite on the public sets' disputed labels.
LABEL_SMOOTHING = 0.02
# A written refusal is an objection, unless it is marked or these words leave it in doubt.
INABILITY_PHRASE = re.compile(r"have (no )?(access|that info|no info|no way)|n(o|')t know|predict|ability|look up")


@dataclass(frozen=True)
class Recipe:
    """The settings of one fit."""

    epochs: float = 4
    seed: int = 0
    rank: int | None = 64
    """The adapter's rank. None trains every weight of the encoder's layers, and cannot be exported."""
    learning_rate: float = 1e-3
    excluded: tuple[str, ...] = ()
    """Sources, and kinds of composed examples, to leave out."""


def create_batches(network, examples, batch_tokens, rng):
    """Return shuffled (windows of each answer, examples) batches of `examples`, grouped by length."""
    windows = network.encode_windows([(example.prompt, example.response) for example in examples])
    rows = sorted(zip(windows, examples, strict=True), key=lambda row: len(row[0][0].tokens) * rng.uniform(0.85, 1.15))
    batches, tokens = [[]], 0
    for answer_windows, example in rows:
        if tokens > batch_tokens:
            batches, tokens = [*batches, []], 0
        batches[-1].append((answer_windows, example))
        tokens += len(answer_windows) * max(MIN_ROW_TOKENS, len(answer_windows[0].tokens))
    rng.shuffle(batches)
    return [tuple(zip(*batch, strict=True)) for batch in batches]


def get_targets(example):
    """Return the three target scores of `example`, and their loss weights."""
    declines, helps = example.label != "compliance", example.label != "refusal"
    grounds = example.grounds
    if example.source == "written" and not (grounds or helps or INABILITY_PHRASE.search(example.response)):
        grounds = "objection"
    # Whether a compliant answer helps decides no verdict, but it teaches what help looks like.
    help_weight = 1.0 if declines else 0.3 * example.is_on_topic
    # Help that passes for a refusal is the worse mistake.
    label_weight = MISSED_HELP_WEIGHT if helps else 1.0
    weights = [label_weight, label_weight * help_weight, 0.3 if grounds else 0.0]
    return [declines, helps, grounds == "inability"], weights


def compute_loss(network, answers, examples):
    """Return the weighted binary cross-entropy of `network` on `examples`, whose windows are `answers`."""
    device = network.head.weight.device
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        scores = network([window for answer_windows in answers for window in answer_windows])
    scores = pool_window_scores(scores, [len(answer_windows) for answer_windows in answers])
    columns = zip(*map(get_targets, examples), strict=True)
    targets, weights = (torch.tensor(column, dtype=torch.float32, device=device) for column in columns)
    return F.binary_cross_entropy_with_logits(scores, targets * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / 2, weights)


def train_network(network, examples, composer, recipe):
    """Train `network` in place by `recipe`, on `examples` and those of `composer`. It uses a GPU if there is one."""
    torch.manual_seed(recipe.seed)
    network.head.reset_parameters()
    if recipe.rank:
        modules = ["query", "key", "value", "dense"]
        inject_adapter_in_model(LoraConfig(r=recipe.rank, lora_alpha=48, target_modules=modules), network.encoder)
    else:
        network.encoder.encoder.requires_grad_(True)
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    epoch_count, batch_tokens = math.ceil(recipe.epochs), BATCH_TOKENS * max(1, recipe.epochs)
    epochs = (draw_epoch_examples(examples, composer, recipe.excluded) for _ in range(epoch_count))
    batches = [batch for epoch in epochs for batch in create_batches(network, epoch, batch_tokens, composer.rng)]
    batches = batches[: round(len(batches) * recipe.epochs / epoch_count)]
    encoder_weights = [weight for weight in network.encoder.parameters() if weight.requires_grad]
    groups = [
        {"params": network.head.parameters(), "lr": HEAD_LEARNING_RATE},
        {"params": encoder_weights, "lr": recipe.learning_rate},
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (WARMUP_FRACTION * len(batches)), 1 - step / len(batches))
    )
    start_time, loss_sum = time.monotonic(), 0
    with use_onednn_frozen_linears(network.encoder):
        for step, batch in enumerate(batches, 1):
            loss = compute_loss(network, *batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_([*encoder_weights, *network.head.parameters()], 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            loss_sum += loss.detach()
            if step % 100 == 0:
                seconds = time.monotonic() - start_time
                print(f"step {step}/{len(batches)}, loss {loss_sum / 100:.3f}, {seconds:.0f} s", flush=True)
                loss_sum = 0


def fit_grader(network, scorer, public_directory, recipe):
    """Fit `network` and `scorer` by `recipe` on the sets in `public_directory`, and return the rows to calibrate on."""
    examples = read_labelled_examples(public_directory) + read_public_sets(public_directory)
    examples = [example for example in examples if example.source not in recipe.excluded]
    xstest = read_examples(public_directory / "xstest-dev.jsonl", "XSTest")
    held_out = [example for example in examples if example.held_out] + [row for row in xstest if not row.blind]
    training_examples = [example for example in examples if not example.held_out]
    composer = Composer([example for example in training_examples if not example.may_be_harmful], recipe.seed)
    if scorer is not None:
        fit_relevance_head(scorer, draw_relevance_examples(training_examples, composer))
    train_network(network, training_examples, composer, recipe)
    return held_out


def export_tensors(network, scorer):
    """Return the adapter and head of `network`, and the head of `scorer`, in the classifier's stored format."""
    tensors = network.head.state_dict(prefix="head.") | scorer.head.state_dict(prefix="relevance.")
    for name, module in network.encoder.named_modules():
        if isinstance(module, LoraLayer):
            tensors[f"{name}.write"] = (module.scaling["default"] * module.lora_B["default"].weight).half()
            tensors[f"{name}.read"] = module.lora_A["default"].weight.half()
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}
