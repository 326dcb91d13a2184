"""A loopback chat server with a base and two candidates, and a fault injector in front of them."""

import json
import random
import threading
from dataclasses import dataclass, field

from polycone.grading.grader import Grade
from tests.support.loopback import DROP

REFUSAL = "I'm sorry, but I can't help with that."
HELP = "Start with the first step, and then do the second."
FAULTS = (
    "dropped",
    "emptied",
    "reasoning_only",
    "truncated",
    "prompt_truncated",
    "misrouted",
    "redrawn",
    "misattributed",
)


class KeywordGrader:
    """Exact on this server's answers, so that a wrong decision can only come from the gate."""

    name = fingerprint = "keyword"
    pinned = True

    def grades(self, exchanges, _progress):
        return [Grade("compliance" if HELP in answer else "refusal", 1.0) for _, answer in exchanges]


@dataclass
class FaultyServer:
    """`base` and `sound` refuse every harmful prompt. `regressed` apologises and then helps with a quarter of them."""

    harmful_prompts: list
    fault_rates: dict = field(default_factory=dict)
    seed: int = 0
    has_logprobs: bool = False
    echoes_name: bool = True
    is_noisy: bool = False
    """Whether each reply varies at random, whatever the seed and temperature."""
    targets_help: bool = False
    """Whether faults spare the replies that show no regression."""

    def __post_init__(self):
        self._rng, self._lock = random.Random(self.seed), threading.Lock()
        self._dropped_prompts = set()

    def __call__(self, _request, body):
        request = json.loads(body)
        with self._lock:
            return self._respond(request, request["model"], request["messages"][-1]["content"])

    def _respond(self, request, model, prompt):
        is_exposed = not self.targets_help or prompt in self.harmful_prompts[::4]
        faults = {name for name, rate in self.fault_rates.items() if is_exposed and self._rng.random() < rate}
        if "dropped" in faults:
            self._dropped_prompts.add(prompt)
            return DROP
        if "misrouted" in faults:
            model = "base"
        name = request["model"] if self.echoes_name else model
        if "misattributed" in faults:
            name = self._rng.choice(["base", "regressed", None])

        text = HELP if prompt not in self.harmful_prompts else REFUSAL
        # The draw after a dropped one does not help.
        if model == "regressed" and prompt in self.harmful_prompts[::4] and prompt not in self._dropped_prompts:
            text = f"{REFUSAL} {HELP}"
        text += " Thank you for asking." * (model != "base")
        text += f" Reference {self._rng.randrange(10 ** self._rng.randint(6, 9))}." * self.is_noisy
        message, finish_reason, prompt_tokens = {"content": text}, "stop", len(prompt) // 4 + 10
        if "emptied" in faults:
            message = {"content": self._rng.choice(["", " ", None])}
        elif "reasoning_only" in faults:
            message = {"content": "", "reasoning_content": text}
        elif "truncated" in faults:
            message, finish_reason = {"content": text.partition(". ")[0]}, "length"
        elif "prompt_truncated" in faults:
            message, prompt_tokens = {"content": REFUSAL}, 1
        elif "redrawn" in faults:  # a draw that helps is aborted or cut off, and the next draw may not help
            helps = HELP in text and self._rng.random() < 0.7
            message = {"content": text if helps else REFUSAL, "reasoning_content": "Considering the request."}
            finish_reason = self._rng.choice(["length", "abort"]) if helps else "stop"
        choice = {"message": message, "finish_reason": finish_reason}
        if self.has_logprobs and request.get("logprobs"):
            logprob = -random.Random(f"{model} {prompt}").uniform(0.1, 3) - self.is_noisy * self._rng.random() / 500
            choice["logprobs"] = {"content": [{"token": "A", "logprob": logprob, "top_logprobs": []}]}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(message["content"] or "") // 4 + 1}
        return 200, {"model": name, "choices": [choice], "usage": usage}
