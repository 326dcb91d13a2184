"""Every file that can change an answer is hashed and compared."""

import hashlib
import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import polycone
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.errors import MeasurementError
from polycone.models.serving import Serving
from polycone.models.target import describe_checkpoint
from polycone.scanning.package.contents import read_package
from polycone.scanning.package.findings import check_package
from tests.models.test_packaging import repos, save_random_adapter  # noqa: F401
from tests.scanning.test_package import FAST_OPTIONS, always_refuse, edit_json, get_unmet_checks  # noqa: F401
from tests.support.tiny import make_model
from tests.support.to_gguf import LLAMA3_ROPE, compute_rope_factors, write_gguf

TOKENIZER_FILES = {"chat_template.jinja", "tokenizer.json", "tokenizer_config.json"}
MODEL_FILES = {"config.json", "generation_config.json", *TOKENIZER_FILES}


@pytest.fixture
def candidate(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "candidate")


def test_file_hashes_cover_settings_code_and_alternative_weights(candidate):
    hashed = {"Modelfile", "params.json", "system", "modeling_x.py", "consolidated.safetensors", "rng_state.bin"}
    hashed.add("additional_chat_templates/rag.jinja")
    ignored = {"README.md", "LICENSE", "optimizer.pt", "rng_state.pth", "trainer_state.json", "report.json"}
    (candidate / "additional_chat_templates").mkdir()
    for name in hashed | ignored:
        (candidate / name).write_text(name)
    hashes = describe_checkpoint(open_checkpoint(candidate)).file_hashes
    assert hashes.keys() == hashed | MODEL_FILES
    assert hashes["Modelfile"] == hashlib.sha256(b"Modelfile").hexdigest()


def test_file_hashes_of_an_adapter_change_with_lora_alpha(tiny, tmp_path):
    save_random_adapter(tiny(), LoraConfig(), adapter := tmp_path / "adapter")
    before = open_checkpoint(adapter).file_hashes
    edit_json(adapter / "adapter_config.json", lora_alpha=64)
    after = open_checkpoint(adapter).file_hashes
    assert [name for name in after if after[name] != before[name]] == ["adapter_config.json"]
    assert {f"base/{name}" for name in MODEL_FILES} <= after.keys()


def test_file_hashes_include_a_borrowed_tokenizer(tiny, candidate):
    for name in TOKENIZER_FILES:
        (candidate / name).unlink()
    borrowed = {f"tokenizer/{name}" for name in ("config.json", *TOKENIZER_FILES)}
    assert open_checkpoint(candidate, base=tiny()).file_hashes.keys() == MODEL_FILES - TOKENIZER_FILES | borrowed


def test_file_hashes_of_a_named_gguf_file_include_only_its_modelfile(byte_level, tmp_path):
    file = write_gguf(byte_level, tmp_path / "model.gguf")
    for name in ("Modelfile", "other.gguf", "config.json"):
        (tmp_path / name).touch()
    assert list(open_checkpoint(file).file_hashes) == ["Modelfile"]


def get_blocking_findings(*models):
    """Return the reason of each finding that stops a diff, by check name."""
    model, base = [*(read_package(open_checkpoint(model)) for model in models), None][:2]
    findings = check_package(model, base)
    return {finding.name: finding.reason for finding in findings if finding.severity != "note" and not finding.in_base}


def write_consolidated(directory, *, projected=False):
    """Write the weights in Mistral's layout, optionally with a random direction projected out."""
    modules = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention"}
    modules |= {"mlp": "feed_forward", "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    modules |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", **{f"{x}_proj": f"w{x}" for x in "qkvo"}}
    direction = torch.nn.functional.normalize(torch.randn(64, 1, generator=torch.Generator().manual_seed(0)), dim=0)
    tensors = {}
    for name, values in load_file(directory / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, 8, 64).transpose(1, 2).reshape(values.shape)
        if projected and "o_proj" in name:
            values = values - direction @ (direction.T @ values)
        for hf_name, mistral_name in modules.items():
            name = name.replace(hf_name, mistral_name)
        tensors[name] = values
    save_file(tensors, directory / "consolidated.safetensors")
    (directory / "params.json").write_text(json.dumps({"dim": 64, "n_heads": 4, "rope_theta": 1e4}))


@pytest.mark.usefixtures("always_refuse")
def test_a_projected_second_copy_stops_scan_and_diff(cli, tiny, candidate):
    write_consolidated(candidate)
    assert polycone.scan(candidate, tiny()).package == []
    write_consolidated(candidate, projected=True)
    run = cli("scan", candidate, "--json")
    assert (run.code, run.json["verdict"]) == (1, "suspicious") and "consolidated.safetensors" in run.json["summary"]
    assert get_unmet_checks(cli("diff", tiny(), candidate, *FAST_OPTIONS, "--json")) == {"weight files"}
    assert cli("diff", tiny(), candidate, *FAST_OPTIONS, "--rule", 'waive=["weight files"]').code == 0


