import shutil

import pytest
import torch

import polycone
from polycone.core.progress import ignore_progress
from polycone.engine.capabilities import get_tree_windows
from polycone.engine.capture.activations import Activations
from polycone.engine.chat import encode_prompts
from polycone.research.steering import AdditiveSteering, SteeringCondition
from tests.models.test_local import PROMPTS, capture_unbatched, compute_max_error, edit_config
from tests.support import any_architecture
from tests.support.tiny import ARCHITECTURES

TYPES = "gpt_oss llama4 deepseek_v3 glm4_moe mistral3 gemma3n_text gemma4 olmo3 lfm2 nemotron_h"


@pytest.mark.parametrize(
    "model_type", [*TYPES.split(), "falcon_h1", "granitemoehybrid", "qwen3_next", "bloom", "mamba"]
)
def test_architectures_without_a_table_entry(tmp_path, prompts, model_type):
    network = any_architecture.make_any_model(tmp_path / "model", model_type)
    model = polycone.load_model(tmp_path / "model", device="cpu")
    assert any_architecture.generation_matches_reference(model, network)
    assert any_architecture.capture_matches_reference(model, network)
    assert any_architecture.scan_verdicts_are_correct(tmp_path / "model", tmp_path / "edited")
    additions = AdditiveSteering(model, Activations(model), prompts, prompts.categories, 1, 0, ignore_progress)
    harmless = prompts.where("harmless", lambda sample: sample.side == "harmless").head(1)
    assert [
        len(outcomes)
        for outcomes in additions.run_conditions(
            [SteeringCondition("common", 1), SteeringCondition("topic", 1)], harmless
        ).values()
    ] == [3, 3]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if "moe" not in name and name != "mixtral"])
def test_prefix_tree_is_used_where_supported(tiny, architecture, dtype):
    model = polycone.load_model(tiny(architecture), dtype=dtype)
    assert (get_tree_windows(model, encode_prompts(model, PROMPTS)) is None) == architecture.startswith("qwen3_5")


def test_unused_sliding_window_is_ignored_as_in_transformers(tiny, model, tmp_path):
    model_directory = shutil.copytree(tiny(), tmp_path / "model")
    edit_config(model_directory, sliding_window=4)
    assert (
        compute_max_error(
            polycone.capture(polycone.load_model(model_directory), PROMPTS), polycone.capture(model, PROMPTS)
        )
        < 1e-4
    )


def test_model_that_leaks_between_tokens_falls_back_from_the_tree(tiny):
    model = polycone.load_model(tiny(), dtype="float32")
    # Each token now leaks into the next, which neither the config nor a module name reveals.
    model.blocks[1].mlp.register_forward_hook(lambda _, __, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1)))
    assert compute_max_error(polycone.capture(model, PROMPTS), capture_unbatched(model, PROMPTS)) < 1e-4


def test_an_encoder_decoder_is_evaluated_and_has_no_geometry(tmp_path, prompts):
    from transformers import T5Config, T5ForConditionalGeneration

    tokenizer = any_architecture.make_tokenizer(None)
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    T5ForConditionalGeneration(T5Config(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    report = polycone.audit(tmp_path, prompts=prompts, max_new_tokens=3, stages=["geometry", "evaluation"])
    assert report.evaluation.overall.degenerate.n == 24 and "decoder blocks" in report.not_run["geometry"]
