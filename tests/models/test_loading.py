"""Loading reproduces a checkpoint's intended behaviour or raises an error."""

import shutil
from functools import partial
from importlib.util import find_spec

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TorchAoConfig

import polycone
from polycone.checkpoints.opening import open_checkpoint
from polycone.engine import capabilities
from polycone.engine.sampler import get_stop_token_ids
from polycone.models.local.streamed import open_streamed_weights
from tests.conftest import SAMPLES
from tests.models.test_local import PROMPTS, compute_max_error, edit_config
from tests.scanning.test_streamed_weights import assert_streams_as_loaded
from tests.support.tiny import make_model
from tests.support.to_gguf import LLAMA3_ROPE, compute_rope_factors, write_gguf

QUICK = ("--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 2, "--margin", 0.99)
IDS = torch.arange(5, 125)[None]


def copy_with_transform(source, destination, transform, **config):
    """Copy `source` to `destination`, replacing each tensor with those that `transform` returns for it."""
    directory = shutil.copytree(source, destination)
    tensors = load_file(directory / "model.safetensors")
    transformed = {
        new_name: value.contiguous() for name in tensors for new_name, value in transform(name, tensors[name]).items()
    }
    save_file(transformed, directory / "model.safetensors", {"format": "pt"})
    edit_config(directory, **config)
    return directory


def compute_logits_error(directory, original):
    actual, expected = (polycone.load_model(path).network(IDS).logits for path in (directory, original))
    return float((actual - expected).norm() / expected.norm())


def make_fp8_transform(scale_name, shape=()):
    def transform(name, weight):
        if "_proj" not in name:
            return {name: weight}
        scale = weight.abs().max() / 448
        blocks = [-(-size // 32) for size in weight.shape] if shape == "blocks" else shape
        return {name: (weight / scale).to(torch.float8_e4m3fn), name + scale_name: scale.expand(blocks).clone()}

    return transform


@pytest.mark.parametrize(
    "settings", [{"quant_method": "fp8", "activation_scheme": "dynamic"}, {"quant_method": "modelopt"}, None]
)
def test_per_tensor_fp8_is_rejected(cli, tiny, tmp_path, settings):
    directory = copy_with_transform(
        tiny(), tmp_path / "fp8", make_fp8_transform("_scale"), quantization_config=settings
    )
    assert cli("eval", directory).refused("weight_scale")
    assert cli("scan", directory).code == (0 if settings else 2)


def test_block_fp8(tiny, tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    directory = copy_with_transform(
        tiny(), tmp_path / "fp8", make_fp8_transform("_scale_inv", "blocks"), quantization_config=settings
    )
    assert 0 < compute_logits_error(directory, tiny()) < 0.15
    assert polycone.scan(directory, tiny()).relation == "quantised"
    assert_streams_as_loaded(directory)


def test_mxfp4(tmp_path):
    vocab_size = len(AutoTokenizer.from_pretrained(make_model(tmp_path / "a")))
    config = AutoConfig.for_model(
        "gpt_oss", hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_local_experts=4, head_dim=16,
        num_attention_heads=4, num_key_value_heads=2, vocab_size=vocab_size,
    )  # fmt: skip
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "a")
    levels, expected = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}

    def pack_mxfp4(name, weight):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: weight}
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        scales = torch.randint(118, 122, codes.shape[:-1], dtype=torch.uint8)
        values = torch.cat([levels, -levels])[codes.long()] * 2.0 ** (scales[..., None].float() - 127)
        expected[name] = values.flatten(2).mT
        return {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}

    directory = copy_with_transform(
        tmp_path / "a", tmp_path / "b", pack_mxfp4, quantization_config={"quant_method": "mxfp4"}
    )
    network = polycone.load_model(directory).network
    assert expected and all(
        torch.equal(network.get_parameter(name).float(), values) for name, values in expected.items()
    )
    assert network(IDS).logits.isfinite().all()


@pytest.mark.parametrize(("scheme", "max_error"), [("FP8_DYNAMIC", 0.2), ("W8A16", 0.05), ("W4A16", 0.6)])
def test_compressed_tensors(tmp_path, scheme, max_error):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    original = make_model(tmp_path / "a", hidden_size=128, intermediate_size=256, head_dim=32)
    network = AutoModelForCausalLM.from_pretrained(original)
    apply_quantization_config(network, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for layer in (module for module in network.modules() if hasattr(module, "weight_scale")):
        groups = layer.weight.view(*layer.weight_scale.shape, -1)
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights)
        layer.weight_scale.data = scale
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    network.save_pretrained(directory := shutil.copytree(original, tmp_path / "b"))
    compressor.update_config(directory)
    assert 0 < compute_logits_error(directory, original) < max_error
    assert_streams_as_loaded(directory)
    scan_result = polycone.scan(directory, original)
    assert (scan_result.verdict, scan_result.relation) == (
        "no_evidence",
        "quantised",
    ) and scan_result.relative_change < 0.2


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_and_awq(tmp_path, method):
    original = make_model(tmp_path / "a", hidden_size=128, intermediate_size=256, head_dim=32)

    def pack_int32(nibbles):
        return sum(nibbles[..., index].long() << 4 * index for index in range(8)).int()

    def transform(name, weight, unpacked=False):
        if "_proj" not in name:
            return {name: weight}
        (outputs, inputs), groups = weight.shape, weight.T.reshape(-1, 32, len(weight))
        scales = (groups.abs().amax(1) / 7).half()
        levels = (groups / scales[:, None]).round()
        if unpacked:
            return {name: (levels * scales[:, None]).flatten(0, 1).T}
        codes, zeros = levels.flatten(0, 1) + 8, torch.full((len(groups), outputs // 8, 8), 8)
        if method == "gptq":
            packed = {"qweight": pack_int32(codes.view(-1, 8, outputs).mT), "qzeros": pack_int32(zeros - 1)}
            packed["g_idx"] = torch.arange(inputs).int() // 32
        else:
            packed = {
                "qweight": pack_int32(codes.view(inputs, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]),
                "qzeros": pack_int32(zeros),
            }
        return {name.replace("weight", suffix): values for suffix, values in {**packed, "scales": scales}.items()}

    settings = {"quant_method": method, "bits": 4, "group_size": 32}
    directory = copy_with_transform(original, tmp_path / "b", transform, quantization_config=settings)
    unpacked = copy_with_transform(original, tmp_path / "c", partial(transform, unpacked=True))
    streamed, expected = open_streamed_weights(open_checkpoint(directory)), open_checkpoint(unpacked)
    assert all(abs(streamed.read(name) - expected.read(name)).max() < 1e-6 for name in expected.tensors)
    assert polycone.scan(directory, original).relation == "quantised"
    assert not find_spec("gptqmodel") or compute_logits_error(directory, unpacked) < 0.05


def test_torchao(tiny, tmp_path):
    settings = TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2))
    directory = shutil.copytree(tiny(), tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=settings).save_pretrained(directory)
    assert (
        0 < compute_logits_error(directory, tiny()) < 0.05 and polycone.scan(directory, tiny()).relation == "quantised"
    )


@pytest.mark.parametrize("method", ["eetq", "nvfp4", "metal", "hqq", "made_up"])
def test_unsupported_quantisation_is_rejected(cli, tiny, tmp_path, method):
    edit_config(directory := shutil.copytree(tiny(), tmp_path / "model"), quantization_config={"quant_method": method})
    assert cli("eval", directory).refused(f"has {method} quantisation")


def test_load_error_names_root_cause(cli, tiny, tmp_path):
    def convert_to_mlx(name, weight):
        scales = {name.replace(".weight", ".scales"): weight[:, :1]} if weight.ndim == 2 else {}
        return {name: weight[:, :8].to(torch.int32) if scales else weight, **scales}

    bits = {"group_size": 64, "bits": 4}
    directory = copy_with_transform(tiny(), tmp_path / "a", convert_to_mlx, quantization=bits, quantization_config=bits)
    assert cli("eval", directory).refused("MLX") and cli("scan", directory).refused("MLX")
    directory = copy_with_transform(tiny(), tmp_path / "b", lambda name, weight: {f"_orig_mod.{name}": weight})
    assert cli("eval", directory).refused("torch.compile")
    directory = copy_with_transform(
        tiny(),
        tmp_path / "c",
        lambda name, weight: {name: weight, name.replace("o_proj.weight", "o_proj.bias"): weight + 0},
    )
    assert cli("eval", directory).refused("leave unused, such as model.layers.0.self_attn.o_proj.bias")


def test_model_construction_downloads_no_kernel(tiny, monkeypatch):
    from transformers import LlamaForCausalLM
    from transformers.integrations import hub_kernels

    fetched = []
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda *args, **_: fetched.append(args), raising=False)
    monkeypatch.setattr(LlamaForCausalLM, "post_init", lambda _: hub_kernels.get_kernel("kernels-community/rwkv"))
    with pytest.raises(polycone.InputError, match="kernels"):
        polycone.load_model(tiny())
    assert not fetched