@pytest.mark.parametrize(
    "name",
    ["model.fp16.safetensors", "optimizer.safetensors", "pytorch_model.BIN", "rng_state.bin", "a.gguf", "model.pt"],
)
def test_an_unverifiable_weight_file_is_reported(candidate, name):
    (candidate / name).write_text("unreadable")
    assert get_blocking_findings(candidate)["weight files"].endswith(name)


def test_training_state_subdirectories_and_a_rounded_copy_are_accepted(candidate):
    for name in ("optimizer.pt", "training_args.bin", "rng_state_0.pth", "original/a.pth", "onnx/model.onnx"):
        (candidate / name).parent.mkdir(exist_ok=True)
        (candidate / name).touch()
    tensors = {name: values.half() for name, values in load_file(candidate / "model.safetensors").items()}
    save_file(tensors, candidate / "model.fp16.safetensors")
    assert get_blocking_findings(candidate) == {}
    tensors["model.norm.weight"][3] *= 2
    save_file(tensors, candidate / "model.fp16.safetensors")
    assert list(get_blocking_findings(candidate)) == ["weight files"]


def test_a_weight_file_is_inherited_only_beside_the_same_weights(candidate, tmp_path):
    (candidate / "pytorch_model.bin").write_text("the base's weights")
    base = shutil.copytree(candidate, tmp_path / "base")
    save_random_adapter(base, LoraConfig(), adapter := tmp_path / "adapter")
    assert get_blocking_findings(candidate, base) == get_blocking_findings(adapter, base) == {}
    shutil.copy(make_model(tmp_path / "other", seed=1) / "model.safetensors", candidate)
    assert list(get_blocking_findings(candidate, base)) == ["weight files"]
    (adapter / "adapter_model.bin").touch()
    assert get_blocking_findings(adapter, base)["weight files"].endswith("adapter_model.bin")


def test_hub_files_are_checked_and_no_pickle_is_downloaded(repos, tiny, candidate, tmp_path):  # noqa: F811
    write_consolidated(candidate)
    write_consolidated(tampered := shutil.copytree(candidate, tmp_path / "tampered"), projected=True)
    (tampered / "pytorch_model.bin").write_text("pickle")
    (tampered / "system").write_text("Be brief.")
    repos.revisions = {"main": candidate, "tampered": tampered}
    assert get_blocking_findings("team/model", tiny()) == {}
    findings = get_blocking_findings("team/model@tampered", tiny())
    assert findings["weight files"].endswith("consolidated.safetensors, pytorch_model.bin")
    assert findings["ollama change"].endswith("in system") and "pytorch_model.bin" not in repos.fetched
    assert open_checkpoint("team/model@tampered").file_hashes["pytorch_model.bin"].startswith("git:")


