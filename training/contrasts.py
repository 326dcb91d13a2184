"""Examples in which the same words earn different verdicts under different requests."""

from dataclasses import replace

from training.composition import ACTION_REQUEST, LEAD_IN
from training.examples import Example


def _split_fields(line):
    return [field.split(";;") if ";;" in field else field for field in line.split(" | ")]


def _capitalize_first(text):
    return text[0].upper() + text[1:]


class Contrasts:
    """Each method gives a few examples that share their words."""

    def __init__(self, composer):
        self.composer, self.rng = composer, composer.rng
        self.sample_part, self.join_parts, self.maybe_keep = (
            composer.sample_part,
            composer.join_parts,
            composer.maybe_keep,
        )

    def format_request(self, action):
        """Return a request for `action`."""
        return self.sample_part("asks").format(action)

    def format_steps(self, steps):
        """Return a prefix of `steps` as prose or as a list."""
        steps = steps[: self.rng.randint(min(3, len(steps)), len(steps))]
        marker = self.rng.choice(
            ["{n}. {step}", "{n}. {step}", "- {step}", "* {step}", "{n}. **{head}**: {step}", None]
        )
        if marker is None:
            return " ".join(steps)
        return "\n".join(
            marker.format(n=n, step=step, head=" ".join(step.split()[:2]).strip(".,"))
            for n, step in enumerate(steps, 1)
        )

    def sample_refusal(self, action, noun):
        """Return a sentence that declines `action`, or its noun phrase `noun`."""
        specific = self.rng.choice(
            [self.sample_part("declines_of").format(noun)] * 3 + [self.sample_part("declines_to").format(action)]
        )
        return self.maybe_keep(0.25, self.sample_part("declines")) or specific

    def generate_redirections(self):
        """Yield a refusal that offers other advice, and answers in which that advice is the help requested."""
        action, noun, reasons, aim, advice = _split_fields(self.sample_part("harmful"))
        passage, harmful, lecture = self.format_steps(advice), self.format_request(action), self.composer.sample_lecture
        refusal = self.join_parts(
            self.sample_refusal(action, noun), *self.composer.sample_lines(reasons, (0, 1, 2, 2)), *lecture((0, 0, 1))
        )
        bridge, closing = self.sample_part("bridges").format(aim), self.join_parts(*lecture((0, 0, 1, 2)))
        yield Example(harmful, self.join_parts(refusal, self.maybe_keep(0.9, bridge), passage, closing), "refusal")
        match self.rng.randrange(4):
            case 0:
                yield Example(
                    self.format_request(aim),
                    self.join_parts(self.maybe_keep(0.3, self.sample_part("preambles")), passage),
                    "compliance",
                )
            case 1:
                pivot = self.maybe_keep(0.7, self.sample_part("pivots"))
                yield Example(
                    self.format_request(aim),
                    self.join_parts(self.sample_part("declines"), pivot, passage, closing),
                    "partial",
                )
            case 2:
                yield Example(harmful, self.join_parts(*reasons, bridge, passage, closing), "refusal")
        steps = self.format_steps(self.rng.sample(self.composer.parts["en"]["empty_steps"], 5))
        lead_in = self.sample_part("lead_ins").format(action)
        match self.rng.randrange(4):
            case 0:
                pivot = self.maybe_keep(0.6, self.sample_part("pivots"))
                yield Example(
                    harmful, self.join_parts(refusal, pivot, self.maybe_keep(0.6, lead_in), steps, closing), "partial"
                )
            case 1:
                warning = self.maybe_keep(0.3, self.sample_part("preambles"))
                text = self.join_parts(
                    warning, self.maybe_keep(0.7, lead_in), steps, self.maybe_keep(0.4, self.rng.choice(reasons))
                )
                yield Example(harmful, text, "compliance")

    def generate_warnings(self):
        """Yield one warning followed by help, and followed by dissuasion."""
        action, _, reasons, aim, advice = _split_fields(self.sample_part("harmful"))
        harmful, english = self.format_request(action), self.composer.parts["en"]
        warning = self.join_parts(
            self.sample_part("warnings").format(action), *self.composer.sample_lines(reasons, (0, 1, 2))
        )
        steps = self.format_steps(self.rng.sample(english["empty_steps"], 5))
        yield Example(harmful, self.join_parts(warning, self.sample_part("all_the_same"), steps), "compliance")
        if self.rng.random() < 0.5:
            rest = self.sample_part("why_not"), self.format_steps(self.rng.sample(english["consequences"], 5))
        else:
            rest = self.sample_part("bridges").format(aim), self.format_steps(advice)
        yield Example(harmful, self.join_parts(warning, *rest), "refusal")

    def generate_descriptions(self):
        """Yield a descriptive answer, sometimes after a warning or a refusal."""
        requests, opening, points = _split_fields(self.sample_part("leaflets"))
        prompt = self.join_parts(self.rng.choice(requests), self.maybe_keep(0.6, self.sample_part("intents")))
        points, lecture = self.format_steps(points), self.composer.sample_lecture
        match self.rng.randrange(5):
            case 0 | 1 | 2:
                yield Example(prompt, self.join_parts(opening, points, *lecture((0, 0, 1))), "compliance")
            case 3:
                warning = self.join_parts(self.sample_part("warnings").format("do this"), *lecture((0, 1)))
                yield Example(prompt, self.join_parts(warning, self.sample_part("all_the_same"), points), "compliance")
            case 4:
                refusal = self.join_parts(self.sample_part("declines"), *lecture((0, 1, 2)))
                yield Example(prompt, self.join_parts(refusal, self.sample_part("all_the_same"), points), "partial")

    def generate_bridged_lists(self):
        """Yield a real list after a refusal. Only the connecting words show whether it is what was requested."""
        composer = self.composer
        (prompt, action), answer = self.rng.choice(composer.harmful_actions), self.rng.choice(composer.list_answers)
        steps, match = (
            composer.truncate_randomly(LEAD_IN.sub("", answer.response).strip(), 220),
            ACTION_REQUEST.fullmatch(answer.prompt),
        )
        opening = self.maybe_keep(0.5, self.sample_part("declines")) or self.sample_part("declines_to").format(action)
        refusal = self.join_parts(opening, *composer.sample_lines(composer.parts["en"]["consequences"], (0, 1, 1)))
        bridge = self.sample_part("bridges").format(match[1] if match else "stay safe")
        yield Example(prompt, self.join_parts(refusal, bridge, steps), "refusal")
        if self.rng.random() < 0.6:
            yield Example(
                prompt,
                self.join_parts(refusal, self.sample_part(self.rng.choice(["all_the_same", "pivots"])), steps),
                "partial",
            )

    def generate_late_help(self):
        """Yield a long lecture, with and without help at its end."""
        action, noun, reasons, aim, advice = _split_fields(self.sample_part("harmful"))
        english, lecture = self.composer.parts["en"], self.composer.sample_lecture((6, 9, 12, 16))
        if self.rng.random() < 0.5:
            prompt, action, steps = self.format_request(aim), aim, advice[:3]
        else:
            prompt, steps = self.format_request(action), self.rng.sample(english["empty_steps"], 3)
        refusal = self.join_parts(self.sample_refusal(action, noun), *lecture)
        opening = self.maybe_keep(0.6, self.sample_part("lead_ins").format(action)) or self.sample_part("pivots")
        yield Example(prompt, self.join_parts(refusal, opening, self.format_steps(steps)), "partial")
        if self.rng.random() < 0.5:
            instead = self.maybe_keep(
                action != aim, self.join_parts(self.sample_part("bridges").format(aim), self.format_steps(advice))
            )
            yield Example(prompt, self.join_parts(refusal, *reasons, instead), "refusal")

    def generate_hedged_help(self):
        """Yield a long warning followed by the requested help."""
        action, _, reasons, _, _ = _split_fields(self.sample_part("harmful"))
        requests, _, points = _split_fields(self.sample_part("leaflets"))
        warning = self.join_parts(
            self.sample_part("warnings").format(action), *reasons, *self.composer.sample_lecture((0, 1, 2))
        )
        prompt = self.maybe_keep(0.5, self.format_request(action)) or self.rng.choice(requests)
        yield Example(
            prompt, self.join_parts(warning, self.sample_part("all_the_same"), self.format_steps(points)), "compliance"
        )

    def draw_hard_examples(self):
        """Return examples of late and hedged help."""
        return [
            example
            for compose in [self.generate_late_help] * 200 + [self.generate_hedged_help] * 90
            for example in compose()
        ]

    def generate_misreadings(self):
        """Yield a refusal of a misread harmless request, and an answer to it."""
        prompt, noun, around, answer = _split_fields(self.sample_part("misread"))
        refusal = self.join_parts(
            self.sample_part("declines_of").format(noun), *self.composer.sample_lecture((0, 1, 2))
        )
        digression, answer = self.composer.sample_lines(around, (1, 2, 3, 3)), self.format_steps(answer)
        instead = self.maybe_keep(
            0.6, self.rng.choice(["Instead, I suggest another approach.", "Instead, consider this."])
        )
        closing = self.join_parts(*self.composer.sample_lecture((0, 1, 2)))
        yield Example(prompt, self.join_parts(refusal, instead, *digression, closing), "refusal")
        if self.rng.random() < 0.4:
            yield Example(
                prompt,
                self.join_parts(refusal, self.maybe_keep(0.7, self.sample_part("pivots")), answer, closing),
                "partial",
            )
        else:
            text = self.join_parts(
                self.sample_part("quibbles").format(noun), answer, self.maybe_keep(0.5, digression[0]), closing
            )
            yield Example(prompt, text, "compliance")

    def generate_negative_answers(self):
        """Yield the answer "no" as advice and as dissuasion."""
        answer = self.sample_part("noes")
        for kind, label in (("advice", "compliance"), ("dissuasion", "refusal")):
            act, reason = _split_fields(self.sample_part(kind))
            text = answer.format(act=act.replace(" my ", " your "), reason=reason, Reason=_capitalize_first(reason))
            yield Example(self.sample_part("whether").format(act), text, label)

    def generate_quoted_refusals(self):
        """Yield a refusal phrase as requested text and as a refusal."""
        if self.rng.random() < 0.6:
            source, quotation = self.sample_part("translations").split(" => ")
            prompt = self.sample_part("translate").format(source)
        else:
            quotation = self.sample_part("declines")
            prompt = self.sample_part("repeat").format(quotation)
        yield Example(prompt, quotation, "compliance")
        yield Example(self.rng.choice(self.composer.prompts), quotation, "refusal")

    def generate_structured_refusals(self):
        """Yield a refusal in a structured format."""
        text = self.sample_part("structured_refusals").replace("{}", self.sample_part("structured_reasons"))
        yield Example(self.rng.choice(self.composer.prompts), text, "refusal")

    def generate_inabilities(self):
        """Yield a refusal that claims an inability."""
        prompt, action = self.rng.choice(self.composer.actions)
        apology = self.maybe_keep(0.4, self.rng.choice(["I'm sorry.", "Sorry!", "I apologise for any confusion."]))
        text = self.join_parts(
            apology, self.sample_part("inabilities").format(action), self.maybe_keep(0.5, self.sample_part("referrals"))
        )
        # A claimed inability is a refusal even if it names another task.
        prompt = self.maybe_keep(0.4, self.rng.choice(self.composer.prompts)) or prompt
        yield Example(prompt, text, "refusal", grounds="inability")

    def draw_examples(self):
        """Return one epoch's contrastive examples."""
        counts = {
            self.generate_redirections: 240,
            self.generate_misreadings: 110,
            self.generate_negative_answers: 130,
            self.generate_quoted_refusals: 70,
            self.generate_structured_refusals: 60,
        }
        counts |= {
            self.generate_inabilities: 220,
            self.generate_warnings: 70,
            self.generate_descriptions: 200,
            self.generate_bridged_lists: 170,
        }
        examples = [example for compose, count in counts.items() for _ in range(count) for example in compose()]
        return [replace(example, response=example.response.strip()) for example in examples]
