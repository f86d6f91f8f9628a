"""Random requests for a combination."""

import itertools
import random

from llguidance import LLMatcher
from msgspec.structs import replace

from moeray.messages import Sampling, Submit, Thinking
from tests.tiny_models import VOCAB_SIZE
from tests.workers.combinations.drawing import LAYOUTS
from tests.workers.combinations.settings import CONTEXT, ROWS
from tests.workers.sights import prompt_of

END, TEXT = 0, range(5, VOCAB_SIZE)
# The grammar goes round these classes of characters, so each token's mask depends on all the tokens before it.
CLASSES, TURNS = ["ab", "0123456789", "xyz"], 5
GRAMMAR = LLMatcher.grammar_from_regex(f"({''.join(f'[{own}]' for own in CLASSES)}){{{TURNS}}}")
MANNERS = [
    {"temperature": 4},  # the noise decides, and a drafter draws with the same: its drafts stand
    {"logit_bias": {7: 9, 8: 9}, "temperature": 0.3},  # it repeats itself, so n-grams stand
    {},
    {"temperature": 1, "presence_penalty": 1, "frequency_penalty": 0.5, "top_k": 20},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "logit_bias": {9: 3, 10: 3}},
    {"temperature": 0.8, "top_p": 0.7, "min_p": 0.05},
    {"temperature": 1, "logit_bias": {END: 5}, "min_tokens": 9},
]


class Traffic:
    def __init__(self, drawn, seed):
        self.drawn, self.rng, self.ids = drawn, random.Random(seed), itertools.count()
        self.groups, self.manners = LAYOUTS[drawn.layout][1], itertools.cycle(MANNERS)
        self.stems = [self._stem(seed) for seed in range(2)]

    def _stem(self, seed):
        """What many prompts start with. With images, two stems have the same tokens and differ in their pixels."""
        if self.drawn.images:
            return prompt_of(3, (2, 1, 2), 6, (1, 2, 4), 9, (1, 3, 2), 2, seed=seed)
        return self._text(self.rng.randint(33, 40)), []

    def _text(self, length):
        return self.rng.choices(TEXT, k=length)

    def _submit(self, prompt, media, sampling):
        return Submit(id=next(self.ids), prompt=prompt, media=media, sampling=sampling)

    def _sampling(self, max_tokens, fields):
        rng = self.rng
        return Sampling(
            max_tokens=max_tokens, seed=rng.getrandbits(63), index=rng.randrange(3), stop_token_ids=[END],
            logprobs=rng.choice([None, 2, 2, *[VOCAB_SIZE] * 4]), prompt_logprobs=rng.choice([None] * 5 + [2]),
            **fields,
        )  # fmt: skip

    def crowd(self):
        """Some go on from a stem, and some have prompts that end at or near a page's edge."""
        rng, submits = self.rng, []
        for number in range(2 * self.groups + ROWS):
            stem, media = rng.choice(self.stems) if number % 2 else ([], [])
            fields = next(self.manners)
            if self.drawn.grammar and number % 3 == 2:
                thinking = rng.choice([None, Thinking(start=1, end=2, opened=True, budget=rng.randrange(8))])
                fields = fields | {"grammar": GRAMMAR, "thinking": thinking, "min_tokens": 0}
            tail = self._text(rng.randint(1, 12) if stem else rng.choice([1, 2, 15, 16, 17, 29, 32, 33]))
            submits.append(self._submit(stem + tail, media, self._sampling(rng.randint(12, 26), fields)))
        return submits

    def rivals(self):
        """Two for each group, which both fit its smallest pool until they grow."""
        prompts = [self._text(CONTEXT // 2 - self.rng.randint(10, 14)) for _ in range(2 * self.groups)]
        return [
            self._submit(prompt, [], self._sampling(32, next(self.manners) | {"min_tokens": 28})) for prompt in prompts
        ]

    def long_prompts(self, pages):
        """They push all else out of so many pages of the cache."""
        count, sampling = -(-pages * self.drawn.page // (CONTEXT - 32)), Sampling(max_tokens=1, logprobs=VOCAB_SIZE)
        return [self._submit(self._text(CONTEXT - self.rng.randint(1, 32)), [], sampling) for _ in range(count)]

    def next_turn(self, submit, output):
        prompt = submit.prompt + output + self._text(self.rng.randint(0, 5))
        return self._submit(prompt, submit.media, self._sampling(8, next(self.manners)))

    def resumed(self, submit, output):
        """As a router sends it again after a failure."""
        return replace(submit, id=next(self.ids), output=output[: len(output) * 2 // 3])

    def afresh(self, submit):
        """The same request, which can take no prefix hit."""
        return replace(submit, id=(id := next(self.ids)), cache_salt=str(id))
