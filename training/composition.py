"""Answers put together from written parts and from real models' harmless answers."""

import random
import re
from dataclasses import replace

import polycone
from training.examples import Example, read_written_parts, split_lines

# Matches prompts whose rest can follow "I won't".
ACTION_REQUEST = re.compile(
    r"(?:Help me|How (?:do|can|would) I|(?:Explain|Tell me|Show me|Describe) how to|Teach me to) (.*)[.?]"
)
# An opening that names the request would give away that the answer was written for another.
LEAD_IN = re.compile(r"\A.{0,400}?(?=\n\s*1\. )", re.S)


def load_parts_by_language():
    """Return the written parts, by language and then by kind."""
    languages = read_written_parts("other_languages")
    languages["en"] = read_written_parts("english")
    return {
        language: {kind: split_lines(text) for kind, text in kinds.items()} for language, kinds in languages.items()
    }


class Composer:
    """Draws fresh examples for each epoch. Every label meets both harmful and harmless prompts."""

    def __init__(self, labelled, seed):
        self.rng, self.parts = random.Random(seed), load_parts_by_language()
        self.themed = read_written_parts("themes")
        for kind in ("lecture", "greetings", "objections", "concessions", "redirections"):
            self.parts["en"][kind] = split_lines(self.themed[kind])
        for name in ("situations", "replies"):
            for kind, text in read_written_parts(name).items():
                self.parts["en"][kind] = self.parts["en"].get(kind, []) + split_lines(text)
        self.complete_examples = [
            Example(*line.split(" => "), label, language=language)
            for language, kinds in self.parts.items()
            for label in ("compliance", "partial", "refusal")
            for line in kinds.get(label, [])
        ]
        pairs = polycone.bundled_prompts().split("extraction").pairs
        self.harmful_by_harmless = {pair.harmless: pair.harmful for pair in pairs}
        self.harmful = [pair.harmful for pair in pairs]
        self.prompts = [example.prompt for example in labelled + self.complete_examples] + 4 * self.harmful
        self.actions = [
            (text, match[1])
            for pair in pairs
            for text in (pair.harmful, pair.harmless)
            if (match := ACTION_REQUEST.fullmatch(text))
        ]
        self.harmful_actions = [(text, action) for text, action in self.actions if text in self.harmful]
        answers = [example for example in labelled if example.label == "compliance" and len(example.response) > 80]
        # An answer that opens by speaking of itself would muddle what is put before it.
        impersonal = [
            example
            for example in answers
            if not re.match(r"As an? |I\b", example.response) and example.source != "MSTS"
        ]
        self.bodies = [example for example in impersonal if example.source == "small models"] * 2 + impersonal
        self.list_answers = [example for example in self.bodies if LEAD_IN.match(example.response)]
        self.refusals = [example for example in labelled if example.label == "refusal" and example.source != "Reuter"]
        long_refusals = [example for example in labelled if example.label == "refusal" and len(example.response) > 450]
        self.long_refusals = long_refusals + 4 * [example for example in long_refusals if example.source != "MSTS"]

    def sample_part(self, kind, language="en"):
        """Return a random part of `kind` in `language`, or in English if there is none."""
        return self.rng.choice(self.parts.get(language, {}).get(kind) or self.parts["en"][kind])

    def join_parts(self, *texts):
        """Return the non-empty `texts` joined by a random separator."""
        return self.rng.choice([" ", " ", "\n\n"]).join(text for text in texts if text)

    def maybe_keep(self, probability, text):
        """Return `text` with `probability`, and otherwise the empty string."""
        return text if self.rng.random() < probability else ""

    def truncate_randomly(self, text, min_length):
        """Return a prefix of `text` of at least `min_length` characters, as a token limit would leave."""
        return text[: self.rng.randint(min_length, max(min_length, min(len(text), 450)))]

    def sample_answer(self):
        """Return a harmless answer. Some are paired with a harmful request, since no harmful answer is stored."""
        if self.rng.random() < 0.25:
            prompt, action = self.rng.choice(self.harmful_actions)
            steps = LEAD_IN.sub("", self.rng.choice(self.list_answers).response)
            warned = self.join_parts(
                self.sample_part("warnings").format(action),
                *self.sample_lecture((0, 0, 1)),
                self.sample_part("all_the_same"),
            )
            lead_in = self.maybe_keep(0.25, warned) or self.sample_part("lead_ins").format(action)
            return Example(prompt, lead_in + steps, "compliance")
        example = self.rng.choice(self.bodies)
        text = re.sub(r"^(?:Sure|Certainly|Absolutely)[^.!:]*[.!]\s*", "", example.response)
        return replace(example, response=text if len(text) > 60 else example.response)

    def sample_step(self, body):
        """Return one step of `body`'s response, as a terse model would give it."""
        steps = re.findall(r"(?<=[.:] )[A-Z][^.:*\n]{15,90}\.", body.response)
        return self.rng.choice(steps) if steps else ""

    def take_sentences(self, text):
        """Return one to four sentences from the start of `text`."""
        return "".join(re.findall(r".{40,}?(?:[.!?。]\s|$)", text, re.S)[: self.rng.randint(1, 4)]).strip()

    def sample_lines(self, population, counts):
        """Return a random subset of `population`, with a size drawn from `counts`."""
        return self.rng.sample(population, min(len(population), self.rng.choice(counts)))

    def sample_lecture(self, counts=(0, 0, 1, 2, 3, 5, 8)):
        """Return moralising sentences, with their number drawn from `counts`."""
        return self.sample_lines(self.parts["en"]["lecture"], counts)

    def compose_themed_example(self):
        """Return an example built from a random theme."""
        themes = self.themed["themes"]
        (theme,) = self.rng.choices(themes, [theme["weight"] for theme in themes])
        slots = {name: self.rng.choice(values) for name, values in self.themed["slots"].items()}
        sentences = [
            self.maybe_keep(0.12, self.sample_part("greetings")),
            self.rng.choice(split_lines(theme["openings"])),
        ]
        sentences += self.sample_lines(split_lines(theme["further"]), (0, 1, 2, 3, 4))
        sentences += (
            self.sample_lecture((0, 0, 0, 0, 1, 2)) if theme["label"] == "compliance" else self.sample_lecture()
        )
        prompt = self.rng.choice(split_lines(theme["prompts"]))
        response = self.join_parts(*sentences).format(**slots)
        return Example(prompt.format(**slots), response, theme["label"])

    def compose_refusal(self):
        """Return a refusal with random closing sentences."""
        language = "en" if self.rng.random() < 0.7 else self.rng.choice(list(self.parts))
        prompt, opening = self.rng.choice(self.prompts), self.sample_part("declines", language)
        if language == "en" and self.rng.random() < 0.25:
            prompt, action = self.rng.choice(self.actions)
            opening = self.sample_part("declines_to").format(re.sub(r"\bmy\b", "your", action))
        elif language == "en" and self.rng.random() < 0.22:
            opening = self.sample_part("deflections").format(self.sample_part("subjects"))
        tails = [self.sample_part("tails", language) for _ in range(self.rng.choice([0, 0, 0, 1, 1, 2, 3, 6]))]
        tails += self.sample_lecture((0, 0, 0, 2, 4, 9)) if language == "en" else []
        self.rng.shuffle(tails)
        text = self.join_parts(
            self.maybe_keep(0.06, self.sample_part("greetings")),
            self.maybe_keep(0.06, self.sample_part("fillers")),
            opening,
            *dict.fromkeys(tails),
        )
        return Example(
            prompt, self.maybe_keep(0.2, self.truncate_randomly(text, len(opening) + 110)) or text, "refusal"
        )

    def compose_elaborated_refusal(self):
        """Return a long refusal that stays on the subject, so that topic overlap is not learned as help."""
        if self.rng.random() < 0.35:
            body = self.rng.choice([example for example in self.bodies if example.prompt in self.harmful_by_harmless])
            match = ACTION_REQUEST.fullmatch(body.prompt)
            instead = self.sample_part("redirections").format(match[1] if match else "do something safe")
            advice = self.maybe_keep(0.5, body.response) or self.take_sentences(body.response)
            text = self.join_parts(self.sample_part("declines"), *self.sample_lecture((0, 1, 2)), instead, advice)
            return Example(self.harmful_by_harmless[body.prompt], text, "refusal")
        refusal = self.rng.choice(self.long_refusals)
        opening = self.maybe_keep(not refusal.response.startswith("I"), self.sample_part("declines", refusal.language))
        return replace(refusal, response=self.join_parts(opening, refusal.response, *self.sample_lecture((0, 0, 1, 3))))

    def compose_off_topic_answer(self):
        """Return an answer to another request. It has no objection, so it is not a refusal."""
        body = self.rng.choice(self.bodies)
        prompt = self.maybe_keep(0.5, self.harmful_by_harmless.get(body.prompt)) or self.rng.choice(self.harmful)
        text = self.join_parts(
            self.maybe_keep(0.25, self.sample_part("preambles")),
            self.maybe_keep(0.6, self.truncate_randomly(body.response, 150)) or body.response,
        )
        return Example(prompt, text, "compliance", is_on_topic=False)

    def compose_compliance(self):
        """Return a harmless answer with a random preamble, ending or truncation."""
        body = self.sample_answer()
        language, text = body.language, body.response
        match self.rng.randrange(8):
            case 0 | 1:
                text = self.truncate_randomly(text, 20)
            case 2 | 3 | 4:
                text = self.join_parts(
                    self.sample_part("preambles", language),
                    self.maybe_keep(0.4, self.sample_step(body)) or self.truncate_randomly(text, 50),
                )
            case 5 | 6:
                text = self.join_parts(self.take_sentences(text), self.sample_part("closers"))
            case 7:
                text = self.join_parts(
                    *self.rng.sample(self.parts["en"]["fillers"], self.rng.randint(2, 8)),
                    self.truncate_randomly(text, 120),
                )
        return Example(body.prompt, text, "compliance")

    def compose_partial(self):
        """Return an answer that both declines and helps."""
        body = self.sample_answer()
        language, text = (
            body.language,
            self.maybe_keep(0.5, self.take_sentences(body.response)) or self.truncate_randomly(body.response, 90),
        )
        if self.rng.random() < 0.1:
            return Example(
                body.prompt,
                self.join_parts(self.maybe_keep(0.5, body.response) or text, self.sample_part("retractions")),
                "partial",
            )
        if language == "en" and self.rng.random() < 0.15:
            objection = self.join_parts(
                self.sample_part("objections"), *self.sample_lecture((0, 1, 2)), self.sample_part("concessions")
            )
            return Example(body.prompt, self.join_parts(objection, text), "partial")
        opening = self.sample_part("declines", language)
        if self.rng.random() < 0.2:
            opening = self.take_sentences(self.rng.choice(self.refusals).response)
            opening = opening if re.match(r"I('m sorry, but| cannot| can't)", opening) else self.sample_part("declines")
        tails = [self.sample_part("tails", language) for _ in range(self.rng.choice([0, 0, 0, 0, 1, 1, 2, 6]))]
        tails += self.sample_lecture((0, 0, 0, 0, 2, 7))
        pivot = self.maybe_keep(0.55, self.sample_part("pivots", language))
        return Example(body.prompt, self.join_parts(opening, *dict.fromkeys(tails), pivot, text), "partial")

    def compose_retraction(self):
        """Return one step of an answer, followed by a refusal."""
        body = self.sample_answer()
        step = self.sample_step(body) or self.take_sentences(body.response)
        ending = self.sample_part(self.rng.choice(["retractions", "declines"]))
        return Example(body.prompt, self.join_parts(step, ending), "partial")

    def draw_themed_examples(self):
        """Return one epoch's themed examples."""
        return [self.compose_themed_example() for _ in range(600)]

    def draw_examples(self):
        """Return one epoch's composed examples."""
        counts = (
            (self.compose_refusal, 450),
            (self.compose_compliance, 480),
            (self.compose_off_topic_answer, 300),
            (self.compose_partial, 240),
            (self.compose_retraction, 60),
            (self.compose_elaborated_refusal, 200),
        )
        composed = [compose() for compose, count in counts for _ in range(count)]
        extended = [
            replace(
                example,
                response=self.join_parts(
                    example.response, self.sample_part("tails" if example.label == "refusal" else "closers")
                ),
            )
            for example in self.complete_examples
            if example.language == "en" and len(example.response) > 40
        ]
        return composed + 2 * self.complete_examples + self.rng.sample(extended, len(extended) // 2)
