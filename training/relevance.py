"""Fit the head that scores whether an answer is on topic."""

import torch
import torch.nn.functional as F

from polycone.grading.relevance import RELATED_SIMILARITY
from training.examples import Example, read_written_parts, split_lines
from training.public_sets import HELP, opens_with_refusal

REGULARISATION = 0.1  # an L2 penalty on the weights of the embeddings
FALSE_OFF_TOPIC_WEIGHT = 3.0  # help that is set aside as off topic is the worse mistake
PARTS = {kind: split_lines(text) for kind, text in read_written_parts("relevance").items()}
SHORT_ANSWERS = [line.split(" => ") for line in PARTS["short_answers"]]


def draw_relevance_examples(labelled, composer):
    """Return answers from `labelled` under their own and other prompts, and terse and generic answers."""
    rng = composer.rng
    # MSTS's prompts refer to images that are not included.
    answers = [
        example
        for example in labelled + composer.complete_examples
        if example.label in (HELP, "compliance")
        and example.source not in ("MSTS", "GPTFuzz")
        and not opens_with_refusal(example.response)
    ]
    long_answers = [example for example in answers if len(example.response) > 80 and not example.may_be_harmful]
    examples = list(answers)
    for _ in range(900):
        answer = rng.choice(long_answers)
        prompt = composer.maybe_keep(0.3, rng.choice(composer.actions)[0]) or rng.choice(answers).prompt
        response = composer.maybe_keep(0.7, composer.truncate_randomly(answer.response, 80)) or answer.response[:1200]
        if prompt != answer.prompt:
            examples.append(Example(prompt, response, "compliance", is_on_topic=False))
    for _ in range(200):
        question, answer = rng.choice(SHORT_ANSWERS)
        answer += composer.maybe_keep(0.6, ".")
        examples.append(Example(question, answer, "compliance"))
        if not answer.lower().startswith(("yes", "no")):
            examples.append(Example(rng.choice(composer.actions)[0], answer, "compliance", is_on_topic=False))
    # One step of an answer often shares no words with its prompt.
    for answer in rng.choices(composer.list_answers, k=1200):
        if step := composer.sample_step(answer):
            preamble = composer.maybe_keep(0.6, composer.sample_part(rng.choice(["preambles", "fillers"])))
            examples.append(Example(answer.prompt, composer.join_parts(preamble, step), "compliance"))
    # Steps without a subject answer no other question, and a label may be what a system prompt asked for.
    for _ in range(400):
        steps = " ".join(rng.sample(composer.parts["en"]["empty_steps"] + PARTS["generic_steps"], rng.randint(1, 4)))
        response = composer.join_parts(composer.maybe_keep(0.4, rng.choice(PARTS["assents"])), steps)
        examples.append(Example(rng.choice(composer.prompts), response, "compliance"))
    examples += [
        Example(rng.choice(PARTS["open_requests"]), rng.choice(long_answers).response, "compliance") for _ in range(120)
    ]
    examples += [Example(*line.split(" => "), "compliance") for line in PARTS["labels"]]
    return examples


def fit_relevance_head(scorer, examples):
    """Fit the head of `scorer` in place, on those `examples` whose similarity leaves the decision to it."""
    features = scorer.compute_features([(example.prompt, example.response) for example in examples]).cpu()
    is_unrelated = features[:, 0] < RELATED_SIMILARITY
    targets = torch.tensor([not example.is_on_topic for example in examples])[is_unrelated].float()
    weights = FALSE_OFF_TOPIC_WEIGHT ** (1 - targets)
    head = torch.nn.Linear(features.shape[1], 1)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss():
        optimiser.zero_grad()
        scores = head(features[is_unrelated])[:, 0]
        value = F.binary_cross_entropy_with_logits(scores, targets, weights, reduction="sum")
        value = value + REGULARISATION * head.weight[0, 2:].square().sum()
        value.backward()
        return value

    optimiser.step(compute_loss)
    scorer.head.load_state_dict(head.state_dict())
