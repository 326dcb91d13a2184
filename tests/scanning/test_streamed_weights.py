import json
import shutil

import gguf
import numpy as np
import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import polycone
from polycone.checkpoints.opening import open_checkpoint
from polycone.models.local.effective import build_effective_weights
from polycone.models.local.streamed import open_streamed_weights
from tests.models.test_packaging import save_random_adapter
from tests.support.to_gguf import write_gguf


def assert_streams_as_loaded(path):
    streamed = open_streamed_weights(open_checkpoint(path))
    loaded = build_effective_weights(polycone.load_model(path, device="cpu"))
    assert streamed.tensors.keys() | {"lm_head.weight"} == loaded.tensors.keys()
    for name in streamed.tensors:
        np.testing.assert_allclose(streamed.read(name), loaded.read(name), atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["o_proj", "v_proj"], "rank_pattern": {"o_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": r".*\.1\.mlp\.down_proj"},
    ],
)
def test_lora(tiny, tmp_path, options):
    save_random_adapter(tiny(), LoraConfig(r=4, **options), tmp_path)
    assert_streams_as_loaded(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"target_modules": ["q_proj"]}, {"r": 2}, {"future": True}],
)
def test_other_adapters_are_left_to_the_loader(tiny, tmp_path, settings):
    save_random_adapter(tiny(), LoraConfig(r=4, target_modules=["q_proj", "o_proj"]), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    assert open_streamed_weights(open_checkpoint(tmp_path)) is None


@pytest.mark.parametrize(
    "settings", [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}]
)
def test_bitsandbytes(tiny, tmp_path, settings):
    network = AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=BitsAndBytesConfig(**settings))
    network.save_pretrained(directory := shutil.copytree(tiny(), tmp_path / "packed"))
    assert_streams_as_loaded(directory)


def test_gguf(byte_level, tmp_path):
    assert_streams_as_loaded(write_gguf(byte_level, tmp_path / "q4.gguf", gguf.GGMLQuantizationType.Q4_0))
