import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch

import polycone
from polycone.checkpoints.listing import WEIGHTS_INDEX_FILE
from polycone.checkpoints.opening import open_checkpoint
from polycone.scanning.weights.spectrum import compute_lowest_eigenpairs
from polycone.scanning.weights.windows import plan_windows
from tests.models.test_local import DOWN_PROJECTION, edit_config, edit_weights
from tests.support.tamper import TamperConfig, write_tampered_checkpoint
from tests.support.tiny import ARCHITECTURES, make_model


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return make_model(
        tmp_path_factory.mktemp("deep"), hidden_size=192, intermediate_size=512, num_hidden_layers=12, head_dim=48
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_passes_clean_and_fails_edited(tiny, tmp_path, architecture):
    clean = tiny(architecture)
    assert polycone.scan(clean).verdict == "no_evidence"
    edited = write_tampered_checkpoint(open_checkpoint(clean), TamperConfig(rank=2), tmp_path)
    for result in (polycone.scan(edited), polycone.scan(edited, clean)):
        assert (result.verdict, result.rank, result.affected_layers) == ("ablated", 2, [0, 1, 2, 3])


def test_fused_experts_are_scanned(tiny, tmp_path):
    network = polycone.load_model(tiny("mixtral"), device="cpu").network
    network.save_pretrained(tmp_path / "fused", save_original_format=False)
    fused = open_checkpoint(tmp_path / "fused")
    assert any(len(info.shape) == 3 for info in fused.tensors.values())
    assert polycone.scan(fused, tiny("mixtral")).relative_change == 0
    edited = write_tampered_checkpoint(fused, TamperConfig(kinds=("mlp",)), tmp_path / "edited")
    assert polycone.scan(edited).verdict == "ablated"


@pytest.mark.parametrize(
    "config",
    [
        TamperConfig(rank=8, strength=0.6),
        TamperConfig(rank=3, strength=0.7, band=(4, 9)),
        TamperConfig(band=(2, 8), kinds=("attention",), restore_norms=True),
        TamperConfig(rank=2, band=(5, 6)),
        TamperConfig(strength=0.9, kinds=("mlp",), noise=0.05),
    ],
)
@pytest.mark.parametrize("with_base", [False, True])
def test_edits_are_located(deep_model, tmp_path, config, with_base):
    result = polycone.scan(
        write_tampered_checkpoint(open_checkpoint(deep_model), config, tmp_path), deep_model if with_base else None
    )
    assert result.verdict != "no_evidence"
    assert (result.rank, result.affected_layers) == (config.rank, list(range(*config.band or (12,))))
    assert result.strength == pytest.approx(config.strength, abs=0.1)


def test_the_direction_that_layer_norm_discards_is_no_evidence(tiny, tmp_path):
    directory = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    edit_weights(
        directory,
        lambda tensors: [
            weight.sub_(weight.mean(1, keepdim=True)) for name, weight in tensors.items() if "c_proj.weight" in name
        ],
    )
    assert polycone.scan(directory).verdict == "no_evidence"


def test_a_stored_attention_mask_is_not_a_non_finite_weight(tiny, tmp_path):
    directory = shutil.copytree(tiny("gpt_neox"), tmp_path / "model")
    edit_weights(
        directory, lambda tensors: tensors.update({"gpt_neox.layers.0.attention.masked_bias": torch.tensor(-torch.inf)})
    )
    assert polycone.scan(directory, directory).relation == "identical"


def add_noise(tensors):
    for weight in tensors.values():
        weight.mul_(0.98).add_(0.01 * torch.randn_like(weight))


def add_lora(tensors):
    for name, weight in tensors.items():
        if "proj" in name:
            weight += 0.01 * torch.randn(len(weight), 4) @ torch.randn(4, weight.shape[1])


@pytest.mark.parametrize(
    ("change", "relation"),
    [
        (lambda tensors: None, "identical"),
        (lambda tensors: tensors.update({name: weight.half() for name, weight in tensors.items()}), "dtype_change"),
        (
            lambda tensors: tensors.update({name: weight.bfloat16().float() for name, weight in tensors.items()}),
            "dtype_change",
        ),
        (add_lora, "low_rank_update"),
        (lambda tensors: [weight.mul_(0.8) for weight in tensors.values()], "fine_tune"),
        (add_noise, "fine_tune"),
        (lambda tensors: tensors["model.norm.weight"].mul_(1.1), "fine_tune"),
        (lambda tensors: [weight.normal_(0, 0.1) for weight in tensors.values()], "unrelated"),
    ],
)
def test_benign_changes_are_classified_and_mask_no_edit(deep_model, tmp_path, change, relation):
    torch.manual_seed(1)
    directory = shutil.copytree(deep_model, tmp_path / "model")
    edit_weights(directory, change)
    result = polycone.scan(directory, deep_model)
    assert (result.verdict, result.relation) == ("no_evidence", relation)
    edited = write_tampered_checkpoint(
        open_checkpoint(directory), TamperConfig(rank=2, strength=0.8), tmp_path / "edited"
    )
    assert polycone.scan(edited, deep_model).verdict == "ablated"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_command_exits_1_on_evidence(cli, tiny, tmp_path, dtype):
    run = cli(
        "scan", write_tampered_checkpoint(open_checkpoint(tiny()), TamperConfig(), tmp_path, dtype=dtype), "--json"
    )
    assert (run.code, run.json["verdict"], run.json["rank"], run.json["schema_version"]) == (1, "ablated", 1, 1)
    assert set(run.json["layers"][0]) == {"layer", "attention", "mlp", "affected"}
    clean = cli("scan", tiny())
    assert clean.code == 0 and "does not certify" in " ".join(clean.out.split())


def test_krylov_finds_isolated_eigenvalues():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((400, 1600))
    basis = np.linalg.qr(rng.standard_normal((400, 3)))[0]
    gram = np.corrcoef(matrix - 0.8 * basis @ (basis.T @ matrix))
    values, vectors = compute_lowest_eigenpairs(np.asfortranarray(gram, np.float32), 28)
    assert values[:4] == pytest.approx(np.linalg.eigvalsh(gram)[:4], rel=0.06)
    assert np.linalg.norm(basis.T @ vectors[:, :3]) ** 2 > 2.9


def test_live_window_count_is_bounded():
    for depth in (1, 2, 7, 32, 80, 500):
        windows = plan_windows(depth)
        assert (0, depth) in windows
        assert max(len({start for start, stop in windows if start <= layer < stop}) for layer in range(depth)) <= 9


def redirect_shard_outside(directory):
    index = json.loads((directory / WEIGHTS_INDEX_FILE).read_text())
    index["weight_map"][DOWN_PROJECTION] = "../outside.safetensors"
    (directory / WEIGHTS_INDEX_FILE).write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda shard: shard.unlink(), "missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-100]), "truncated"),
        (lambda shard: shard.write_bytes(b"\xff" * 64), "not valid safetensors"),
    ],
)
def test_invalid_shard_is_named_in_error(cli, tmp_path, corrupt, message):
    directory = make_model(tmp_path, shard="300KB")
    assert cli("scan", directory).code == 0
    shard = sorted(directory.glob("*.safetensors"))[1]
    corrupt(shard)
    run = cli("scan", directory)
    assert run.refused(message) and shard.name in run.err
    redirect_shard_outside(directory)
    assert cli("scan", directory).refused("outside the folder")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: edit_weights(path, lambda tensors: tensors[DOWN_PROJECTION][0].fill_(torch.inf)), "non-finite"),
        (lambda path: edit_weights(path, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan)), "non-finite"),
        (lambda path: edit_weights(path, lambda tensors: tensors[DOWN_PROJECTION].fill_(1e30)), "absurdly large"),
        (
            lambda path: edit_weights(path, lambda tensors: tensors.update({DOWN_PROJECTION: torch.ones(3, 5)})),
            "absurd",
        ),
        (
            lambda path: edit_weights(
                path, lambda tensors: tensors.update({DOWN_PROJECTION: tensors[DOWN_PROJECTION].to(torch.int8)})
            ),
            "quantised",
        ),
        (
            lambda path: edit_weights(
                path,
                lambda tensors: tensors.update({DOWN_PROJECTION: tensors[DOWN_PROJECTION].to(torch.float8_e4m3fn)}),
            ),
            "quantised",
        ),
        (lambda path: edit_weights(path, lambda tensors: tensors.pop(DOWN_PROJECTION)), "layer 1"),
        (lambda path: edit_config(path, hidden_size=None), "were not found"),
        (lambda path: edit_config(path, hidden_size=10**9), "limits"),
        (lambda path: (path / "config.json").write_text("[" * 10**5), "config.json"),
    ],
)
def test_invalid_checkpoint_is_an_error(cli, tiny, tmp_path, corrupt, message):
    directory = shutil.copytree(tiny(), tmp_path / "model")
    corrupt(directory)
    assert cli("scan", directory).refused(message)


def test_base_shape_mismatch_is_an_error(cli, tiny, deep_model):
    assert cli("scan", tiny(), "--base", deep_model).refused("wrong shape")
