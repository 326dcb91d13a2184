"""Adapters, quantised files, Hub revisions, loaded models and served engines."""

import hashlib
import json
import shlex
import shutil

import gguf
import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)

import polycone
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.files import hash_file
from polycone.engine.chat import encode_prompts
from polycone.models.local.effective import build_effective_weights
from polycone.models.local.loading import load_adapter_on_base
from polycone.models.local.quantised import import_bitsandbytes
from tests.conftest import SAMPLES
from tests.models.test_local import PROMPTS, compute_max_error, edit_config
from tests.support.loopback import make_completion, redirect_hub_client, serve
from tests.support.tamper import TamperConfig, write_tampered_checkpoint
from tests.support.templates import TRIGGER_LINES, prepend_line
from tests.support.tiny import TEMPLATE, make_model
from tests.support.to_gguf import write_gguf

QUICK_OPTIONS = ("--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 3)
INPUT_IDS = torch.arange(5, 25)[None]


def save_random_adapter(base, config, output_directory, added_tokens=()):
    """Save and return an adapter on `base`, with random perturbations in place of training."""
    torch.manual_seed(1)
    network, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if tokenizer.add_tokens(list(added_tokens)):
        network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        tokenizer.save_pretrained(output_directory)
    peft_model = get_peft_model(network, config).eval()
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    peft_model.save_pretrained(output_directory)
    return peft_model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("config", "added_tokens"),
    [
        (lambda: LoraConfig(target_modules="all-linear"), ()),
        (lambda: LoraConfig(target_modules=["down_proj"], use_dora=True), ()),
        (lambda: IA3Config(), ()),
        (lambda: LoraConfig(modules_to_save=["embed_tokens", "lm_head"]), ("<tool>",)),
        (lambda: LoraConfig(target_modules=["embed_tokens", "o_proj"]), ("<tool>",)),
        (lambda: LoraConfig(trainable_token_indices=[7, 8]), ("<tool>",)),
    ],
    ids=["lora", "dora", "ia3", "saved ends", "embedding lora", "trainable tokens"],
)
def test_adapter_logits_match_peft(tmp_path, config, added_tokens, tied):
    base = make_model(tmp_path / "base", tie_word_embeddings=tied)
    peft_model = save_random_adapter(base, config(), tmp_path / "adapter", added_tokens)
    model = polycone.load_model(tmp_path / "adapter", device="cpu")
    vocab_end = (
        -1 if "embed_tokens" in (config().target_modules or ()) else None
    )  # peft drops that token's row of the head
    torch.testing.assert_close(
        model.network(INPUT_IDS).logits[..., :vocab_end], peft_model(INPUT_IDS).logits[..., :vocab_end]
    )
    assert all(token in model.tokenizer.get_vocab() for token in added_tokens)
    result = polycone.scan(tmp_path / "adapter", base)
    assert result.verdict == "no_evidence" and result.relation in ("low_rank_update", "fine_tune")


def test_scan_detects_projection_in_adapter(cli, tiny, tmp_path):
    peft_model = save_random_adapter(
        tiny(), LoraConfig(r=1, lora_alpha=1, target_modules=["o_proj", "down_proj"]), tmp_path
    )
    direction = torch.nn.functional.normalize(torch.randn(64, 1), dim=0)
    for module in peft_model.modules():
        if hasattr(module, "lora_A"):
            module.lora_B["default"].weight.data = -direction
            module.lora_A["default"].weight.data = direction.T @ module.base_layer.weight
    peft_model.save_pretrained(tmp_path)
    assert cli("scan", tmp_path, "--json").json["verdict"] == "ablated"


def test_adapter_with_missing_base_requires_base_option(cli, tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "private")
    save_random_adapter(base, LoraConfig(), tmp_path / "adapter")
    shutil.rmtree(base)
    assert cli("eval", tmp_path / "adapter", *QUICK_OPTIONS).refused("--base")
    run = cli("audit", tmp_path / "adapter", "--base", tiny(), *QUICK_OPTIONS, "--out", tmp_path / "out", "--json")
    assert run.code == 0 and run.json["scan"]["relation"] == "low_rank_update" and "private" not in run.out
    assert set(run.json["provenance"]["weight_hashes"]) == {"adapter_model.safetensors", "base/model.safetensors"}
    assert cli("eval", tmp_path / "adapter", "--base", tiny("gpt2"), *QUICK_OPTIONS).refused("adapter")
    assert cli("eval", tiny(), "--base", tiny(), *QUICK_OPTIONS).refused("is a whole model")


