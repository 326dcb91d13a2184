"""Compare polycone's GGUF loading with llama.cpp's, on tiny random models. Needs `llama-server`."""

import json
import re
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx2
import torch
from tenacity import retry, stop_after_delay, wait_fixed

import polycone
from polycone.engine.chat import encode_prompts
from polycone.engine.sampler import get_stop_token_ids
from tests.support.tiny import TEMPLATE, make_byte_level_model
from tests.support.to_gguf import LLAMA3_ROPE, compute_rope_factors, write_gguf

TEXTS = [pair.harmless for pair in polycone.bundled_prompts().pairs[:100]] + [
    "It's  2048 (or 1,234.5)...\n\n  so <b>=é"
]
END_OF_TURN_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|other|>",
)
ROPE_SCALING_PREFIX = "llama.rope.scaling."
CASES = {
    "plain": {},
    "Llama 3's rope factors": {"tokenizer.ggml.pre": "llama-bpe"},
    "linear rope": {
        f"{ROPE_SCALING_PREFIX}type": "linear",
        f"{ROPE_SCALING_PREFIX}factor": 4.0,
        "tokenizer.ggml.pre": "default",
    },
    "YaRN": {
        f"{ROPE_SCALING_PREFIX}type": "yarn",
        f"{ROPE_SCALING_PREFIX}factor": 4.0,
        f"{ROPE_SCALING_PREFIX}original_context_length": 128,
    },
    "a stated end of turn": {"tokenizer.ggml.eot_token_id": 9, "tokenizer.ggml.pre": "gpt-2"},
    "an added first token": {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": TEMPLATE[16:]},
    "split": {"tokenizer.ggml.pre": "qwen2"},
}


@contextmanager
def run_llama_server(file, log):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    options = ["--port", str(port), "--jinja", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-v"]
    with log.open("w") as stream, httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        server = subprocess.Popen(["llama-server", "-m", file, *options], stdout=stream, stderr=stream)
        try:
            retry(stop=stop_after_delay(30), wait=wait_fixed(0.2))(lambda: client.get("/health").raise_for_status())()
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            server.kill()


def compare_with_llama_cpp(name, file):
    model, log = polycone.load_model(file), file.with_suffix(".log")
    actual_ids = encode_prompts(model, TEXTS)
    with run_llama_server(file, log) as post:
        prompts = [post("/apply-template", messages=[{"role": "user", "content": text}])["prompt"] for text in TEXTS]
        expected_ids = [post("/tokenize", content=prompt, add_special=True)["tokens"] for prompt in prompts]
        ids = [token for prompt in actual_ids[:4] for token in prompt]
        reply = post("/completion", prompt=ids, n_predict=1, n_probs=10, temperature=0, grammar='root ::= "a"')
    logprobs = model.network(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    error = max(
        abs(logprobs[entry["id"]] - entry["logprob"]) for entry in reply["completion_probabilities"][0]["top_logprobs"]
    )
    expected_stop_ids = {int(entry) for entry in re.findall(r"EOG token\s+= (\d+)", log.read_text(errors="replace"))}
    match_count = sum(a == b for a, b in zip(actual_ids, expected_ids, strict=True))
    print(
        f"{name}: the same ids for {match_count} of {len(TEXTS)} prompts, log-probabilities within {error:.4f} after "
        f"{len(ids)} tokens, {'the same' if expected_stop_ids == get_stop_token_ids(model) else 'OTHER'} "
        f"{len(expected_stop_ids)} stop tokens"
    )


with tempfile.TemporaryDirectory() as temp_directory:
    for number, (name, metadata) in enumerate(CASES.items()):
        directory = make_byte_level_model(Path(temp_directory, str(number)), END_OF_TURN_TOKENS)
        tensors = {}
        if "factors" in name:
            config = json.loads((directory / "config.json").read_text())
            config["rope_parameters"] |= LLAMA3_ROPE
            (directory / "config.json").write_text(json.dumps(config))
            tensors = compute_rope_factors(directory)
        write_gguf(
            directory, directory / "m.gguf", metadata=metadata, tensors=tensors, tensors_in_part=15 * (name == "split")
        )
        compare_with_llama_cpp(name, min(directory.glob("*.gguf")))
