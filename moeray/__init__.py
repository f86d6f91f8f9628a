"""moeray serves mixture-of-experts language models on a Ray cluster. The names in `__all__` are its Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moeray.errors import StartupError
    from moeray.serving.application import build_app
    from moeray.serving.errors import GenerationError, RequestError
    from moeray.serving.llm import LLM
    from moeray.serving.outputs import CompletionOutput, Logprob, RequestOutput, StreamOutput
    from moeray.serving.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "GenerationError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StreamOutput",
    "StructuredOutputsParams",
    "build_app",
]

# The lightest first.
_HOMES = (
    "errors",
    "serving.errors",
    "serving.sampling_params",
    "serving.outputs",
    "serving.llm",
    "serving.application",
)


def __getattr__(name: str) -> Any:
    """Imports on first use: workers and schedulers import this package too, and need none of these."""
    if name in __all__:
        for home in _HOMES:
            if value := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
                return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
