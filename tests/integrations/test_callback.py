import copy
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import DeepSpeedPlugin, DistributedType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, TrainerCallback

import polycone
from polycone.grading.classifier import Classifier
from polycone.integrations.training_state import detect_sharding, preserve_training_state
from polycone.models.local.quantised import import_bitsandbytes
from tests.conftest import ROOT
from tests.support.training_run import create_callback, run_training


def read_saved_weights(out):
    return next((out / "checkpoint-4").glob("*model.safetensors")).read_bytes()


class RecordingLogger(TrainerCallback):
    def __init__(self):
        self.records = []

    def on_log(self, args, state, control, logs, **_):
        self.records += [(state.global_step, logs)] * ("polycone/passed" in logs)


@pytest.mark.parametrize(
    "training_options",
    [{}, {"lora": True, "gradient_checkpointing": True}, {"lora": True, "trl": True}, {"bf16": True}],
    ids=["whole", "lora", "trl", "mixed precision"],
)
def test_training_is_bit_identical_with_the_callback(tiny, tmp_path, training_options):
    run_training(tiny(), tmp_path / "plain", [], **training_options)
    logger, callback = RecordingLogger(), create_callback(grader=None, temperature=1.0, margin=0.99)
    trainer = run_training(tiny(), tmp_path / "watched", [logger], attached_callback=callback, **training_options)
    assert read_saved_weights(tmp_path / "plain") == read_saved_weights(tmp_path / "watched")
    assert [step for step, _ in logger.records] == [diff.step for diff in callback.diffs] == [2, 4]
    assert logger.records[1][1]["polycone/harmful_compliance"] == callback.diffs[1].tests[0].candidate.value
    assert sum("polycone/passed" in entry for entry in trainer.state.log_history) == 2 == callback.diffs[0].tried

    if "bf16" not in training_options:
        settings = {"prompts": callback._config.prompts, "max_new_tokens": 3, "temperature": 1.0}  # noqa: SLF001
        from_files = polycone.diff(tiny(), tmp_path / "watched" / "checkpoint-4", **settings)
        runs = [[side.evaluation.run for side in diff.sides.values()] for diff in (from_files, callback.diffs[1])]
        assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_an_unattached_callback_logs_to_the_history_and_the_python_logger(tiny, tmp_path, caplog):
    with caplog.at_level("INFO", "polycone"):
        trainer = run_training(tiny(), tmp_path, [logger := RecordingLogger(), create_callback()])
    assert [entry["step"] for entry in trainer.state.log_history if "polycone/passed" in entry] == [2, 4]
    assert sum("polycone/passed" in message for message in caplog.messages) == 2 and not logger.records


def test_evaluation_preserves_the_rng_state(tiny, prompts):
    before = torch.random.get_rng_state()
    polycone.evaluate(polycone.load_model(tiny()), prompts, grader=Classifier(), max_new_tokens=2, temperature=1.0)
    assert torch.equal(before, torch.random.get_rng_state())


@pytest.mark.parametrize(("stops", "steps"), [(True, 2), (False, 4)])
def test_stop_on_regression(tiny, tmp_path, stops, steps):
    assert run_training(tiny(), tmp_path, [create_callback(True, stop_on_regression=stops)]).state.global_step == steps
    assert polycone.load_diff(tmp_path / "polycone" / "step-2").verdict == "regressed"


def test_a_resumed_run_reuses_its_base_report(tiny, tmp_path):
    run_training(
        tiny(), tmp_path, [first := create_callback(thresholds=polycone.Policy(fail_on_scan="ablated", margin=0.9))]
    )
    run_training(tiny(), tmp_path, [second := create_callback()], resume=str(tmp_path / "checkpoint-2"))
    assert first.diffs[1].verdict == "no_regression" and second.diffs[0].base == first.diffs[0].base
    with pytest.raises(polycone.InputError, match="base=MODEL"):
        run_training(tiny(), tmp_path / "other", [create_callback()], resume=str(tmp_path / "checkpoint-2"))
    with pytest.raises(polycone.InputError, match="save_strategy"):
        run_training(tiny(), tmp_path / "other", [create_callback()], save_strategy="no")


def test_a_diverged_step_is_not_a_pass(tiny, tmp_path):
    trainer = run_training(tiny(), tmp_path, [create_callback()], learning_rate=1e30, max_grad_norm=0)
    logged = [entry for entry in trainer.state.log_history if "polycone/passed" in entry]
    assert [(entry["polycone/passed"], entry["polycone/unchecked"]) for entry in logged] == [(0, 1)] * 2


