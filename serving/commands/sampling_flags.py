"""The flags of the commands that generate text. Their names are those of a request's fields."""

import msgspec

from moeray.serving.commands.engine_flags import Flag, flags_for


class _Sampling(msgspec.Struct):
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: list[str] = []
    thinking_token_budget: int | None = None


_FLAGS = {
    "max_tokens": Flag("The longest reply.", above=0),
    "temperature": Flag("0 is greedy. This and the next four default to the model's generation_config.json."),
    "top_k": Flag("Draw from this many of the likeliest tokens."),
    "top_p": Flag("Draw from the likeliest tokens that make up this share."),
    "min_p": Flag("Drop tokens below this share of the likeliest."),
    "repetition_penalty": Flag("Above 1, tokens that were seen are less likely."),
    "seed": Flag("Makes the draws repeatable."),
    "stop": Flag("Text that ends a reply; repeat it for more."),
    "thinking_token_budget": Flag("The longest reasoning, for a model that thinks."),
}

sampling_flags = flags_for(_Sampling, _FLAGS, into="sampling", panel="Sampling")
