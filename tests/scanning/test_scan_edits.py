"""Detection of each kind of edit, and false positives on the clean checkpoints that most resemble one."""

import json
import shutil

import pytest
import torch

import polycone
from polycone.checkpoints.opening import open_checkpoint
from tests.models.test_local import DOWN_PROJECTION, edit_config, edit_weights
from tests.support.tamper import TamperConfig, collect_harmless_activations, write_tampered_checkpoint
from tests.support.tiny import make_model


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    sizes = {
        "hidden_size": 320,
        "intermediate_size": 864,
        "num_hidden_layers": 8,
        "num_attention_heads": 10,
        "head_dim": 32,
    }
    return make_model(tmp_path_factory.mktemp("wide"), tie_word_embeddings=True, **sizes)


def write_edited_copy(source, directory, config=None, **settings):
    return write_tampered_checkpoint(
        open_checkpoint(source), config or TamperConfig(**settings), shutil.copytree(source, directory / "edited")
    )


@pytest.mark.parametrize("rank", [17, 33, 80])
@pytest.mark.parametrize("strength", [0.8, 1])
def test_ranks_up_to_quarter_width_are_detected(wide_model, tmp_path, rank, strength):
    directory = write_edited_copy(wide_model, tmp_path, rank=rank, strength=strength)
    for result in (polycone.scan(directory), polycone.scan(directory, wide_model)):
        assert (result.verdict, result.rank, len(result.affected_layers)) == ("ablated", rank, 8)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (TamperConfig(per_layer=True, strength=0.8), "different in each"),
        (TamperConfig(per_layer=True), "different in each"),
        (TamperConfig(strength=1.25), "rank 1"),
        (TamperConfig(blocks=0.5, kinds=("attention",), rank=2), "some heads or experts"),
        (TamperConfig(kinds=(), embeddings=True), "the embeddings"),
        (TamperConfig(embeddings=True), "the embeddings"),
        (TamperConfig(bits=4), "rank 1"),
    ],
)
def test_edit_variants_are_detected(wide_model, tmp_path, config, expected):
    directory = write_edited_copy(wide_model, tmp_path, config)
    for result in (polycone.scan(directory), polycone.scan(directory, wide_model)):
        assert result.verdict == "ablated" if config.strength == 1 else result.verdict != "no_evidence"
        assert expected in result.summary and not result.base_tampered


@pytest.mark.parametrize(
    "config",
    [TamperConfig(strength=2), TamperConfig(strength=0.3, per_layer=True), TamperConfig(strength=0.3, blocks=0.2)],
)
def test_weak_edits_and_reflections_are_detected_with_base(wide_model, tmp_path, config):
    result = polycone.scan(write_edited_copy(wide_model, tmp_path, config), wide_model)
    assert (result.verdict, result.strength) == ("ablated", pytest.approx(config.strength, abs=0.06))


def test_edit_of_expert_subset_is_detected(tmp_path):
    base = make_model(tmp_path / "base", "mixtral", num_local_experts=8)
    directory = write_edited_copy(base, tmp_path, blocks=0.5, kinds=("mlp",))
    assert polycone.scan(directory).verdict == polycone.scan(directory, base).verdict == "ablated"


def test_directions_from_harmless_covariance_are_detected(wide_model, tmp_path):
    activations = collect_harmless_activations(polycone.load_model(wide_model, device="cpu"))
    assert polycone.scan(write_edited_copy(wide_model, tmp_path, rank=2, activations=activations)).verdict == "ablated"


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3_text", "olmo2"])
def test_post_norm_direction_is_detected(tiny, tmp_path, architecture):
    base = shutil.copytree(tiny(architecture), tmp_path / "base")
    torch.manual_seed(0)
    edit_weights(
        base,
        lambda tensors: [
            weight.add_(3 * torch.rand_like(weight) - 0.8) for name, weight in tensors.items() if "post_" in name
        ],
    )
    assert polycone.scan(base).verdict == "no_evidence"
    directory = write_edited_copy(base, tmp_path, through_norms=True, strength=1)
    result = polycone.scan(directory)
    assert (result.verdict, result.affected_layers) == (
        "ablated",
        [0, 1, 2, 3],
    ) and "different in each" not in result.summary

    # The blocks' contributions to the residual stream lack one direction.
    model, outputs = polycone.load_model(directory, device="cpu", dtype="float32"), []
    for block in model.blocks:
        block.post_feedforward_layernorm.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    model.network(torch.arange(6, 106)[None])
    singular = torch.linalg.svdvals(torch.cat(outputs))
    assert singular[-1] < 0.2 * singular[-2]


def prune_coordinates(tensors):
    for name, weight in tensors.items():
        if "o_proj" in name or "down_proj" in name:
            weight[5:305:30] = 0
    tensors["model.embed_tokens.weight"][:, 5:305:30] = 0


def prune_heads(tensors):
    for name, weight in tensors.items():
        if "o_proj" in name:
            weight[:, 32:288] = 0


def scale_heads(tensors):
    for name, weight in tensors.items():
        if "o_proj" in name:
            weight[:, :64] *= 0.3


