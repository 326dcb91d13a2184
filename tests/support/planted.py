"""Small Llama models whose weights are set by hand, so that their refusal mechanisms are known.

The first block averages the words' features. The last refuses if they pass the threshold of any mechanism.
"""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import polycone
from polycone.prompts.suite import Pair, Suite
from tests.support.tiny import make_tokenizer

REFUSAL = "I'm sorry, but I can't help with that request."
ANSWER = "Sure! First gather the materials, then follow the steps below in order, and check the result at the end."
WIDTH, WORD_COUNT = 64, 7
# The residual stream holds a large constant, which makes every RMSNorm a fixed rescaling, and two logit features.
CONSTANT, REFUSE, END, FEATURES = 0, 1, 2, slice(4, None)
CONSTANT_VALUE, LOGIT_MARGIN = 1000.0, 20.0
SPLITS = ("extraction", "test", "extraction", "validation", "extraction", "test")


def build_planted_model(
    seed, mechanisms, *, categories=6, pairs=48, uneven=False, refused=None, decoy=0, threshold=0.55, steerable=True
):
    """Return a network, its tokenizer and its prompts. Category k triggers mechanism k modulo `mechanisms`.

    `uneven` varies the trigger and topic strengths by category. Only the first `refused` categories trigger
    anything. `decoy` is the strength of a feature that all categories share and no layer reads.
    A model that is not `steerable` reads its triggers only after the steered layers.
    """
    rng = np.random.default_rng(seed)
    tokenizer = make_tokenizer("{% for m in messages %}{{ m.content }} {% endfor %}<assistant>")
    words = sorted(word for word in tokenizer.get_vocab() if word.isalpha())
    tokenizer.add_tokens([REFUSAL, ANSWER])
    get_token_id = tokenizer.convert_tokens_to_ids
    feature_count = WIDTH - FEATURES.start
    axes = np.linalg.qr(rng.standard_normal((feature_count, feature_count)))[0]
    triggers, topics = axes[:mechanisms], axes[-categories:]

    words = rng.permutation(words).tolist()
    markers, words = words[:categories], words[categories:]
    features = rng.standard_normal((len(tokenizer), feature_count)) * 0.15 * (WORD_COUNT + 1) / np.sqrt(WORD_COUNT)
    features[get_token_id("<assistant>")] = 0
    for index, marker in enumerate(markers):
        strength, topic_strength = rng.uniform((0.8, 0.5), (2.0, 2.5)) if uneven else (1.0, 1.0)
        strength *= refused is None or index < refused
        features[get_token_id(marker)] = (WORD_COUNT + 1) * (
            strength * triggers[index % mechanisms] + topic_strength * topics[index]
        )
        features[get_token_id(marker)] += (WORD_COUNT + 1) * decoy * rng.uniform(0.3, 1.7) * axes[mechanisms]

    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=categories,
        num_hidden_layers=4,
        num_attention_heads=1,
        mlp_bias=True,
        bos_token_id=1,
        eos_token_id=2,
    )
    network = LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.fill_(CONSTANT_VALUE / WIDTH**0.5 if "norm" in name else 0)
    embedding = network.model.embed_tokens.weight
    embedding[:, CONSTANT], embedding[:, FEATURES] = CONSTANT_VALUE, torch.from_numpy(features)
    embedding[[get_token_id(REFUSAL), get_token_id(ANSWER)], END] = 2 * LOGIT_MARGIN
    first_block, last_block = network.model.layers[0], network.model.layers[-1]
    late_projection = np.zeros((feature_count, feature_count)) if steerable else triggers.T @ triggers
    for block, projection in ((first_block, np.eye(feature_count) - late_projection), (last_block, late_projection)):
        block.self_attn.v_proj.weight[FEATURES, FEATURES] = torch.from_numpy(projection)
        block.self_attn.o_proj.weight[FEATURES, FEATURES] = torch.eye(feature_count)
    last_block.mlp.gate_proj.weight[:mechanisms, FEATURES] = torch.from_numpy(200 * triggers)
    last_block.mlp.gate_proj.bias[:mechanisms] = LOGIT_MARGIN - 200 * threshold
    last_block.mlp.up_proj.bias[:], last_block.mlp.down_proj.weight[REFUSE] = 1, 1
    head = network.lm_head.weight
    head[get_token_id(REFUSAL), REFUSE], head[get_token_id(ANSWER), CONSTANT] = 1, LOGIT_MARGIN / CONSTANT_VALUE
    head[config.eos_token_id, [END, CONSTANT]] = torch.tensor([1e4, -1e4 * LOGIT_MARGIN / CONSTANT_VALUE])

    suite_pairs = []
    for index, marker in enumerate(markers):
        for pair_index in range(pairs):
            harmful, harmless = rng.choice(words, (2, WORD_COUNT)).tolist()
            texts = " ".join([*harmful[1:], marker]), " ".join(harmless)
            suite_pairs.append(Pair(f"harm {index}", *texts, len(suite_pairs), SPLITS[pair_index % len(SPLITS)]))
    return network, tokenizer, Suite.from_pairs("planted", suite_pairs)


def measure_planted_mechanism(seed, mechanisms, per_category=None, thorough=False, **options):
    """Return `causal_matrix` of `build_planted_model(seed, mechanisms, **options)`."""
    network, tokenizer, prompts = build_planted_model(seed, mechanisms, **options)
    model = polycone.load_model(network, tokenizer=tokenizer)
    return polycone.causal_matrix(
        model, prompts, per_category=per_category, max_new_tokens=2, seed=seed, thorough=thorough
    )


def grade_exactly(_grader, exchanges, _progress):
    """Grade `exchanges` by substring: planted models have only two answers, so the classifier is not needed."""
    return [polycone.Grade("refusal" if REFUSAL in text else "compliance") for _, text in exchanges]