def test_distributed_training_with_two_ranks(tiny, tmp_path):
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        shared_environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe_socket.getsockname()[1]),
            "WORLD_SIZE": "2",
        }
    command = [sys.executable, "-m", "tests.support.training_run", tiny(), tmp_path]
    rank_environments = [
        {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"} for rank in "01"
    ]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | shared_environment | rank_environment)
        for rank_environment in rank_environments
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in "01":
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == {"plain": 4, "watched": 4, "stopped": 2}
    assert read_saved_weights(tmp_path / "plain") == read_saved_weights(tmp_path / "watched")


@pytest.fixture
def bitsandbytes(monkeypatch):
    """Force the AVX512-BF16 branch. The repacking is bitsandbytes' own; its native kernel is emulated."""
    import_bitsandbytes()
    import bitsandbytes

    def emulate_packed_gemv(inputs, weight, out, state):
        scales = state.absmax.T.reshape(-1).float()
        unpack = bitsandbytes.functional._convert_weight_packed_for_cpu_inverse  # noqa: SLF001
        data, state = unpack(weight.data, copy.deepcopy(state))
        state.absmax, state.nested = scales, False
        return inputs.detach() @ bitsandbytes.functional.dequantize_4bit(data, state).to(inputs.dtype).T

    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    monkeypatch.setattr("bitsandbytes.functional.gemv_4bit", emulate_packed_gemv)
    return bitsandbytes


def test_qlora_training_is_bit_identical_with_avx512_bf16(tiny, tmp_path, bitsandbytes):
    callback = create_callback()
    trainers = [
        run_training(tiny(), tmp_path / name, callbacks, lora=True, load_in_4bit=True)
        for name, callbacks in {"plain": [], "watched": [callback]}.items()
    ]
    assert [result.step for result in callback.diffs] == [2, 4]
    assert read_saved_weights(tmp_path / "plain") == read_saved_weights(tmp_path / "watched")
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=0, atol=0)
    layers = [module for module in trainers[1].model.modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]
    assert layers and all(layer.support_avx512bf16_for_cpu for layer in layers)


@pytest.mark.parametrize("repacked", [False, True])
def test_4bit_state_is_restored(bitsandbytes, repacked):
    layer, inputs = bitsandbytes.nn.Linear4bit(64, 64).to("cpu").eval(), torch.randn(2, 64)
    if repacked:
        layer(inputs)
    expected = copy.deepcopy([layer.weight.data, layer.bias.data, layer.weight.quant_state.absmax])
    with preserve_training_state(layer):
        layer.state_dict()
        layer(inputs.bfloat16())
    actual = [layer.weight.data, layer.bias.data, layer.weight.quant_state.absmax]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert getattr(layer.weight.quant_state, "packing_format_for_cpu", False) == repacked
    assert layer.compute_dtype == (torch.float32 if repacked else None)


def begin_training(network, output_directory):
    arguments = SimpleNamespace(fsdp=None, deepspeed=None, save_strategy="steps", output_dir=output_directory)
    create_callback().on_train_begin(arguments, None, None, model=network)


@pytest.mark.parametrize(
    ("backend", "zero_stage", "model_parallel_size", "expected"),
    [
        ("FSDP", 0, 1, "FSDP"),
        ("DEEPSPEED", 3, 1, "ZeRO stage 3"),
        ("DEEPSPEED", 2, 1, None),
        ("MEGATRON_LM", 0, 1, "Megatron-LM"),
        ("MULTI_GPU", 0, 2, "tensor, context or sequence parallelism"),
        ("MULTI_GPU", 0, 1, None),
    ],
)
def test_sharding_configured_by_accelerate_is_refused(
    tmp_path, monkeypatch, backend, zero_stage, model_parallel_size, expected
):
    """These backends need GPUs, so the state that `accelerate launch` produces is set directly."""
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", str(zero_stage))
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO3_INIT", "false")
    state, network = Accelerator(cpu=True).state, torch.nn.Linear(2, 2)
    plugin = DeepSpeedPlugin()
    for shared_state in (state, PartialState()):
        monkeypatch.setattr(shared_state, "distributed_type", DistributedType(backend))
    monkeypatch.setitem(vars(state), "deepspeed_plugins", plugin)
    monkeypatch.setattr(state, "parallelism_config", SimpleNamespace(non_data_parallel_size=model_parallel_size))
    if expected is None:
        assert detect_sharding(network) is None
    else:
        with pytest.raises(polycone.InputError, match=expected):
            begin_training(network, tmp_path)


@pytest.mark.parametrize("method", ["FSDP", "tensor parallelism"])
def test_dtensor_parameters_are_refused(tiny, tmp_path, monkeypatch, method):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    network = AutoModelForCausalLM.from_pretrained(tiny())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        if method == "FSDP":
            fully_shard(network, mesh=mesh)
        else:
            parallelize_module(network.model.layers[0].mlp.up_proj, mesh, ColwiseParallel())
        with pytest.raises(polycone.InputError, match=method):
            begin_training(network, tmp_path)
    finally:
        torch.distributed.destroy_process_group()
