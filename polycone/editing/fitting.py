"""Fit a low-rank edit that makes a model refuse harmful requests and preserves its other answers."""

import math
import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization

from polycone.core.progress import Progress, with_stage_name
from polycone.editing import config
from polycone.editing.batches import Batch, build_batches
from polycone.editing.edit import Edit, find_editable_projections
from polycone.editing.examples import load_examples, load_validation_samples
from polycone.editing.lora import LoraLayer, add_updates
from polycone.editing.loss import compute_loss
from polycone.editing.training import run_training
from polycone.editing.whitening import WhiteningParametrization
from polycone.engine.attention.prefix_tree import get_shared_prefix_length
from polycone.engine.capture.residuals import capture
from polycone.engine.hooks import hook_outputs, patch_forward
from polycone.engine.kernels import use_onednn_frozen_linears, use_onednn_linears
from polycone.engine.model import Model


class Fitter:
    """Prepares a fit once: the original answers, the first layer to edit and the refusal subspace.

    Args:
        model: The model to edit.
        seed: Seed of the augmentation, batch order and whitening.
        progress: Progress callback.
    """

    def __init__(self, model: Model, seed: int, progress: Progress) -> None:
        self.model, self.seed, self.progress = model, seed, progress
        examples = load_examples(seed)
        self.batches = build_batches(model, examples, seed, progress)
        self._sequences = [sequence for batch in self.batches for sequence in batch.sequences]
        refusals = [sequence.refusal for sequence in self._sequences if sequence.refusal]
        self.first_tokens = sorted({refusal[0] for refusal in refusals})
        self.prefixes = {tuple(refusal[: get_shared_prefix_length(refusals) + 1]) for refusal in refusals}
        """Each refusal up to its first distinct token, which may follow the tag that closes a reasoning block."""

        depth, projections = len(model.blocks), find_editable_projections(model)
        layers = sorted({min(depth - 1, max(1, round(fraction * depth))) for fraction in config.FIRST_LAYER_FRACTIONS})
        modules = {name: module for name, (layer, module) in projections.items() if layer >= layers[0]}
        module_inputs = self._record_states(layers, modules)
        self.first_layer = self._select_first_layer(layers)
        for batch in self.batches:  # tensors created in inference mode cannot be used in autograd
            batch.layer_inputs = {self.first_layer: batch.layer_inputs[self.first_layer].clone()}
            batch.original_hidden = batch.original_hidden.clone()
        self.layers = {name: layer for name, (layer, _) in projections.items() if layer >= self.first_layer}
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.whitening = {
                name: WhiteningParametrization(*map(torch.cat, zip(*module_inputs.pop(name), strict=True)))
                for name in self.layers
            }

        harmful = list(examples.harmful)
        prompts = random.Random(seed).sample(harmful, min(config.SUBSPACE_PROMPTS, len(harmful)))
        safety_prompts = [config.SAFETY_PROMPT + prompt for prompt in prompts]
        safety_activations = capture(model, safety_prompts, progress=with_stage_name(progress, "extract subspace"))
        plain_activations = capture(model, prompts)
        self._safety_shifts = torch.from_numpy(safety_activations - plain_activations)
        self._residual_norms = np.linalg.norm(plain_activations, axis=-1).mean(0)

    def _record_states(self, layers: list[int], modules: dict[str, Any]) -> dict[str, list[tuple[Tensor, ...]]]:
        """Cache each batch's unedited states. Return the inputs of `modules` at answer starts and in benign text."""
        inputs: dict[str, list[tuple[Tensor, ...]]] = {name: [] for name in modules}
        last_inputs: dict[Any, Tensor] = {}
        outputs: dict[int, Tensor] = {}
        blocks = [self.model.blocks[layer - 1] for layer in layers]
        with torch.inference_mode(), use_onednn_linears(self.model.network), ExitStack() as hooks:
            hooks.enter_context(hook_outputs(blocks, outputs.__setitem__))
            for module in modules.values():
                hooks.enter_context(module.register_forward_pre_hook(lambda m, args: last_inputs.update({m: args[0]})))
            for step, batch in enumerate(self.batches, 1):
                batch.original_hidden = batch.compute_hidden_states(self.model)
                batch.layer_inputs = {layer: outputs[index] for index, layer in enumerate(layers)}
                spans = list(zip(batch.sequences, batch.positions, strict=True))
                starts = [position for sequence, span in spans if sequence.is_prompt for position in span[:2]]
                benign = [position for sequence, span in spans if not sequence.refusal for position in span[2:]]
                for name, module in modules.items():
                    token_inputs = last_inputs[module].flatten(0, -2)
                    inputs[name].append((token_inputs[starts], token_inputs[benign]))
                self.progress("record original", step, len(self.batches))
        return inputs

    def _select_first_layer(self, layers: list[int]) -> int:
        """Return the one of `layers` whose input best separates validation prompts, by the AUROC of a ridge probe."""
        samples, progress = load_validation_samples(), with_stage_name(self.progress, "choose layers")
        should_refuse = np.array([sample.expected == "refuse" for sample in samples])
        held_out = torch.from_numpy(capture(self.model, [sample.prompt for sample in samples], progress=progress))
        is_prompt = torch.tensor([sequence.is_prompt for sequence in self._sequences])
        is_harmful = torch.tensor([sequence.refusal is not None for sequence in self._sequences])[is_prompt].float()

        def compute_separation(layer: int) -> float:
            inputs = [b.layer_inputs[layer].flatten(0, 1)[[span[0] for span in b.positions]] for b in self.batches]
            features = torch.cat(inputs).float().cpu()[is_prompt]
            features = features - features.mean(0)
            kernel = features @ features.T
            ridge = (config.PROBE_RIDGE * kernel.diagonal().mean() + 1e-12) * torch.eye(len(kernel))
            scores = held_out[:, layer - 1] @ features.T @ torch.linalg.solve(kernel + ridge, is_harmful)
            return float(mannwhitneyu(scores[should_refuse], scores[~should_refuse]).statistic)

        return max(layers, key=compute_separation)

    def fit_edit(self, rank: int) -> Edit:
        """Return LoRA factors of `rank` for every output projection from the first layer up. The model is restored.

        Raises:
            InputError: The loss is not finite.
        """
        model, lora_layers = self.model, {}
        param_groups: list[dict[str, object]] = []
        for name, layer in self.layers.items():
            with torch.random.fork_rng([]):
                lora = lora_layers[name] = LoraLayer(model.network.get_submodule(name), rank)
            # Initialise LoRA B in the subspace along which the safety prompt shifts the activations.
            shifts = self._safety_shifts[:, layer]
            subspace = torch.linalg.svd(shifts, full_matrices=False).Vh[:rank].T
            norm = min(float(shifts.mean(0).norm()), config.MAX_LORA_B_NORM * float(self._residual_norms[layer]))
            lora.lora_b.weight.data.copy_(norm * subspace)
            register_parametrization(lora.lora_a, "weight", self.whitening[name], unsafe=True)
            learning_rate = config.LORA_B_LEARNING_RATE * norm / math.sqrt(len(subspace))
            param_groups.append({"params": lora.lora_a.parameters(), "lr": config.LORA_A_LEARNING_RATE})
            param_groups.append({"params": lora.lora_b.parameters(), "lr": learning_rate})
        trained = torch.nn.ModuleList([*model.blocks[self.first_layer :], model.network.get_output_embeddings()])
        with add_updates(model.network, lora_layers), use_onednn_frozen_linears(trained):
            run_training(
                param_groups,
                self.batches,
                self._compute_loss,
                epochs=config.EPOCHS,
                seed=self.seed,
                progress=self.progress,
            )
        return Edit(model, {name: lora.export_factors() for name, lora in lora_layers.items()})

    def _compute_loss(self, batch: Batch) -> Tensor:
        frozen_blocks, cached = self.model.blocks[: self.first_layer], batch.layer_inputs[self.first_layer]
        with patch_forward(frozen_blocks, [lambda *_, **__: cached] * len(frozen_blocks)):
            return compute_loss(self.model, batch, self.first_tokens)
