"""The manual names every route, field and flag."""

import dataclasses
import re
from pathlib import Path

import pytest
import typer.main

import moeray
from moeray.config import EngineConfig
from moeray.serving.app import create_models_app
from moeray.serving.cli import app
from moeray.serving.protocols import anthropic_messages, openai_chat, openai_completions, responses_request
from moeray.serving.settings import ServerSettings

DOCS = Path(__file__).parents[2] / "docs"


def missing(names, *pages):
    text = "".join((DOCS / page).read_text() for page in pages)
    return [name for name in names if not re.search(rf"[` ]{re.escape(name)}[`( ]", text)]


def test_every_route_and_field_is_documented(engine):
    routes = create_models_app([(EngineConfig(model=engine.folder), ServerSettings(), engine.client)]).routes
    modules = (anthropic_messages, openai_chat, openai_completions, responses_request)
    bodies = [value for module in modules for name, value in vars(module).items() if name.endswith(("Body", "Fields"))]
    names = [route.path.replace(":path", "") for route in routes]
    names += [name for body in bodies for name in body.__struct_fields__]
    names += [name for module in modules for name in module._REFUSED]
    assert missing(names, "http-api.md") == []


def test_the_python_api_is_documented():
    kinds = [getattr(moeray, name) for name in moeray.__all__]
    fields = [field.name for kind in kinds if dataclasses.is_dataclass(kind) for field in dataclasses.fields(kind)]
    members = [name for name in vars(moeray.LLM) if not name.startswith("_")]
    assert missing([*moeray.__all__, *fields, *members], "python-api.md") == []


@pytest.mark.parametrize("command", ["chat", "generate", "perplexity", "eval", "convert", "bench", "doctor"])
def test_every_flag_is_documented(command):
    parameters = typer.main.get_command(app).commands[command].params
    own = [parameter for parameter in parameters if parameter.name not in EngineConfig.__struct_fields__]
    flags = [flag for parameter in own for flag in parameter.opts if flag[0] == "-"]
    assert missing(flags, "doctor.md" if command == "doctor" else "cli.md") == []
