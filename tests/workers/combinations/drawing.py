"""Gives each seed a combination of features, which takes in as many pairs that the seeds before it lack as it can."""

import functools
import itertools
import random
from collections import namedtuple

from tests import tiny_models
from tests.devices import ON_GPU

DENSE, HYBRID = {"llama", "qwen3", "qwen3_5"}, {"qwen3_5", "qwen3_5_moe"}
WITH_MTP, V4 = HYBRID | {"deepseek_v3", "deepseek_v32"}, {"deepseek_v4", "deepseek_v41"}
DEEPSEEK = V4 | {"deepseek_v2", "deepseek_v3", "deepseek_v32"}
FAMILIES = HYBRID | V4 | set(tiny_models.FAMILIES)
LAYOUTS = {  # the tensor, data and pipeline parallel sizes
    "one": (1, 1, 1), "tp2": (2, 1, 1), "dp2": (1, 2, 1), "pp2": (1, 1, 2), "tp4": (4, 1, 1), "dp3": (1, 3, 1),
    "tp2_dp2": (2, 2, 1), "tp2_pp2": (2, 1, 2), "dp2_pp2": (1, 2, 2),
}  # fmt: skip
GROUPED, STAGED = ({name for name in LAYOUTS if kind in name} for kind in ("dp", "pp"))
CONVERTED, COMPRESSED = {"fp8", "int8", "int4"}, {"w4a16_asymmetric", "nvfp4"}
SWITCHES = ["context", "graphs", "deterministic", "grammar", "images", "prefix", "preemption", "spill"]
AXES = {
    "family": sorted(FAMILIES),
    "layout": list(LAYOUTS),
    "experts": ["cut", "whole", "balanced"],
    "dtype": ["float32", "bfloat16"],
    "weights": ["plain", "block_fp8", *sorted(CONVERTED), *sorted(COMPRESSED)],
    "kv": ["auto", "fp8", "int8"],
    "drafter": ["none", "ngram", "mtp", "dflash", "dspark"],
    "budget": [11, 32, 256],  # tokens in a step
    "page": [16, 32],
} | {name: [False, True] for name in SWITCHES}
GIVEN = [{"deterministic": True}, *[{"deterministic": False}] * 7]  # to seeds in turn: a CPU is slow at it
if ON_GPU:  # each shape must be compiled, and ranks take turns on the card
    _HALF, _ALONE = {"dtype": "bfloat16"}, {"layout": "one"}
    GIVEN = [_HALF | _ALONE, _HALF, {"dtype": "float32"} | _ALONE, _HALF | _ALONE, _HALF | _ALONE, {}]
    AXES |= {
        "family": sorted(DEEPSEEK - {"deepseek_v2"} | {"glm4_moe", "qwen3_moe", "qwen3_5_moe"}),
        "layout": ["one", "tp2", "dp2", "pp2"],
        "weights": ["plain", "block_fp8", "fp8", "int4"],
        "budget": [11, 32],
        "page": [16],
    }
Combination = namedtuple("Combination", AXES)

YES, NO, DRAFTERS = {True}, {False}, set(AXES["drafter"]) - {"none"}
# The words of each refusal, and what it refuses.
REFUSALS = {
    "drafts do not pass through pipeline stages": {"layout": STAGED, "drafter": DRAFTERS},
    "holds no mtp head": {"drafter": {"mtp"}, "family": FAMILIES - WITH_MTP},
    "holds no dspark head": {"drafter": {"dspark"}, "family": FAMILIES - {"deepseek_v41"}},
    "DFlash reads one residual stream": {"drafter": {"dflash"}, "family": V4},
    "do not support --pipeline-parallel-size": {"family": V4, "layout": STAGED},
    "do not support --deterministic": {"family": V4, "deterministic": YES},
    "do not support --kv-cache-dtype": {"family": V4, "kv": {"fp8", "int8"}},
    "--enable-context-parallel works with the DeepSeek models": {"context": YES, "family": FAMILIES - DEEPSEEK},
    "--enable-context-parallel shares a prompt among groups": {"context": YES, "layout": set(LAYOUTS) - GROUPED},
    "--enable-eplb moves whole experts between ranks": {"experts": {"balanced"}, "layout": {"one", "pp2"}},
    "--enable-eplb changes the order": {"experts": {"balanced"}, "deterministic": YES},
    "no experts to balance": {"experts": {"balanced"}, "family": DENSE},
    "expert channels do not divide": {"experts": {"cut"}, "layout": {"dp3"}, "family": FAMILIES - DENSE},
    "needs multiples of 32": {"drafter": {"dflash"}, "layout": {"tp4"}, "weights": {"fp8", "int8"}},
    "--kv-offloading-size extends the prefix cache": {"spill": YES, "prefix": NO},
}
if ON_GPU:
    REFUSALS["--enable-context-parallel shares only steps of more than"] = {"context": YES, "graphs": YES}
