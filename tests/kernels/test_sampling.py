import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from moeray.kernels.filters import find_cutoffs, find_cutoffs_reference
from moeray.kernels.logprobs import log_softmax, log_softmax_reference
from moeray.kernels.sampling import draw, draw_reference, scramble
from tests.cases import slow_but
from tests.devices import ON_GPU, assert_close

# temperature, top-k, top-p, min-p
SETTINGS = [(1, 0, 1, 0), (0.7, 20, 1, 0), (1.3, 0, 0.8, 0), (1, 0, 1, 0.1), (0.6, 20, 0.9, 0.05), (2, 3000, 0.99, 0)]
VOCAB = 151_936 if ON_GPU else 9000


def keys_for(count):
    return torch.tensor(scramble(np.zeros(count), np.arange(count)).view(np.int64))


def filtered_by_transformers(logits, temperature, top_k, top_p, min_p):
    scores = logits[None].double() / temperature
    for warper in TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        scores = warper(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("find", [find_cutoffs, find_cutoffs_reference], ids=["kernel", "reference"])
def test_cutoffs_keep_the_tokens_that_transformers_keeps(find):
    logits = 4 * torch.randn(len(SETTINGS), VOCAB)
    logits[:, ::3] = -torch.inf
    cutoffs = find(logits, torch.tensor(SETTINGS))
    for row, cutoff, settings in zip(logits, cutoffs, SETTINGS, strict=True):
        assert torch.equal((row >= cutoff) & row.isfinite(), filtered_by_transformers(row, *settings) > 0), settings


def test_top_k_keeps_all_when_fewer_tokens_are_allowed():
    logits = torch.full((1, VOCAB), -torch.inf)
    logits[0, [5, 4000]] = torch.tensor([80.0, -30.0])
    assert find_cutoffs(logits, torch.tensor([[1.0, 20, 1, 0]])) <= -30


@pytest.mark.parametrize("filtered", [False, True])
def test_draw_matches_its_reference(filtered):
    logits, temperatures = 2 * torch.randn(12, VOCAB), torch.tensor([0, 1e-4, 0.7, 1, 2, 50]).repeat(2)
    logits[6:, :5000] = -torch.inf
    arguments = logits, temperatures, keys_for(12), torch.full((12,), 4.0) if filtered else None
    assert torch.equal(draw(*arguments), draw_reference(*arguments))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_any_logits_give_a_token_that_exists(value):
    logits, settings = torch.full((2, 3000), value), torch.tensor([[0, 0, 1, 0], [1, 5, 0.9, 0.1]])
    tokens = draw(logits, settings[:, 0].clone(), keys_for(2), find_cutoffs(logits, settings))
    assert ((tokens >= 0) & (tokens < 3000)).all()


@pytest.mark.parametrize("settings", slow_but(SETTINGS[:5], SETTINGS[0], SETTINGS[4]))
def test_draws_follow_the_filtered_distribution(settings):
    """Chi-square over a vocabulary of several blocks. A CPU draws with the reference, which the kernel equals above."""
    sample, draws = (draw, 200_000) if ON_GPU else (draw_reference, 4000)
    logits = torch.randn(1, 5000) - 6
    logits[0, torch.randperm(5000)[:30]] = torch.randn(30) + 2
    cutoffs = find_cutoffs(logits, torch.tensor([settings], dtype=torch.float32))
    tokens = torch.cat([
        sample(logits.repeat(2000, 1), torch.full((2000,), float(settings[0])), keys, cutoffs.repeat(2000))
        for keys in keys_for(draws).split(2000)
    ])  # fmt: skip
    seen, expected = tokens.bincount(minlength=5000).double(), filtered_by_transformers(logits[0], *settings) * draws
    assert not seen[expected == 0].any()
    rare = expected < 10
    seen, expected = (torch.cat([counts[~rare], counts[rare].sum()[None]]) for counts in (seen, expected))
    cells = expected > 0
    statistic = ((seen - expected)[cells] ** 2 / expected[cells]).sum()
    assert torch.special.gammaincc((cells.sum() - 1).double() / 2, statistic / 2) > 1e-3


@pytest.mark.parametrize("vocab", [259, 20_011])
def test_log_softmax_matches_torch(vocab):
    logits = 30 * torch.randn(3, vocab)
    assert_close(log_softmax(logits), log_softmax_reference(logits))
