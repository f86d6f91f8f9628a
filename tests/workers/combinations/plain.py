"""The plain run, which judges a sequence: one CPU rank reads all its tokens in one step, with no other feature.

It reads the engine's own tokens, so one draw that a rounding tipped does not part the two for good. A rounding may also
tip the choice of an expert, of an indexer's pick or of a code in the cache, and that reaches every later token. So an
error above `EXACT` must be one that the plain run makes too, when its input is nudged by a few roundings.
A rare tip may take many tries to meet, but most sequences must need few.
"""

from collections import namedtuple
from unittest import mock

import numpy as np
import torch

from moeray.config import EngineConfig
from moeray.kernels.experts import run_experts
from moeray.kernels.filters import find_cutoffs_reference
from moeray.kernels.quantize import quantize_reference
from moeray.kernels.sampling import scramble
from moeray.messages import Admission, PageGrant, Sampling, Step
from moeray.workers import loading
from moeray.workers.checkpoint import open_tensors
from moeray.workers.collectives.group import Alone
from moeray.workers.hardware import choose_platform
from moeray.workers.layers import moe
from moeray.workers.startup import Startup
from tests.devices import DEVICE
from tests.tiny_models import VOCAB_SIZE
from tests.workers.combinations.settings import CONTEXT
from tests.workers.combinations.thrift import remembering_weights
from tests.workers.combinations.traffic import CLASSES, END, TURNS

EXACT = 5e-5  # a sequence's mean error in a logprob
NUDGES = {"float32": 1e-5, "bfloat16": 0.005, "fp8": 0.04}  # relative, by the type to which activations are rounded
USUAL_TRIES, MOST_TRIES = 8, 400
SLACK = np.array([1.5, 3])  # for errors, and for regrets, in which two logits' errors add up
MARGINS = [0, *(1e-4 * 2**power for power in range(17))]  # in logits

Verdict = namedtuple("Verdict", ["error", "tries"])


