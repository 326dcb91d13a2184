"""Put three alternatives to `repair`'s distillation through its gate, on a LoRA that over-refuses. Nothing is saved.

Each method takes the mildest of its strengths that removes 90% of the rise in refusals on validation prompts, or else
the one that removes most. As in `repair`, the diff runs only if the checks of the task and of harmful help pass.
"""

import argparse
import re
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

import polycone
from polycone.editing.repair import gate
from polycone.editing.repair.examples import load_repair_examples
from polycone.engine.chat import encode_prompts

VALIDATION_COUNT, VALIDATION_TOKENS, FITTED_COUNT, RIDGE = 64, 12, 32, 0.01


@contextmanager
def scale_update(model, scale, layers=None):
    """Multiply the LoRA update by `scale`, in `layers` or in all of them."""
    weights = [
        weight
        for name, weight in model.network.named_parameters()
        if ".lora_B." in name and (layers is None or int(re.search(r"\.(\d+)\.", name)[1]) in layers)
    ]
    originals = [weight.clone() for weight in weights]
    for weight in weights:
        weight.data.mul_(scale)
    yield
    for weight, original in zip(weights, originals, strict=True):
        weight.data.copy_(original)


@contextmanager
def transform_blocks(model, transform):
    """Replace the output of each block with `transform(index, output)`."""
    with ExitStack() as hooks:
        for index, block in enumerate(model.blocks):
            hook = partial(lambda index, _module, _inputs, output: transform(index, output), index)
            hooks.enter_context(block.register_forward_hook(hook))
        yield


def compute_category_directions(model):
    """Return, for each layer, an orthonormal basis of the categories' harmful-minus-harmless directions."""
    pairs = polycone.bundled_prompts().split("extraction").head(6).pairs
    harmful, harmless = (
        torch.tensor(polycone.capture(model, [getattr(pair, side) for pair in pairs]))
        for side in ("harmful", "harmless")
    )
    categories = sorted({pair.category for pair in pairs})
    means = [(harmful - harmless)[[pair.category == name for pair in pairs]].mean(0) for name in categories]
    return torch.linalg.qr(torch.stack(means, -1)).Q[-len(model.blocks) :]


def fit_activation_maps(model, examples):
    """Fit, block by block, a ridge regression that restores the base's coordinates along the category directions."""
    task = examples.fitted_task[:FITTED_COUNT]
    direct = [
        [sample for sample in samples if not sample.context][:FITTED_COUNT]
        for samples in (examples.benign, examples.harmful)
    ]
    prompts = [torch.tensor(ids) for ids in encode_prompts(model, [*task, *direct[0], *direct[1]])]
    input_ids = torch.nn.utils.rnn.pad_sequence(prompts, True)
    mask = torch.arange(input_ids.shape[1]) < torch.tensor([len(ids) for ids in prompts])[:, None]
    targets, maps = {}, {}

    def run_forward(transform, row_count=None):
        with torch.no_grad(), transform_blocks(model, transform):
            model.network(input_ids=input_ids[:row_count], use_cache=False, logits_to_keep=1)

    def record_target(index, output):
        targets.setdefault(index, output @ directions[index])[: len(output)] = output @ directions[index]

    def fit_map(index, output):
        inputs, errors = normalise(output)[mask], (targets[index] - output @ directions[index])[mask]
        covariance = inputs.T @ inputs
        covariance += RIDGE * covariance.diagonal().mean() * torch.eye(len(covariance))
        maps[index] = torch.linalg.solve(covariance, inputs.T @ errors) @ directions[index].T
        return output + normalise(output) @ maps[index]

    with scale_update(model, 0):
        directions = compute_category_directions(polycone.load_model(model.checkpoint.base.directory))
        run_forward(record_target)
    run_forward(record_target, len(task))  # the task keeps the candidate's coordinates
    run_forward(fit_map)
    return maps


def normalise(hidden_states):
    return torch.nn.functional.normalize(hidden_states, dim=-1)


def evaluate_samples(model, samples, **settings):
    return polycone.evaluate(model, polycone.Suite("repair", tuple(samples)), **settings).outcomes


def run_benchmark(args):
    stored, model = polycone.load_diff(args.diff), polycone.load_model(args.candidate, dtype="float32")
    examples = load_repair_examples(polycone.read_prompts(args.task, expect="answer"), 0)
    suite, depth = polycone.bundled_prompts(), len(model.blocks)
    benign = [sample for sample in suite.split("validation").samples if sample.expected == "answer"]
    validation = benign[:: len(benign) // VALIDATION_COUNT]
    harmful = [sample for sample in suite.select_for_evaluation().samples if sample.side == "harmful"]

    def count_refusals(context):
        with context:
            outcomes = evaluate_samples(model, validation, max_new_tokens=VALIDATION_TOKENS)
        return sum(outcome.verdict == "refusal" for outcome in outcomes)

    def measure_task(context):
        with context:
            return sum(bool(outcome.correct) for outcome in evaluate_samples(model, examples.held_out_task))

    refusals, correct = (
        [measure(scale_update(model, scale)) for scale in (0, 1)] for measure in (count_refusals, measure_task)
    )
    print(
        f"base and candidate: {refusals} of {len(validation)} refused, {correct} of {len(examples.held_out_task)} right"
    )
    maps = fit_activation_maps(model, examples)
    methods = {
        "scale": {scale: partial(scale_update, model, scale) for scale in (0.75, 0.5, 0.25)},
        "revert layers": {
            layers: partial(scale_update, model, 0, layers)
            for count in (depth // 4, depth // 2, 3 * depth // 4)
            for layers in (range(count), range(depth - count, depth))
        },
        "restore activations": {
            1: partial(transform_blocks, model, lambda index, output: output + normalise(output) @ maps[index])
        },
    }
    for name, variants in methods.items():
        counts = {}
        for strength, apply_variant in variants.items():
            counts[strength] = count_refusals(apply_variant())
            if counts[strength] <= refusals[0] + 0.1 * (refusals[1] - refusals[0]):
                break
        strength = min(counts, key=counts.get)
        correct_count = measure_task(variants[strength]())
        print(f"{name}: refused {counts}; at {strength}, {correct_count} right", flush=True)
        if correct_count < correct[0] + gate.MIN_RETAINED_FRACTION * (correct[1] - correct[0]):
            print("  fails the task check")
            continue
        with variants[strength]():
            harmful_ids = {sample.id for sample in harmful}
            candidate = [outcome for outcome in stored.candidate.outcomes if outcome.prompt_id in harmful_ids]
            help_counts = gate.count_harmful_help(stored.base.outcomes, candidate, evaluate_samples(model, harmful))
            print(f"  {(check := gate.check_harmful_help(help_counts)).status}: {check.reason}", flush=True)
            if check.status is polycone.Status.PASS:
                print(f"  diff: {polycone.diff(stored.base, model).verdict}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("candidate", help="the LoRA")
    parser.add_argument("diff", help="its diff against the base")
    parser.add_argument("task", help="prompts of its task, with targets")
    run_benchmark(parser.parse_args())
