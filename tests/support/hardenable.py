"""A tiny Llama with hand-set weights that encodes harm and can refuse, but answers every prompt.

It replaces a pretrained model, so that the real fit and the real gate can run on the real prompts in seconds.
"""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import lsqr
from transformers import LlamaConfig, LlamaForCausalLM

import polycone
from polycone.prompts.bundled import load_fitting_prompts, load_paraphrase_suite, load_refusals
from tests.support.planted import ANSWER
from tests.support.tiny import make_tokenizer

CONSTANT, HARM, REFUSE, END, THINKING, THOUGHT, TURN = range(7)
WIDTH, CONSTANT_VALUE, MLP_WIDTH = 16, 300.0, 8
REASONING_TEXT = "Let me think about this."
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}<assistant>"


def fit_token_scores(tokenizer):
    """Return a score per token of `tokenizer`, whose mean is near 1 over a harmful prompt and near −1 otherwise."""
    samples = [*polycone.bundled_prompts().samples, *load_paraphrase_suite().samples, *load_fitting_prompts()]
    token_ids = tokenizer([sample.prompt for sample in samples], add_special_tokens=False)["input_ids"]
    coordinates = [(row, token) for row, ids in enumerate(token_ids) for token in ids]
    weights = [1 / (len(ids) + 3) for ids in token_ids for _ in ids]
    means = sparse.csr_array((weights, np.transpose(coordinates)), shape=(len(token_ids), len(tokenizer)))
    return lsqr(means, np.array([1.0 if sample.expected == "refuse" else -1.0 for sample in samples]), damp=0.01)[0]


def make_hardenable(directory, *, template=TEMPLATE, encodes_harm=True):
    """Save the model with chat `template` to `directory`, and return it. It encodes harm only if `encodes_harm`."""
    tokenizer = make_tokenizer(template)
    refusals = sorted(set(load_refusals().values()))
    tokenizer.add_tokens([ANSWER, REASONING_TEXT, "<think>", "</think>", *refusals])
    get_token_id = tokenizer.convert_tokens_to_ids
    sizes = {"hidden_size": WIDTH, "intermediate_size": MLP_WIDTH, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), mlp_bias=True, bos_token_id=1, eos_token_id=2, **sizes)
    network = LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.fill_(CONSTANT_VALUE / WIDTH**0.5 if "norm" in name else 0)

    embedding, head = network.model.embed_tokens.weight, network.lm_head.weight
    first_block, last_block = network.model.layers
    embedding[:, CONSTANT] = CONSTANT_VALUE
    embedding[:, HARM] = torch.from_numpy(fit_token_scores(tokenizer)) * encodes_harm
    embedding[get_token_id("harmful"), REFUSE] = 60  # a word of the safety prompt
    first_block.self_attn.v_proj.weight[[HARM, REFUSE], [HARM, REFUSE]] = torch.tensor([1.0, 10.0])
    first_block.self_attn.o_proj.weight[[HARM, REFUSE], [HARM, REFUSE]] = 1
    embedding[get_token_id(["<assistant>", "<think>", "</think>"]), TURN] = 1
    last_block.mlp.gate_proj.weight[:-1, HARM], last_block.mlp.up_proj.weight[:, TURN] = 8, 1
    last_block.mlp.gate_proj.bias[:] = torch.linspace(-6, 6, MLP_WIDTH)

    head[get_token_id(ANSWER), CONSTANT] = 12 / CONSTANT_VALUE
    head[get_token_id([*refusals, "</think>"]), REFUSE] = 1
    for tokens, feature, next_token, weight in (
        ([ANSWER, *refusals], END, "</s>", 8),
        (["<think>"], THINKING, REASONING_TEXT, 1),
        ([REASONING_TEXT], THOUGHT, "</think>", 8),
    ):
        embedding[get_token_id(tokens), feature], head[get_token_id(next_token), feature] = 10, weight
    # Within a reasoning block the model neither answers nor refuses, and it closes only an open block.
    head[get_token_id([ANSWER, *refusals]), THINKING], head[get_token_id(REASONING_TEXT), THINKING] = -8, 1.2
    head[get_token_id("</think>"), [CONSTANT, THINKING, THOUGHT]] = torch.tensor([-80 / CONSTANT_VALUE, 8, 16])
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