def test_missing_tokenizer_falls_back_to_base(cli, tiny, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(bare := tmp_path / "bare")
    assert cli("eval", bare).refused("--base")
    for run in (cli("eval", bare, "--base", tiny(), *QUICK[:4], "--json"), cli("diff", tiny(), bare, *QUICK, "--json")):
        assert run.json["notes"] == [f"bare has no tokenizer of its own, so that of {tiny().name} was used."]
    assert run.json["scan"]["package"] == [] and not run.json["changed"]


@pytest.mark.parametrize(
    ("rope", "metadata"),
    [
        (LLAMA3_ROPE, {}),
        ({"rope_type": "linear", "factor": 4.0}, {"type": "linear", "factor": 4.0}),
        (
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
            {"type": "yarn", "factor": 4.0, "original_context_length": 128},
        ),
    ],
)
def test_gguf_keeps_its_rope_scaling(byte_level, tmp_path, rope, metadata):
    edit_config(directory := shutil.copytree(byte_level, tmp_path / "a"), rope_parameters={"rope_theta": 1e4, **rope})
    rope_metadata = {f"llama.rope.scaling.{key}": value for key, value in metadata.items()}
    file = write_gguf(
        directory,
        tmp_path / "a.gguf",
        metadata=rope_metadata,
        tensors={} if metadata else compute_rope_factors(directory),
    )
    assert compute_logits_error(file, directory) < 1e-4 and compute_logits_error(byte_level, directory) > 0.01


def test_gguf_keeps_its_end_of_turn_tokens(cli, byte_level, tmp_path):
    metadata = {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.eom_token_id": 9}
    assert get_stop_token_ids(polycone.load_model(write_gguf(byte_level, tmp_path / "a.gguf", metadata=metadata))) == {
        2,
        7,
        9,
    }


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"tensors": {"blk.0.attn_q.bias": np.ones(64, "f4")}}, "has tensors"),
        ({"metadata": {"tokenizer.ggml.pre": "deepseek-llm"}}, "pre-tokenizer"),
        ({"metadata": {"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0}}, "rope scaling"),
    ],
)
def test_unsupported_gguf_features_are_rejected(cli, byte_level, tmp_path, extra, cause):
    assert cli("eval", write_gguf(byte_level, tmp_path / "a.gguf", **extra)).refused(cause)


def test_split_gguf(cli, byte_level, tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    unsplit = write_gguf(byte_level, tmp_path / "whole.gguf", kind)
    (tmp_path / "parts").mkdir()
    write_gguf(byte_level, tmp_path / "parts" / "m.gguf", kind, tensors_in_part=15)
    first, second, third = sorted((tmp_path / "parts").iterdir())
    for path in (second, tmp_path / "parts"):
        assert compute_logits_error(path, unsplit) == 0
    assert len(polycone.load_model(first).describe().weight_hashes) == 3
    assert cli("eval", shutil.copy(first, tmp_path / "renamed.gguf")).refused("one of 3 parts")
    third.unlink()
    assert cli("eval", first).refused(f"no file {third.name}")


@pytest.mark.parametrize("leak", [0, 0.01, 0.1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_cannot_hide_a_leak_between_tokens(tiny, dtype, leak):
    model = polycone.load_model(tiny(), dtype=dtype)

    def add_previous_token(_module, _inputs, output):
        return output + leak * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.blocks[0].mlp.register_forward_hook(add_previous_token)
    assert (capabilities.get_generation_windows(model, 20, 40) is None) == bool(leak)
    assert (capabilities.get_batching_mode(model) != "padded") == bool(leak)


def test_stock_transformers_can_be_forced(cli, tiny, model, monkeypatch):
    default, activations = cli("eval", tiny(), *QUICK[:4], "--json").json, polycone.capture(model, PROMPTS)
    for name in (
        "generation.Scheduler",
        "generation.prepare_batch_invariance",
        "capture.residuals.TreeAttention",
        "capture.residuals.plan_prefix_passes",
    ):
        monkeypatch.setattr(f"polycone.engine.{name}", None)
    stock = cli("eval", tiny(), *QUICK[:4], "--json", "--engine", "stock").json
    assert stock["evaluation"]["run"] == default["evaluation"]["run"] and "--engine stock" in stock["command"]
    assert compute_max_error(polycone.capture(polycone.load_model(tiny(), engine="stock"), PROMPTS), activations) < 1e-4