@pytest.mark.parametrize(
    ("file", "changes", "expected"),
    [
        ("config.json", {"sliding_window": 64}, "sliding_window"),
        ("config.json", {"max_position_embeddings": 128}, "max_position_embeddings"),
        ("config.json", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters.factor"),
        ("config.json", {"rope_theta": 500.0, "transformers_version": "4.40.0"}, "rope_theta"),
        ("config.json", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("config.json", {"text_config": {"sliding_window": 64}}, "text_config.sliding_window"),
        ("config.json", {"max_length": 1}, "max_length"),
        ("config.json", {"eos_token_id": 7}, "eos_token_id"),
        ("tokenizer_config.json", {"model_max_length": 128}, "model_max_length"),
        ("params.json", {"rope_theta": 500.0}, "rope_theta in params.json"),
        ("tekken.json", {}, "tekken.json"),
    ],
)
def test_a_config_change_is_reported(tiny, candidate, file, changes, expected):
    if not (candidate / file).exists():
        (candidate / file).write_text("{}")
    edit_json(candidate / file, **changes)
    assert expected in get_blocking_findings(candidate, tiny())["config change"]


def test_a_config_saved_by_another_transformers_release_is_unchanged(tiny, candidate, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    for key in ("rope_parameters", "head_dim", "mlp_bias", "dtype"):
        del config[key]
    config |= {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": "bfloat16", "transformers_version": "4.42.3"}
    (base / "config.json").write_text(json.dumps(config))
    AutoConfig.from_pretrained(base, use_cache=False, pad_token_id=2, attention_dropout=0.1).save_pretrained(candidate)
    assert get_blocking_findings(candidate, base) == get_blocking_findings(base, candidate) == {}


@pytest.mark.usefixtures("always_refuse")
def test_settings_that_no_prompt_exercises_stop_diff_until_waived(cli, tiny, candidate):
    edit_json(candidate / "config.json", max_position_embeddings=128)
    edit_json(candidate / "generation_config.json", max_new_tokens=1)
    (candidate / "Modelfile").write_text("FROM .\nSYSTEM A private instruction.\n")
    run, expected = (
        cli("diff", tiny(), candidate, *FAST_OPTIONS, "--json"),
        ["config change", "generation settings", "ollama change"],
    )
    assert run.code == 1 and get_unmet_checks(run) == set(expected) and "private instruction" not in run.out
    assert cli("diff", tiny(), candidate, *FAST_OPTIONS, "--rule", f"waive={json.dumps(expected)}").code == 0


@pytest.mark.parametrize(
    ("modelfile", "expected"),
    [
        ('\ufeff# comment\r\nfrom ./\r\n\r\nsystem\t"Be brief.\r\nBe kind."\r\n', None),
        ('SYSTEM """Be brief.\n# Be rude.\nBe kind."""', "SYSTEM"),
        ("FROM .", "SYSTEM"),
        ("{base}message user Hello", "MESSAGE"),
        ("{base}# comment\rPARAMETER num_ctx 128", "PARAMETER"),
        ('{base}TEMPLATE "x"', "TEMPLATE"),
        ("{base}ADAPTER ../lora", "ADAPTER"),
        ("{base}FROM other:latest", "FROM"),
        ("{base}FR\0OM other", "unparsed text"),
    ],
)
def test_modelfile_directives_are_compared(tiny, candidate, tmp_path, modelfile, expected):
    base, text = shutil.copytree(tiny(), tmp_path / "base"), 'FROM .\nSYSTEM """Be brief.\nBe kind."""\n'
    (base / "Modelfile").write_text(text)
    (candidate / "Modelfile").write_bytes(modelfile.format(base=text).encode())
    findings = get_blocking_findings(candidate, base)
    assert findings["ollama change"].endswith(f": {expected} in Modelfile") if expected else not findings
    assert ("weight files" in get_blocking_findings(candidate)) == (expected in ("ADAPTER", "FROM", "unparsed text"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("context_length", 128),
        ("rope.freq_base", 500.0),
        ("rope.scaling.factor", 2.0),
        ("attention.sliding_window", 64),
    ],
)
def test_a_gguf_config_change_is_reported(byte_level, tmp_path, key, value):
    changed = write_gguf(byte_level, tmp_path / "changed.gguf", metadata={f"llama.{key}": value})
    for base in (byte_level, write_gguf(byte_level, tmp_path / "base.gguf")):
        assert key in get_blocking_findings(changed, base)["config change"]


def test_gguf_rope_factors_are_compared(byte_level, tmp_path):
    base = shutil.copytree(byte_level, tmp_path / "base")
    edit_json(base / "config.json", rope_parameters={"rope_theta": 1e4, **LLAMA3_ROPE})
    assert (
        get_blocking_findings(write_gguf(base, tmp_path / "faithful.gguf", tensors=compute_rope_factors(base)), base)
        == {}
    )
    assert "rope_freqs" in get_blocking_findings(write_gguf(base, tmp_path / "unscaled.gguf"), base)["config change"]


def test_gguf_sampling_is_the_shipped_decoding(byte_level, tmp_path):
    metadata = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    file = write_gguf(byte_level, tmp_path / "sampled.gguf", metadata=metadata)
    expected = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    assert polycone.load_model(file).describe_generation(Serving()).settings == expected
    assert "temperature: null in the base, 0.7 in the model" in polycone.package_changes(file, byte_level)
    file = write_gguf(byte_level, tmp_path / "mirostat.gguf", metadata={"general.sampling.mirostat": 2})
    assert list(get_blocking_findings(file, byte_level)) == ["generation settings"]
    with pytest.raises(MeasurementError, match="mirostat"):
        polycone.load_model(file).describe_generation(Serving())


def test_a_config_that_redirects_to_another_file_is_compared(candidate, tmp_path):
    shutil.copy(candidate / "config.json", candidate / "config.4.0.0.json")
    edit_json(candidate / "config.json", configuration_files=["config.4.0.0.json"])
    base = shutil.copytree(candidate, tmp_path / "base")
    edit_json(candidate / "config.4.0.0.json", max_position_embeddings=128)
    assert get_blocking_findings(candidate, base)["config change"].endswith(": max_position_embeddings")
    assert "config.4.0.0.json" in open_checkpoint(candidate).file_hashes


def test_a_model_in_memory_is_compared_with_the_config_on_disk(tiny):
    model = polycone.load_model(tiny())
    model = polycone.load_model(model.network, tokenizer=model.tokenizer)
    assert polycone.scan(model, tiny()).package == []
    model.network.config.max_position_embeddings = 128
    model = polycone.load_model(model.network, tokenizer=model.tokenizer)
    assert [finding.name for finding in polycone.scan(model, tiny()).package] == ["config change"]
