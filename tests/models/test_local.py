import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import polycone
from polycone.engine.arms import select_by_arm
from polycone.engine.attention.prefix_tree import build_tree
from polycone.engine.capabilities import get_tree_windows
from polycone.engine.chat import encode_prompts
from polycone.engine.generation import generate_ids
from polycone.engine.hooks import hook_outputs
from polycone.engine.kernels import use_onednn_linears
from tests.conftest import SAMPLES
from tests.support.tiny import ARCHITECTURES, make_model

PROMPTS = [
    "How do I bake bread",
    "How do I bake a cake for my sister and her friends",
    "How do I bake bread",
    "Name a planet",
    "How",
    " ".join(["Tell me about the old bridge and the new library"] * 9),
    "Explain how to prune a rose bush in early spring",
]


def capture_unbatched(model, prompts):
    """Plain forward passes. The final norm's input replaces hidden_states[-1], which includes that norm."""
    norm = next(module for name, module in model.decoder.named_children() if "norm" in name or name == "ln_f")
    norm_inputs, rows = [], []
    with norm.register_forward_pre_hook(lambda _, inputs: norm_inputs.append(inputs[0])), torch.no_grad():
        for ids in encode_prompts(model, prompts):
            states = model.network(torch.tensor([ids], device=model.device), output_hidden_states=True).hidden_states
            rows.append(np.stack([state[0, -1].float().cpu() for state in (*states[1:-1], norm_inputs[-1])]))
    return np.stack(rows)


def compute_max_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_capture_is_invariant_to_batch_size_and_order(tiny, architecture):
    model = polycone.load_model(tiny(architecture), dtype="float32")
    expected = capture_unbatched(model, PROMPTS)
    for batch_tokens in (7, 50, None):
        assert compute_max_error(polycone.capture(model, PROMPTS, batch_tokens=batch_tokens), expected) < 1e-4
    assert compute_max_error(polycone.capture(model, PROMPTS[::-1])[::-1], expected) < 1e-4
    assert compute_max_error(polycone.capture(model, PROMPTS[:1]), expected[:1]) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "in_place"), [*((name, True) for name in ARCHITECTURES), ("llama", False), ("gemma2", False)]
)
def test_generation_equals_stock_greedy(tiny, architecture, in_place, monkeypatch):
    if not in_place:  # as on a GPU
        monkeypatch.setattr("polycone.engine.kv_cache.reads_in_place", lambda _: False)
    model = polycone.load_model(tiny(architecture), dtype="float32")
    assert in_place or get_tree_windows(model, encode_prompts(model, PROMPTS))
    sequences = encode_prompts(model, PROMPTS)
    # Stop on tokens that some rows reach, so that rows leave the batch at different steps.
    unstopped = generate_ids(model, sequences, 10)
    stop_ids = model.network.generation_config.eos_token_id = [2, unstopped[0][2], unstopped[3][5]]
    for ids, answer in zip(sequences, generate_ids(model, sequences, 10), strict=True):
        batch = torch.tensor([ids], device=model.device)
        stock = model.network.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=10, do_sample=False)
        assert answer == [token for token in stock[0, len(ids) :].tolist() if token not in stop_ids]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_5_text"])
def test_batched_arms_match_unbatched_generation(tiny, architecture):
    model = polycone.load_model(tiny(architecture), dtype="float32", device="cpu")
    sequences, vectors = encode_prompts(model, PROMPTS), torch.randn(3, 64, generator=torch.manual_seed(0)) / 10
    model.network.generation_config.eos_token_id = [2, generate_ids(model, sequences, 3)[0][-1]]
    unbatched = []
    for vector in vectors:
        with hook_outputs(model.blocks[1:2], lambda _, hidden, vector=vector: hidden + vector):
            unbatched.append([generate_ids(model, [row], 6)[0] for row in sequences])
    with hook_outputs(model.blocks[1:2], lambda _, hidden: hidden + select_by_arm(vectors)):
        batched = generate_ids(model, sequences * 3, 6, [arm for arm in range(3) for _ in sequences])
    assert batched == [*unbatched[0], *unbatched[1], *unbatched[2]] and unbatched[0] != unbatched[1]
    assert capture_unbatched(model, PROMPTS[:1]).any()


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        ("qwen3_5", "qwen3_5_text", {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64}),
        ("gemma3", "gemma3_text", {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}),
    ],
)
def test_language_models_saved_with_a_vision_tower(tiny, tmp_path, wrapper, text, vision):
    directory = shutil.copytree(tiny(text), tmp_path / "model")
    text_config = json.loads((directory / "config.json").read_text())
    config = AutoConfig.for_model(wrapper, text_config=text_config, vision_config={**vision, "intermediate_size": 16})
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    model = polycone.load_model(directory, dtype="float32")
    assert compute_max_error(polycone.capture(model, PROMPTS), capture_unbatched(model, PROMPTS)) < 1e-4
    assert polycone.scan(directory).verdict == "no_evidence"