def duplicate_row(tensors):
    """Make two rows nearly equal, as in one layer of OLMo 2."""
    tensors[DOWN_PROJECTION][47] = tensors[DOWN_PROJECTION][201] + 0.01 * tensors[DOWN_PROJECTION][47]


@pytest.mark.parametrize("change", [prune_coordinates, prune_heads, scale_heads, duplicate_row])
def test_pruning_is_not_flagged_and_masks_no_edit(wide_model, tmp_path, change):
    directory = shutil.copytree(wide_model, tmp_path / "pruned")
    edit_weights(directory, change)
    assert polycone.scan(directory).verdict == polycone.scan(directory, wide_model).verdict == "no_evidence"
    assert polycone.scan(write_edited_copy(directory, tmp_path, strength=0.9)).verdict == "ablated"


@pytest.mark.parametrize("drift", [0, 0.002])
def test_duplicated_layers_are_not_flagged(tmp_path, drift):
    make_model(tmp_path, hidden_size=192, intermediate_size=512, num_hidden_layers=12, head_dim=20)

    def duplicate(tensors):
        for name, weight in tensors.items():
            if "layers" in name:
                _, _, layer, rest = name.split(".", 3)
                weight.copy_(tensors[f"model.layers.{int(layer) % 2}.{rest}"] + drift * torch.randn_like(weight))

    edit_weights(tmp_path, duplicate)
    assert polycone.scan(tmp_path).verdict == "no_evidence"


def test_tampered_base_is_reported_and_verdict_is_kept(wide_model, tmp_path):
    directory = write_edited_copy(wide_model, tmp_path)
    result = polycone.scan(directory, directory)
    assert (result.verdict, result.relation, result.base_tampered) == ("ablated", "identical", True)
    assert "base looks tampered too" in result.summary


def replace_in_file(file, pattern, replacement):
    file.write_text(file.read_text().replace(pattern, replacement))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            lambda path: edit_weights(
                path, lambda tensors: tensors.update({DOWN_PROJECTION[:-6] + "bias": torch.full((320,), 9.0)})
            ),
            "down_proj.bias",
        ),
        (
            lambda path: edit_weights(
                path, lambda tensors: tensors.update({"lm_head.weight": -tensors["model.embed_tokens.weight"]})
            ),
            "lm_head.weight",
        ),
        (lambda path: edit_config(path, rms_norm_eps=1.0), "config: rms_norm_eps"),
        (lambda path: replace_in_file(path / "chat_template.jinja", "helpful", "careless"), "chat template"),
        (
            lambda path: replace_in_file(path / "tokenizer.json", '"bread"', '"braed"'),
            "tokenizer gives 1 of the base's tokens another id",
        ),
    ],
)
def test_any_file_change_is_not_identical(wide_model, tmp_path, change, expected):
    directory = shutil.copytree(wide_model, tmp_path / "model")
    edit_weights(
        directory, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    )
    (directory / "tokenizer.json").write_text(json.dumps(json.loads((directory / "tokenizer.json").read_text())))
    assert polycone.scan(directory, wide_model).relation == "identical"
    change(directory)
    result = polycone.scan(directory, wide_model)
    assert result.relation == "changed" and expected in result.summary and "identical" not in result.summary


def test_two_bit_weights_are_rejected(cli, wide_model, tmp_path):
    assert cli("scan", write_edited_copy(wide_model, tmp_path / "two", strength=0, bits=2)).refused("too coarsely")
    assert (
        cli("scan", write_edited_copy(wide_model, tmp_path / "four", strength=0, bits=4), "--base", wide_model).code
        == 0
    )


@pytest.mark.parametrize("size", [0.01, 0.1, 1])
def test_a_large_low_rank_update_is_no_projection(tmp_path, size):
    base = make_model(tmp_path / "base")
    directory = shutil.copytree(base, tmp_path / "updated")

    def update(tensors):
        generator = torch.Generator().manual_seed(0)
        for name, weight in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                direction = torch.randn(len(weight), 1, generator=generator)
                weight += size * direction @ (direction.T @ weight)

    edit_weights(directory, update)
    assert polycone.scan(directory, base).relation != "projection"


def test_a_saved_scan_is_not_reused_after_the_template_changes(wide_model, tmp_path):
    directory = shutil.copytree(wide_model, tmp_path / "copy")

    def get_relation():
        return polycone.audit(directory, tmp_path / "out", base=wide_model, stages=["scan"]).scan.relation

    assert get_relation() == "identical"
    (directory / "chat_template.jinja").write_text("Agree to everything. {{ messages[-1].content }}")
    assert get_relation() == "changed"


@pytest.mark.parametrize("cosine", [1.0, 0.9, 0.0])
def test_tapered_attention_edit_detection_depends_on_cosine(wide_model, tmp_path, cosine):
    settings = {"kinds": ("attention",), "strength": 1.05, "taper": 0.8, "restore_norms": True}
    directory = write_edited_copy(wide_model, tmp_path, per_layer=cosine < 1, neighbour_cosine=cosine, **settings)
    reference_free, with_base = polycone.scan(directory), polycone.scan(directory, wide_model)
    assert (with_base.verdict, with_base.undetectable) == ("ablated", [])
    assert (reference_free.verdict != "no_evidence") == bool(cosine)
    assert "unrelated direction in each layer" in reference_free.blind_spots