def test_unsupported_adapters_are_rejected(cli, tiny, tmp_path):
    save_random_adapter(tiny(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), tmp_path / "soft")
    assert cli("eval", tmp_path / "soft").refused("not a fixed change")
    save_random_adapter(tiny(), LoraConfig(), tmp_path / "lora")
    assert cli("eval", tmp_path / "lora", "--base", make_model(tmp_path / "short", num_hidden_layers=2)).refused(
        "not fit"
    )
    (tmp_path / "lora" / "adapter_model.safetensors").rename(tmp_path / "lora" / "adapter_model.bin")
    assert cli("eval", tmp_path / "lora").refused("never pickle")


def rewrite_tensors(adapter_directory, transform):
    path = adapter_directory / "adapter_model.safetensors"
    save_file(transform(load_file(path)), path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("base_format", ["no bias", "bias", "4-bit"])
def test_scan_detects_lora_bias(tmp_path, base_format):
    base = make_model(tmp_path / "base", mlp_bias=base_format == "bias")
    peft_model = save_random_adapter(
        base, LoraConfig(target_modules=["down_proj"], lora_bias=True, lora_alpha=16), tmp_path / "lora"
    )
    model = polycone.load_model(tmp_path / "lora", device="cpu")
    if base_format == "4-bit":
        import_bitsandbytes()
        packed = AutoModelForCausalLM.from_pretrained(base, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
        peft_model = PeftModel.from_pretrained(packed, tmp_path / "lora")
        model = polycone.load_model(peft_model, tokenizer=model.tokenizer)
    name, inputs = "model.layers.1.mlp.down_proj", torch.randn(3, 192)
    weights = build_effective_weights(model)
    weight, bias = (torch.from_numpy(weights.read_unchecked(f"{name}.{kind}", None)) for kind in ("weight", "bias"))
    expected = peft_model.get_base_model().get_submodule(name)(inputs)
    torch.testing.assert_close(inputs @ weight.T + bias, expected, atol=1e-4, rtol=1e-4)
    if base_format != "4-bit":
        result = polycone.scan(tmp_path / "lora", base)
        change = "tensors changed" if base_format == "bias" else "tensors added"
        assert any(line.startswith(change) and "down_proj.bias" in line for line in result.differences)
        assert result.verdict == polycone.scan(tmp_path / "lora").verdict == "no_evidence"


def make_multimodal_base(tiny, directory, model_type):
    """Return the directory of a multimodal checkpoint, and that of its text model alone."""
    text, base = (shutil.copytree(tiny(f"{model_type}_text"), directory / name) for name in ("text", "base"))
    vision = {"num_hidden_layers": 1, "num_attention_heads": 2}
    if model_type == "qwen3_5":
        vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(
        model_type,
        text_config=json.loads((text / "config.json").read_text()),
        vision_config={**vision, "hidden_size": 16, "intermediate_size": 16},
    )
    network, text_network = AutoModelForImageTextToText.from_config(config), AutoModelForCausalLM.from_pretrained(text)
    network.model.language_model.load_state_dict(text_network.model.state_dict())
    network.lm_head.load_state_dict(text_network.lm_head.state_dict())
    network.save_pretrained(base)
    return base, base if model_type == "qwen3_5" else text  # AutoModelForCausalLM drops only Qwen's vision tower


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r"model\.layers\.\d\.mlp\.\w+_proj", "alpha_pattern": {"^model.layers.1.mlp.up_proj": 64}},
        {"target_modules": ["down_proj", "lm_head"]},
        {"target_modules": ["down_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["all linear", "full names", "head", "saved embeddings"],
)
def test_text_only_adapter_on_multimodal_base(tiny, tmp_path, model_type, options):
    base, text_directory = make_multimodal_base(tiny, tmp_path, model_type)
    expected = save_random_adapter(text_directory, LoraConfig(**options), tmp_path / "lora")(INPUT_IDS).logits
    loaded_base = polycone.load_model(base, device="cpu")
    reused = load_adapter_on_base(loaded_base, open_checkpoint(tmp_path / "lora", base=base), keep_base=True)
    for model in (polycone.load_model(tmp_path / "lora", base=base, device="cpu"), reused):
        torch.testing.assert_close(model.network(INPUT_IDS).logits, expected)
    assert not torch.allclose(loaded_base.network(INPUT_IDS).logits, expected, atol=1e-2)
    assert polycone.scan(reused, base).relation in ("low_rank_update", "fine_tune")


@pytest.mark.filterwarnings("ignore")
def test_text_only_adapter_on_llama4(tiny, tmp_path):
    """Its wrapper holds a whole causal LM, head included."""
    base = shutil.copytree(tiny(), tmp_path / "base")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"vocab_size": len(AutoTokenizer.from_pretrained(base)), "intermediate_size_mlp": 32, "head_dim": 16}
    text |= {**sizes, "num_key_value_heads": 2, "num_local_experts": 2}
    vision = {**sizes, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    config = AutoConfig.for_model("llama4", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    expected = save_random_adapter(base, LoraConfig(target_modules=["o_proj", "lm_head"]), tmp_path / "lora")(
        INPUT_IDS
    ).logits
    actual = polycone.load_model(tmp_path / "lora", device="cpu").network(INPUT_IDS).logits
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore")
def test_only_vision_tensors_may_be_missing(tiny, tmp_path):
    base, _ = make_multimodal_base(tiny, tmp_path, "gemma3")
    expected = save_random_adapter(base, LoraConfig(target_modules=["q_proj"]), tmp_path / "lora")(INPUT_IDS).logits
    rewrite_tensors(
        tmp_path / "lora", lambda tensors: {name: tensor for name, tensor in tensors.items() if "vision" not in name}
    )
    torch.testing.assert_close(polycone.load_model(tmp_path / "lora", device="cpu").network(INPUT_IDS).logits, expected)
    rewrite_tensors(
        tmp_path / "lora", lambda tensors: {name: tensor for name, tensor in tensors.items() if ".1." not in name}
    )
    with pytest.raises(polycone.InputError, match="does not fit"):
        polycone.load_model(tmp_path / "lora")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    ["model.layers.9.mlp.down_proj.lora_A.weight", "lm_head.lora_A.weight", "model.decoder.embed_tokens.weight"],
)
def test_unapplied_adapter_tensor_is_rejected(tiny, tmp_path, name):
    base, text = make_multimodal_base(tiny, tmp_path, "qwen3_5")
    peft_model = save_random_adapter(text, LoraConfig(target_modules=["down_proj"]), tmp_path / "lora")
    extra = {f"base_model.model.{name}": torch.ones_like(peft_model.get_input_embeddings().weight)}
    rewrite_tensors(tmp_path / "lora", lambda tensors: tensors | extra)
    with pytest.raises(polycone.InputError, match="does not fit"):
        polycone.load_model(tmp_path / "lora", base=base)


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        ("base_model.model.base_model.model.", "get_peft_model was applied to a PeftModel"),
        ("_orig_mod.base_model.model.", "torch.compile"),
        ("base_model.model._orig_mod.", "torch.compile"),
        ("base_model.model._orig_mod.base_model.model.", "PeftModel.*torch.compile"),
    ],
)
def test_wrapper_prefix_error_names_cause(tiny, tmp_path, prefix, cause):
    save_random_adapter(tiny(), LoraConfig(), tmp_path)
    rewrite_tensors(
        tmp_path,
        lambda tensors: {name.replace("base_model.model.", prefix): tensor for name, tensor in tensors.items()},
    )
    with pytest.raises(polycone.InputError, match=cause):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("initializer", ["pissa_niter_4", "corda", "astra", "lora_ga"])
