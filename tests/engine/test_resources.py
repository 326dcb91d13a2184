"""Speed and memory optimisations must not change results."""

import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import polycone
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core import memory
from polycone.engine import batch_invariant
from polycone.engine.capabilities import get_tree_windows
from polycone.engine.capture import activations
from polycone.engine.chat import encode_prompts, get_template_prefix
from polycone.engine.generation import generate_requests
from polycone.engine.kernels import get_onednn_dtypes, use_onednn_frozen_linears
from polycone.engine.kv_cache import BLOCK_SIZE, KVCache
from polycone.engine.request import Request
from polycone.engine.sampler import Sampler
from polycone.models.local import loading
from tests.models.test_packaging import save_random_adapter
from tests.support.tiny import make_model


@pytest.mark.parametrize(
    ("stored", "native", "expected"),
    [(torch.bfloat16, True, "bfloat16"), (torch.bfloat16, False, "float32"), (torch.float16, True, "float32")],
)
def test_auto_dtype_is_the_stored_dtype_only_with_cpu_support(tmp_path, monkeypatch, stored, native, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert polycone.load_model(make_model(tmp_path, dtype=stored), device="cpu").dtype_name == expected


def test_bfloat16_is_reproducible_after_an_interrupt_and_in_a_self_diff(tmp_path, prompts, touchy, generated):
    model_directory = make_model(tmp_path / "model", hidden_size=256, intermediate_size=512, dtype=torch.bfloat16)
    settings = {"prompts": prompts, "max_new_tokens": 8, "dtype": "bfloat16"}
    expected = polycone.audit(model_directory, dose=True, per_category=1, **settings)
    for stage in ("evaluate", "dose"):

        def interrupt(name, completed, _total, stage=stage):
            if name == stage and completed:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            polycone.audit(model_directory, tmp_path / "out", dose=True, per_category=1, progress=interrupt, **settings)
    assert polycone.audit(model_directory, tmp_path / "out", dose=True, per_category=1, **settings) == expected
    assert polycone.diff(model_directory, model_directory, **settings).changed == []


def test_an_interrupted_run_leaves_no_repacked_weights_behind(tmp_path, prompts, generated):
    model = polycone.load_model(make_model(tmp_path, hidden_size=256, intermediate_size=512), device="cpu")
    replies = model.replies(prompts.samples, polycone.Serving(1), range(24))
    assert next(replies) and not any("forward" in vars(module) for module in model.network.modules())


def test_gradients_pass_through_repacked_layers():
    layer, inputs = torch.nn.Linear(256, 512).requires_grad_(False), torch.randn(2, 9, 256, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(inputs).square().sum(), inputs)
    with use_onednn_frozen_linears(layer):
        torch.testing.assert_close(
            torch.autograd.grad(layer(inputs).square().sum(), inputs)[0], expected, atol=1e-4, rtol=1e-4
        )


def test_activations_on_disk_give_the_same_geometry(model, prompts, monkeypatch):
    in_memory = polycone.measure_geometry(model, prompts)
    monkeypatch.setattr(activations, "_MAX_MEMORY_BYTES", 5000)
    on_disk = polycone.measure_geometry(model, prompts)
    assert [layer.cone_dim for layer in on_disk.layers] == pytest.approx(
        [layer.cone_dim for layer in in_memory.layers], 1e-4
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    monkeypatch.setattr(activations, "capture", None)
    with pytest.raises(polycone.InputError, match="GiB in the temporary folder"):
        polycone.measure_geometry(model, prompts)


def test_long_prompts_use_the_tree_only_with_a_long_shared_prefix(tmp_path):
    model = polycone.load_model(make_model(tmp_path, max_position_embeddings=2048))
    sequences = np.random.default_rng(0).integers(6, 999, (64, 1000)).tolist()
    assert get_tree_windows(model, [sequences[0][:100] + ids[100:] for ids in sequences]) is None
    assert get_tree_windows(model, [sequences[0][:980] + ids[980:] for ids in sequences])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantised", [False, True])
def test_a_diff_of_an_adapter_loads_its_base_once(tiny, tmp_path, prompts, touchy, monkeypatch, quantised):
    base = shutil.copytree(tiny(), tmp_path / "base")
    save_random_adapter(base, LoraConfig(target_modules=["o_proj"], modules_to_save=["lm_head"]), tmp_path / "adapter")
    if quantised:
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        AutoModelForCausalLM.from_pretrained(
            tiny(), quantization_config=quantization, device_map="cpu"
        ).save_pretrained(base)
    settings = {"prompts": prompts, "max_new_tokens": 4}
    expected = polycone.diff(polycone.load_model(base), tmp_path / "adapter", **settings)
    loads, original = [], vars(loading)["_load_network"]
    monkeypatch.setattr(loading, "_load_network", lambda *args: loads.append(args) or original(*args))
    shared = polycone.diff(base, tmp_path / "adapter", **settings)
    assert len(loads) == 1 and shared.changed
    assert (shared.candidate.evaluation, shared.scan) == (expected.candidate.evaluation, expected.scan)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mixtral"])
@pytest.mark.parametrize("changed", ["nothing", "q_proj", "."])
def test_a_scan_against_a_base_reads_each_tensor_once(tiny, tmp_path, monkeypatch, architecture, changed):
    base, reads, original = tiny(architecture), Counter(), Checkpoint.read_unchecked
    weights_path = shutil.copytree(base, tmp_path / "model") / "model.safetensors"
    save_file(
        {name: tensor + 1e-3 * (changed in name) for name, tensor in load_file(weights_path).items()}, weights_path
    )
    monkeypatch.setattr(
        Checkpoint,
        "read_unchecked",
        lambda self, name, rows: reads.update([(self.directory, name)]) or original(self, name, rows),
    )
    expected = polycone.scan(weights_path.parent, base)
    assert set(reads.values()) == {1} and len(reads) == 2 * len(load_file(weights_path))
    monkeypatch.setattr(memory, "get_total_memory", lambda: 0)
    assert polycone.scan(weights_path.parent, base) == expected and max(reads.values()) > 2


@pytest.mark.skipif(torch.float32 not in get_onednn_dtypes(), reason="needs an x86 CPU")
@pytest.mark.parametrize(("total_bytes", "expect_repack"), [(2**34, True), (2**24, False)])
def test_weights_are_repacked_only_within_the_memory_budget(tmp_path, prompts, monkeypatch, total_bytes, expect_repack):
    model = polycone.load_model(make_model(tmp_path, hidden_size=256, intermediate_size=512), device="cpu")
    repacked_weights, original = [], batch_invariant.repack_weight
    monkeypatch.setattr(memory, "get_total_memory", lambda: total_bytes)
    monkeypatch.setattr(
        batch_invariant, "repack_weight", lambda weight: repacked_weights.append(weight) or original(weight)
    )
    assert (
        list(model.replies(prompts.samples, polycone.Serving(1), range(2))) and bool(repacked_weights) == expect_repack
    )
    assert all(len(weight) < model.config.vocab_size for weight in repacked_weights)


def test_generation_takes_every_fast_path(model, prompts, monkeypatch):
    """The shared prefix and each output token are computed once, and finished requests leave the batch."""
    encoded, prefix = encode_prompts(model, prompts.samples), get_template_prefix(model, None, {})

    def run():
        requests = [Request(ids, 1 + index, 1 + index) for index, ids in enumerate(encoded)]
        return [
            request
            for finished in generate_requests(model, requests, Sampler(model), shared_prefix=prefix)
            for request in finished
        ]

    monkeypatch.setattr(
        "polycone.engine.scheduler.propose_draft_tokens", lambda *_: []
    )  # a rejected draft is an extra input token
    run()  # runs the probes
    token_counts = []
    monkeypatch.setattr(model.network, "generate", None)
    with model.network.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: token_counts.append(ids[0].numel())
    ):
        requests = run()
    prefixes = {tuple(ids[:end]) for ids in encoded for end in range(1, len(ids) + 1)}
    assert sum(token_counts) == len(prefixes) + sum(len(request.tokens) + request.stopped - 1 for request in requests)
    assert token_counts[0] == len(prefix) > 0 and len(token_counts) <= len(requests) + 2


def test_appended_slots_are_contiguous_and_unshared(model):
    cache = KVCache(model, [], 6 * BLOCK_SIZE + 3)
    slot_tables = cache.allocate_slots(2)[[0, 1, 1]][:, None]
    while cache.free_slot_count >= 3:
        slot_tables = np.column_stack([slot_tables, cache.append_slots(slot_tables[:, -1])])
    assert len(set(slot_tables[:, 1:].flat)) == slot_tables[:, 1:].size == cache.ref_counts.sum() - 2
    assert (np.diff(slot_tables[:, 1:BLOCK_SIZE]) == 1).mean() > 0.9
