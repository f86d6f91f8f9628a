"""A model's chat template, rendered as transformers renders it."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from moeray.errors import StartupError
from moeray.serving.errors import RequestError
from moeray.serving.text.deepseek import BY_MODEL_TYPE, V4Prompt
from moeray.serving.text.model_files import read_json
from moeray.serving.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        environment = _environment()
        try:
            self._template = environment.from_string(source)
            self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "give another with --chat-template"
            ) from error

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        if "enable_thinking" in variables and "enable_thinking" not in self.variables:  # as DeepSeek V3.1 names it
            defaults["thinking"] = variables["enable_thinking"]
        try:
            return self._template.render(self._named_tokens | defaults | variables | {"messages": messages})
        except Exception as error:  # a template is a program, and fails on odd input in any way that Python can
            raise RequestError(f"the model's chat template refused these messages: {error}", "messages") from error


Template = ChatTemplate | V4Prompt


def load_template(folder: Path, tokenizer: Tokenizer, override: str | None) -> Template | None:
    """`override` is a file or a template. None if there is no override and the model has no template."""
    written_here = BY_MODEL_TYPE.get(str(read_json(folder / "config.json").get("model_type")).removesuffix("_text"))
    if written_here and override is None:  # V4.1's later Jinja template refuses most of the protocols' efforts
        return written_here()
    source = _models_own(folder, tokenizer) if override is None else _given(override)
    return ChatTemplate(source, tokenizer.named_tokens) if source else None


def _given(override: str) -> str:
    if os.path.isfile(path := os.path.expanduser(override)):
        return _read(Path(path))
    if "{{" not in override and "{%" not in override:
        raise StartupError(f"--chat-template {override} is neither a file nor a Jinja template")
    return override


def _models_own(folder: Path, tokenizer: Tokenizer) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return _read(folder / "chat_template.jinja")
    source = tokenizer.config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if not isinstance(source, list):
        return source
    named = {entry["name"]: entry["template"] for entry in source}
    if "tool_use" in named and "default" in named:
        return "{% if tools %}" + named["tool_use"] + "{% else %}" + named["default"] + "{% endif %}"
    return named.get("default")


def _read(path: Path) -> str:
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))  # by its byte order mark
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"the chat template {path} cannot be read as UTF-8 ({error})") from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Serving renders what is inside."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment
