"""The sampling values and end tokens that a model's authors chose."""

from pathlib import Path
from typing import Any

from moeray.errors import StartupError
from moeray.serving.errors import RequestError
from moeray.serving.sampling_params import SamplingParams
from moeray.serving.text.model_files import read_json

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class ModelDefaults:
    def __init__(self, folder: Path, hf_overrides: dict[str, Any]) -> None:
        generation = read_json(folder / "generation_config.json")
        config = read_json(folder / "config.json") | hf_overrides
        ends = [source.get("eos_token_id") for source in (generation, config, config.get("text_config") or {})]
        listed = [token for end in ends for token in (end if isinstance(end, list) else [end])]
        self.end_tokens = {token for token in listed if isinstance(token, int)}

        self._values: dict[str, Any] = _NEUTRAL | {k: generation[k] for k in _NEUTRAL if generation.get(k) is not None}
        if generation.get("do_sample") is False:
            self._values["temperature"] = 0.0
        self.max_tokens: int | None = generation.get("max_new_tokens")
        try:
            SamplingParams(**self._values, max_tokens=self.max_tokens)
        except RequestError as error:
            raise StartupError(f"in {folder / 'generation_config.json'}, {error}") from error

    def fill(self, params: SamplingParams) -> dict[str, Any]:
        """The sampling values of `params`, with the model's in place of each None."""
        return {name: own if (value := getattr(params, name)) is None else value for name, own in self._values.items()}