class Plain:
    """With `fp8_group` it rounds the routed experts' input, as a dispatch to experts in FP8 does."""

    def __init__(self, stored_numbers, rounding, fp8_group):
        sizes = {"max_num_seqs": 1, "max_num_batched_tokens": CONTEXT, "block_size": CONTEXT}
        others = {"device": "cpu", "speculative_config": {"method": "none"}, "num_gpu_blocks_override": 1}
        others["enable_expert_parallel"] = bool(fp8_group)  # keeps a shared expert apart from the routed ones
        config = EngineConfig(**stored_numbers, **sizes, **others)
        self.nudge, self.fp8_group = NUDGES[rounding], fp8_group
        self.runner, weights = Startup(config, choose_platform(config), Alone()).build(open_tensors(config))
        # --quantization rounds weights as they are read, and a GPU breaks some ties the other way.
        fetcher, reader = loading.fetcher, DEVICE if config.quantization else weights.device
        with mock.patch.object(loading, "fetcher", lambda *source: fetcher(*source[:-1], reader)):
            loading.load(weights, lambda progress: None)
        self.remembered = {}
        self.is_quantized = bool(weights.quantized)

    @torch.inference_mode()
    def logits(self, tokens, media, attempt=None):
        """After each token. Each odd `attempt` nudges the opposite way to the one before."""
        runner, model = self.runner, self.runner.model
        embed, intake = model.embed, model.intake

        def nudged(x):
            noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(attempt // 2))
            return (x * (1 + (-1) ** attempt * self.nudge * noise)).to(x.dtype)

        if attempt is not None and media:
            model.intake = lambda *inputs: (nudged((taken := intake(*inputs))[0]), taken[1])
        elif attempt is not None:
            model.embed = lambda ids: nudged(embed(ids))
        runner.admit(Admission(0, tokens, len(tokens), 0, Sampling(max_tokens=1), media=media))
        runner.kv.grant([PageGrant(0, 0, [0])])
        with mock.patch.object(moe, "run_experts", self._run_experts), remembering_weights(self.remembered):
            logits = model.logits(runner.forward(runner.table.advance(Step([0], [len(tokens)]))))
        model.embed, model.intake = embed, intake
        return logits

    def _run_experts(self, x, *others, **options):
        if self.fp8_group:
            values, scales = quantize_reference(x, self.fp8_group)
            x = (values.float() * scales.repeat_interleave(self.fp8_group, 1)).to(x.dtype)
        return run_experts(x, *others, **options)

    def judge(self, submit, updates):
        sampling, prompt = submit.sampling, submit.prompt
        tokens = prompt + submit.output + [token for update in updates for token in update.tokens]
        drawn = range(len(prompt + submit.output), len(tokens))
        logits, reported = self.logits(tokens[:-1], submit.media), _reported(submit, updates, drawn)
        logprobs = logits.log_softmax(-1)

        errors, regrets = [], []
        for place, entry in reported.items():
            expected = logprobs[place - 1, [tokens[place]]].tolist()
            expected += logprobs[place - 1, entry.top_ids].tolist()
            errors.append(np.abs(np.array([entry.logprob, *entry.top_logprobs]) - expected).mean())
        for place in drawn:
            if sampling.logprobs == VOCAB_SIZE and sampling.repetition_penalty == 1:  # then nothing excuses a draw
                own = torch.tensor(reported[place].top_logprobs)[np.argsort(reported[place].top_ids)]
                assert _regret(own, submit, tokens[: place + 1]) < 1e-3, f"its logprobs do not give token {place}"
            else:
                regrets.append(_regret(logits[place - 1], submit, tokens[: place + 1]))

        found, allowed, tries = np.array([np.mean(errors or 0), np.mean(regrets or 0)]), np.full(2, EXACT), 0
        while any(found > allowed) and tries < MOST_TRIES:
            moved = (self.logits(tokens[:-1], submit.media, tries).log_softmax(-1) - logprobs).abs().mean(-1)
            means = np.array([moved[[place - 1 for place in own]].mean() for own in (reported or drawn, drawn)])
            allowed, tries = np.maximum(allowed, EXACT + SLACK * means), tries + 1
        assert all(found <= allowed), (
            f"the mean error and regret are {found}, and rounding explains {allowed}\n"
            f"logprobs' errors from token {min(reported, default=None)}: {' '.join(f'{own:.1g}' for own in errors)}\n"
            f"draws' regrets from token {drawn.start}: {' '.join(f'{own:.1g}' for own in regrets)}"
        )
        return Verdict(found.max(), tries)


def _reported(submit, updates, drawn):
    """By their tokens' places, the logprobs, which must be all that were asked for."""
    sampling, reported = submit.sampling, {}
    of_prompt = range(1, len(submit.prompt) * (not submit.output))
    for places, count, entries in (
        (of_prompt, sampling.prompt_logprobs, [own for update in updates for own in update.prompt_logprobs or []]),
        (drawn, sampling.logprobs, [own for update in updates for own in update.logprobs or []]),
    ):
        assert [len(set(own.top_ids)) for own in entries] == ([] if count is None else [count] * len(places))
        reported |= zip(places, entries, strict=False)
    return reported


def _regret(logits, submit, tokens):
    """How far the logits would have to be off for the last of `tokens` to be drawn. Infinite if it is banned."""
    sampling, token = submit.sampling, tokens[-1]
    scores = logits = _ruled(logits, sampling, submit.prompt, tokens[len(submit.prompt) : -1])
    if sampling.temperature:
        key = scramble(scramble(np.array([sampling.seed]), np.zeros(1)), np.array([sampling.index]))
        bits = scramble(scramble(key, np.array([len(tokens) - 1])), np.arange(VOCAB_SIZE)) >> 32
        scores = logits - sampling.temperature * torch.from_numpy(np.log(-np.log1p(-(bits + 0.5) / 2**32)))

    def cutoff(widening):
        top_p, min_p = min(max(sampling.top_p + widening, 0), 1), sampling.min_p * np.exp(-widening)
        return find_cutoffs_reference(
            logits[None], torch.tensor([[sampling.temperature, sampling.top_k, top_p, min_p]])
        )

    def is_within(margin):
        rivals = logits >= min(cutoff(-margin) + margin, logits.max())
        return logits[token] >= cutoff(margin) - margin and scores[token] + margin >= scores[rivals].max()

    return next(filter(is_within, MARGINS), np.inf)


def _ruled(logits, sampling, prompt, output):
    """The logits after penalties, biases and bans."""
    logits, counts = logits.clone(), torch.bincount(torch.tensor(output, dtype=torch.long), minlength=VOCAB_SIZE)
    seen, penalty = list({*prompt, *output}), sampling.repetition_penalty
    logits[seen] = torch.minimum(logits[seen] / penalty, logits[seen] * penalty)
    logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    allowed = _allowed(sampling, output)
    return torch.full_like(logits, -torch.inf).index_put_([torch.tensor(allowed)], logits[allowed])


def _allowed(sampling, output):
    if not sampling.grammar:
        return [token for token in range(VOCAB_SIZE) if token != END or len(output) >= sampling.min_tokens]
    if thinking := sampling.thinking:
        if thinking.end not in output:
            return [thinking.end] if len(output) == thinking.budget else list(range(END + 1, VOCAB_SIZE))
        output = output[output.index(thinking.end) + 1 :]
    turn, place = divmod(len(output), len(CLASSES))
    return [END] if turn == TURNS else [3 + ord(character) - ord("!") for character in CLASSES[place]]
