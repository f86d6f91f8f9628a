"""The settings of a router. Fields keep vLLM's names where the meaning is the same."""

import msgspec


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """How requests are read and guarded. What is loaded, the tokenizer included, is in `EngineConfig`."""

    served_model_name: str | None = None  # the model's id or path when None
    accept_any_model: bool = False  # answer requests that name another model, in place of a 404

    chat_template: str | None = None  # a file or the template itself, in place of the model's
    tool_call_parser: str | None = None  # None recognises the format from the template
    reasoning_parser: str | None = None

    api_key: str | None = None
    allowed_origins: list[str] = []  # web pages that may call from a browser

    max_body_bytes: int = 32 << 20
    max_queued_sequences: int = 4096  # beyond those that the engine can run at once
    stalled_client_seconds: float = 60.0  # a stream whose client reads nothing for this long is ended

    request_log: str | None = None  # a JSONL file
    request_log_text: bool = False  # also log prompts and replies