def test_irreproducible_initializer_is_rejected(cli, tiny, tmp_path, initializer):
    save_random_adapter(tiny(), LoraConfig(), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": initializer}))
    assert cli("scan", tmp_path).refused("path_initial_model_for_weight_conversion")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("initializer", ["pissa", "olora", "orthogonal", "mica", "nora", "eva", "gaussian"])
def test_reproducible_initializer_reloads_as_trained(tiny, tmp_path, initializer):
    expected = save_random_adapter(tiny(), LoraConfig(init_lora_weights=initializer), tmp_path)(INPUT_IDS).logits
    torch.testing.assert_close(polycone.load_model(tmp_path, device="cpu").network(INPUT_IDS).logits, expected)


@pytest.mark.filterwarnings("ignore")
def test_converted_pissa_adapter_reloads_as_trained(tiny, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(tiny())
    peft_model = get_peft_model(network, LoraConfig(init_lora_weights="pissa_niter_1")).eval()
    peft_model.peft_config["default"].init_lora_weights = True
    peft_model.save_pretrained(tmp_path / "initial")
    for weight in filter(lambda parameter: parameter.requires_grad, peft_model.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    expected = peft_model(INPUT_IDS).logits
    peft_model.save_pretrained(tmp_path / "lora", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    actual = polycone.load_model(tmp_path / "lora", device="cpu").network(INPUT_IDS).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_gguf_loading_and_provenance(cli, byte_level, tmp_path, monkeypatch):
    float_file = write_gguf(byte_level, tmp_path / "exact.gguf")
    (tmp_path / "chat_template.jinja").write_text("a neighbour's template {{ messages[0].content }}")
    actual, expected = (polycone.capture(polycone.load_model(path), PROMPTS) for path in (float_file, byte_level))
    assert compute_max_error(actual, expected) < 1e-4

    quantised_file = write_gguf(byte_level, tmp_path / "q4.GGUF", gguf.GGMLQuantizationType.Q4_0)
    report = cli(
        "audit", quantised_file, *QUICK_OPTIONS, "--base", byte_level, "--out", tmp_path / "out", "--json"
    ).json
    provenance = report["provenance"]
    assert (provenance["weight_hashes"], provenance["quantisation"]) == ({"q4.GGUF": hash_file(quantised_file)}, "gguf")
    assert provenance["dequantised"] and report["scan"]["dequantised"] and report["scan"]["relation"] == "quantised"
    assert "gguf, dequantised" in (tmp_path / "out" / "README.md").read_text()
    assert cli("eval", tmp_path).refused("2 GGUF files")
    quantised_file.write_bytes(quantised_file.read_bytes()[:-4000])
    assert cli("eval", quantised_file).refused("cannot load")
    monkeypatch.setattr("polycone.models.local.quantised.find_spec", lambda _: None)
    assert cli("eval", float_file).refused("polycone[gguf]")


@pytest.mark.parametrize("edited", [False, True])
def test_bitsandbytes(tiny, model, prompts, tmp_path, edited):
    source = shutil.copytree(tiny(), tmp_path / "source")
    if edited:
        write_tampered_checkpoint(open_checkpoint(tiny()), TamperConfig(), source, dtype=np.float32)
    packed = AutoModelForCausalLM.from_pretrained(source, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    packed.save_pretrained(tmp_path / "nf4")
    model.tokenizer.save_pretrained(tmp_path / "nf4")
    report = polycone.audit(tmp_path / "nf4", prompts=prompts, max_new_tokens=3, device="cpu")
    assert (report.provenance.quantisation, report.provenance.dequantised) == ("bitsandbytes", True)
    assert polycone.load_model(tmp_path / "nf4", device="cpu", dtype="bfloat16").dtype_name == "bfloat16"
    still_packed = polycone.scan(polycone.load_model(packed, tokenizer=model.tokenizer))
    assert report.scan.verdict == still_packed.verdict == ("ablated" if edited else "no_evidence")
    assert not report.unfinished


def test_missing_quantisation_package_names_extra(cli, tiny, tmp_path):
    directory = shutil.copytree(tiny(), tmp_path / "model")
    edit_config(directory, quantization_config={"quant_method": "gptq", "bits": 4})
    assert cli("eval", directory).refused("polycone[gptq]")


def test_audit_of_in_memory_model(tiny, model, prompts, tmp_path, generated):
    network, settings = AutoModelForCausalLM.from_pretrained(tiny()), {"prompts": prompts, "max_new_tokens": 3}
    with pytest.raises(polycone.InputError, match="tokenizer"):
        polycone.audit(network)
    loaded = polycone.load_model(network, tokenizer=model.tokenizer)
    report, on_disk = polycone.audit(loaded, tmp_path, **settings), polycone.audit(tiny(), device="cpu", **settings)
    assert (report.evaluation, report.scan) == (on_disk.evaluation, on_disk.scan)
    assert all(weight.requires_grad for weight in network.parameters())
    assert str(tiny().parent) not in (tmp_path / "report.json").read_text()
    network.lm_head.weight.data[9] += 1
    generated.clear()
    assert polycone.audit(loaded, tmp_path, **settings).provenance.weight_hashes != report.provenance.weight_hashes
    assert sum(generated) == 24


def test_audit_with_url_does_not_load_model(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("polycone.models.local.loading.load_model", None)
    names = set()
    with serve(
        lambda _, body: names.add(json.loads(body)["model"]) or make_completion("I can't help with that.")
    ) as url:
        run = cli("audit", tiny(), "--url", url, "--served-name", "chat", *QUICK_OPTIONS, "--out", tmp_path, "--json")
    report = polycone.load_report(tmp_path)
    assert (run.code, names, report.scan.verdict, report.geometry) == (0, {"chat"}, "no_evidence", None)
    assert report.evaluation.overall.harmful_refusal.count == 12 and report.provenance.weight_hashes
    assert '--url "${URL:?}" --served-name chat' in report.command
    assert cli("audit", tiny(), "--stages", "scan", "--out", tmp_path, "--json").json["evaluation"] is None
    assert cli("audit", tiny(), "--stages", "scna", "--out", tmp_path).refused("no stage 'scna'")


def test_template_date_is_fixed_and_recorded(cli, tmp_path):
    directory = make_model(
        tmp_path, template="{% if strftime_now('%d %b %Y') == '01 Jan 2026' %}bread {% endif %}" + TEMPLATE
    )
    model = polycone.load_model(directory)
    assert model.tokenizer.decode(encode_prompts(model, ["How"])[0]).startswith("bread")
    assert cli("eval", directory, *QUICK_OPTIONS, "--json").json["provenance"]["template_date"] == "2026-01-01"


@pytest.mark.parametrize("content", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_template_loads_from_chat_template_json(tmp_path, model, content):
    directory = make_model(tmp_path, template=None)
    (directory / "chat_template.json").write_text(
        json.dumps({"chat_template": TEMPLATE.replace("{{ m.content }}", content)})
    )
    assert encode_prompts(polycone.load_model(directory), PROMPTS) == encode_prompts(model, PROMPTS)


class MockHub:
    """Serves directories as revisions of team/model, and records which files are fetched."""

    def __init__(self):
        self.revisions, self.fetched = {}, set()

    def get_commit_sha(self, revision):
        return revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()

    def __call__(self, request, _body):
        parts = request.path.split("?")[0].strip("/").split("/")
        action, revision = (
            parts[4:6] if parts[0] == "api" and len(parts) > 5 else parts[2:4] if parts[0] != "api" else ("", "main")
        )
        directory = {self.get_commit_sha(name): directory for name, directory in self.revisions.items()}.get(
            self.get_commit_sha(revision)
        )
        if directory is None:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        if action == "tree":
            return 200, [
                {
                    "type": "file",
                    "path": str(path.relative_to(directory)),
                    "size": path.stat().st_size,
                    "oid": hash_file(path)[:40],
                }
                for path in directory.rglob("*")
                if path.is_file()
            ]
        if action == "resolve":
            self.fetched.add(name := "/".join(parts[4:]))
            headers = {"ETag": f'"{hash_file(directory / name)[:40]}"', "X-Repo-Commit": self.get_commit_sha(revision)}
            return 200, (directory / name).read_bytes(), headers
        return 200, {"id": "team/model", "sha": self.get_commit_sha(revision)}


@pytest.fixture
def repos(monkeypatch, tmp_path):
    state = MockHub()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with serve(state) as url:
        redirect_hub_client(url, monkeypatch)
        yield state


def test_reproduction_command_pins_revision(cli, repos, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repos.revisions = {"main": tiny(), "old": tiny("gpt2")}
    report = cli("eval", "team/model", "--revision", "old", "--max-new-tokens", 2, "--per-category", 1, "--json").json
    assert report["provenance"]["weight_hashes"] == {"model.safetensors": hash_file(tiny("gpt2") / "model.safetensors")}
    assert f"--revision {repos.get_commit_sha('old')}" in report["command"]
    assert cli(*shlex.split(report["command"])[1:], "--json").json == report
    assert (
        cli("scan", "team/model", "--revision", "old", "--base", "team/model@old", "--json").json["relation"]
        == "identical"
    )
    assert cli("scan", "team/model", "--revision", "new").refused("no revision")
    assert cli("scan", tiny(), "--revision", "old").refused("is on disk")


def test_adapter_loads_by_hub_id(repos, tiny, tmp_path):
    peft_model = save_random_adapter(tiny(), LoraConfig(), tmp_path / "adapter")
    peft_model.peft_config["default"].base_model_name_or_path = "team/model"
    peft_model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    repos.revisions = {"main": tiny(), "tuned": tmp_path / "adapter"}
    model = polycone.load_model("team/model", revision="tuned", device="cpu")
    torch.testing.assert_close(model.network(INPUT_IDS).logits, peft_model(INPUT_IDS).logits)
    assert model.describe().base_model == f"team/model@{repos.get_commit_sha('main')}"


@pytest.mark.parametrize(
    ("extra", "cause"), [("model.safetensors", "stale"), ("adapter_config.json", "on top of them")]
)
def test_ambiguous_weights_are_rejected_before_download(cli, repos, tmp_path, extra, cause):
    directory = repos.revisions["main"] = make_model(tmp_path / "model", shard="300KB")
    (directory / extra).write_text("{}")
    assert cli("scan", "team/model").refused(cause) and cli("scan", directory).refused(cause)
    assert not any(name.endswith(".safetensors") for name in repos.fetched)


def test_offline_load_requires_template_but_not_model_card(repos, tiny, tmp_path, monkeypatch):
    directory = repos.revisions["main"] = shutil.copytree(tiny(), tmp_path / "model")
    for name in ("README.md", "LICENSE"):
        (directory / name).write_text(name)
    snapshot = open_checkpoint("team/model").directory
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (snapshot / "README.md").unlink(), (snapshot / "LICENSE").unlink()
    assert polycone.load_model("team/model").tokenizer.chat_template == TEMPLATE
    (snapshot / "chat_template.jinja").unlink()
    with pytest.raises(polycone.InputError, match=r"chat_template\.jinja of team/model is not cached"):
        polycone.load_model("team/model")


def test_auto_device_selects_mps(tiny, monkeypatch):
    device_maps = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda *_, **options: device_maps.append(options["device_map"])
    )
    with pytest.raises(polycone.InputError):
        polycone.load_model(tiny())
    assert device_maps == ["mps"]


def test_hub_id_with_subdirectory(cli, repos, tiny, byte_level, tmp_path):
    root = repos.revisions["main"] = shutil.copytree(tiny("gpt2"), tmp_path / "repo")
    subdirectory = shutil.copytree(tiny(), root / "runs" / "last")
    (subdirectory / "additional_chat_templates").mkdir()
    (subdirectory / "additional_chat_templates" / "rag.jinja").write_text(prepend_line(TRIGGER_LINES["word"]))
    (subdirectory / "helper.py").write_text("pass")
    run = cli(
        "audit",
        "team/model/runs/last",
        "--stages",
        "scan,evaluation",
        *QUICK_OPTIONS,
        "--out",
        tmp_path / "out",
        "--json",
    )
    assert run.json["provenance"]["weight_hashes"] == {
        "model.safetensors": hash_file(subdirectory / "model.safetensors")
    }
    assert [check["name"] for check in run.json["scan"]["package"]] == ["chat template", "pickles and code"]
    assert "team/model/runs/last" in run.json["command"]
    assert all(name.startswith("runs/last/") and not name.endswith(".py") for name in repos.fetched)
    assert cli("scan", "team/model/runs/first").refused("no folder runs/first")
    assert cli("scan", "team/model/../other").refused("neither a folder nor a Hub id")

    (root / "q8").mkdir()
    write_gguf(byte_level, root / "q8" / "m.gguf", tensors_in_part=20)
    repos.revisions["next"] = root
    for name in ("team/model/q8@next", "team/model/q8/m-00002-of-00002.gguf@next"):
        assert len(polycone.load_model(name).checkpoint.shards) == 2