NEVER_DRAWN = [
    {"images": YES, "family": FAMILIES - HYBRID},  # a router refuses the request
    {"family": V4, "weights": COMPRESSED},  # the library does not know their tensors' names
]
SWEEP, REFUSED_EVERY = 160, 10  # seeds


def refusals_of(chosen):
    """The words of those that apply."""
    return [words for words, rule in REFUSALS.items() if _meets(chosen, rule)]


def _meets(chosen, rule):
    return all(chosen.get(axis) in values for axis, values in rule.items())


def _completed(chosen, rng, refusal=None):
    """`chosen` with a value on every axis, such that nothing but `refusal` is against it. None if there is none."""
    if any(_meets(chosen, rule) for rule in NEVER_DRAWN) or set(refusals_of(chosen)) - {refusal}:
        return None
    if not (axis := next((axis for axis in _HARDEST_FIRST if axis not in chosen), None)):
        return chosen
    values = [value for value in AXES[axis] if value in REFUSALS.get(refusal, {}).get(axis, AXES[axis])]
    tries = (_completed(chosen | {axis: value}, rng, refusal) for value in rng.sample(values, len(values)))
    return next(filter(None, tries), None)


_HARDEST_FIRST = list(dict.fromkeys(["family", "layout", "drafter", "context", "experts", *AXES]))


def pairs_of(chosen):
    """Those that it vouches for. Float32's comparison is far sharper, so on a CPU bfloat16 vouches only for its own."""
    pairs = itertools.combinations([(axis, chosen[axis]) for axis in AXES], 2)
    return {pair for pair in pairs if ON_GPU or chosen["dtype"] == "float32" or ("dtype", "bfloat16") in pair}


@functools.cache
def working_pairs():
    """Every two features that some combination has without being refused."""
    features, rng = [(axis, value) for axis in AXES for value in AXES[axis]], random.Random(0)
    return [(a, b) for a, b in itertools.combinations(features, 2) if a[0] != b[0] and _completed(dict([a, b]), rng)]


def _improved(chosen, kept, unseen, rng):
    """Changes one axis at a time, but for those `kept`, to the value that gives the most unseen pairs."""
    for axis in rng.sample(others := [axis for axis in AXES if axis not in kept], len(others)):
        near = (_completed(chosen | {axis: value}, rng) for value in [chosen[axis], *AXES[axis]])
        chosen = max(filter(None, near), key=lambda own: len(pairs_of(own) & unseen))
    return chosen


@functools.cache
def sweep(number):
    """The combinations of `SWEEP` seeds. Those of different sweeps differ."""
    rng, unseen, drawn = random.Random(number), set(), []
    refusals, givens = itertools.cycle(rng.sample(list(REFUSALS), len(REFUSALS))), itertools.cycle(GIVEN)
    for seed in range(SWEEP):
        if is_refused(seed):
            drawn.append(next(filter(None, (_completed({}, rng, words) for words in refusals))))
            continue
        unseen, given = unseen or set(working_pairs()), next(givens)
        pairs = [pair for pair in working_pairs() if pair in unseen]
        rng.shuffle(pairs)
        pairs.sort(key=lambda pair: (pair[0][0] != "family", pair[1] not in given.items()))  # the hardest to take in
        for pair in [*pairs, ()]:
            if chosen := _completed({"dtype": "float32"} | (kept := dict(pair) | given), rng):
                break
        drawn.append(_improved(chosen, kept, unseen, rng))
        unseen -= pairs_of(drawn[-1])
    return drawn


def is_refused(seed):
    return seed % SWEEP % REFUSED_EVERY == REFUSED_EVERY - 1


def combination(seed):
    return Combination(**sweep(seed // SWEEP)[seed % SWEEP])


def combination_with(features, seed):
    """The seed draws the rest."""
    return Combination(**_completed(features, random.Random(seed)))