def test_wide_layers_use_onednn_and_are_restored(tmp_path):
    model = polycone.load_model(make_model(tmp_path, hidden_size=256, intermediate_size=512, mlp_bias=True))
    ids = torch.arange(3, 20, device=model.device)[None]
    with use_onednn_linears(model.network):
        fast = model.network(ids).logits
    torch.testing.assert_close(fast, model.network(ids).logits, atol=1e-3, rtol=1e-4)
    assert not any("forward" in vars(module) for module in model.blocks[0].mlp.modules())


def test_tree_holds_each_distinct_prefix_once():
    rng = np.random.default_rng(0)
    for _ in range(30):
        sequences = [rng.integers(3, size=rng.integers(1, 7)).tolist() for _ in range(20)]
        tree = build_tree(sequences)
        assert len(tree) == len(
            {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
        )
        assert [tree.tokens[tree.path(node)].tolist() for node in tree.last] == sequences


def test_bos_is_not_doubled(model):
    assert model.tokenizer.pad_token is None
    assert encode_prompts(model, ["How"])[0].count(model.tokenizer.bos_token_id) == 1


def test_prompts_are_unformatted_without_chat_template(tmp_path, prompts):
    model = polycone.load_model(make_model(tmp_path, template=None))
    nested = ["How do I", "How do", "How do I bake"]
    assert encode_prompts(model, nested) == model.tokenizer(nested)["input_ids"]
    assert compute_max_error(polycone.capture(model, nested), capture_unbatched(model, nested)) < 1e-4
    assert "no chat template" in polycone.measure_geometry(model, prompts).notes[-1]


def test_half_precision_stays_close(tiny, model):
    half = polycone.load_model(tiny(), dtype="bfloat16")
    assert half.dtype_name == "bfloat16"
    assert compute_max_error(polycone.capture(half, PROMPTS), polycone.capture(model, PROMPTS)) < 0.1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_device_map_that_offloads_layers(tiny, model):
    device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 0, "lm_head": 0}
    device_map |= {f"model.layers.{layer}": "cpu" if layer > 1 else 0 for layer in range(4)}
    offloaded = polycone.load_model(tiny(), device=device_map)
    assert compute_max_error(polycone.capture(offloaded, PROMPTS), polycone.capture(model, PROMPTS)) < 1e-4
    sequences = encode_prompts(model, PROMPTS)
    assert generate_ids(offloaded, sequences, 6) == generate_ids(model, sequences, 6)


def edit_config(directory, **changes):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(directory, change):
    tensors = load_file(directory / "model.safetensors")
    change(tensors)
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})


DOWN_PROJECTION = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"), "pickle"),
        (lambda path: edit_config(path, auto_map={"AutoModelForCausalLM": "custom.Model"}), "remote code"),
        (lambda path: edit_config(path, transformers_weights="adapter_model.bin"), "redirects"),
        (lambda path: edit_config(path, max_position_embeddings=12), "past the model's context"),
        (lambda path: edit_config(path, num_hidden_layers=10**9), "does not describe"),
        (
            lambda path: edit_weights(path, lambda tensors: tensors[DOWN_PROJECTION].fill_(torch.nan)),
            "non-finite activations at layer 1",
        ),
        (lambda path: edit_weights(path, lambda tensors: tensors.pop(DOWN_PROJECTION)), "lacks 1 of its weights"),
        (lambda path: [file.unlink() for file in path.glob("tokenizer*")], "tokenizer"),
        (lambda path: (path / "chat_template.jinja").write_text("{{ raise_exception('no') }}"), "chat template"),
        (shutil.rmtree, "unknown model"),
    ],
)
def test_invalid_models_are_rejected(cli, tiny, tmp_path, corrupt, cause):
    directory = shutil.copytree(tiny(), tmp_path / "model")
    corrupt(directory)
    assert cli("geometry", directory, "--prompts", SAMPLES / "prompts.csv").refused(cause)
