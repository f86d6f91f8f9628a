"""A whole server's settings, from the `args` of a Ray Serve config or from flags. docs/serve.md has the format."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import typer
import yaml
from msgspec import Meta
from msgspec.structs import replace

from moeray.cluster.scaling import Scaling
from moeray.config import EngineConfig, absolute
from moeray.errors import StartupError
from moeray.hub import pinned
from moeray.serving.commands.engine_flags import ENGINE_FLAGS
from moeray.serving.commands.server_flags import SCALING_FLAGS, SERVER_FLAGS
from moeray.serving.settings import ServerSettings

T = TypeVar("T", bound=msgspec.Struct)

IMPORT_PATHS = ("moeray:build_app", "moeray.build_app")
FLAGS = ENGINE_FLAGS | SERVER_FLAGS | SCALING_FLAGS
MODEL_KEYS = {*EngineConfig.__struct_fields__, *ServerSettings.__struct_fields__, *Scaling.__struct_fields__}
ENDPOINT_KEYS = {"allowed_origins", "max_body_bytes", "log_format", "otlp_traces_endpoint"}  # alike for all models
ENGINE_COUNTS = {"num_engines", "min_engines", "max_engines"}


class ModelConfig(msgspec.Struct, frozen=True):
    engine: EngineConfig
    settings: ServerSettings
    scaling: Scaling

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.engine.model


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    models: list[ModelConfig] = []
    host: str = "0.0.0.0"
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None  # None: behind Serve's proxy
    num_routers: Annotated[int, Meta(ge=1)] = 1
    drain_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 120
    require_api_key: bool = False
    # Where Serve puts these. `moeray serve` keeps both on its own node.
    router_resources: dict[str, float] = {}
    supervisor_resources: dict[str, float] = msgspec.field(default_factory=lambda: {"node:__internal_head__": 0.001})

    def supervisor_arguments(self, model: ModelConfig) -> tuple[EngineConfig, Scaling, float, int]:
        return model.engine, model.scaling, self.drain_seconds, sum(each.scaling.most_in_all for each in self.models)


class ConfigFile(NamedTuple):
    args: dict[str, Any]
    name: str | None
    variables: dict[str, str]


def read_args(args: Mapping[str, Any], flags: Mapping[str, Any] = {}) -> ServerConfig:
    """A model's keys stand beside `models` too, as defaults. `flags` override both. Raises `StartupError`."""
    check_keys(args, MODEL_KEYS - {"model"} | {*ServerConfig.__struct_fields__}, "args")
    entries = args.get("models")
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, Mapping) for entry in entries):
        raise StartupError("args needs a list of models, as in `models: [{model: Qwen/Qwen3-30B-A3B}]`")
    models = []
    for number, entry in enumerate(entries):
        place = f"models[{number}]"
        if shared := ENDPOINT_KEYS & entry.keys():
            raise StartupError(f"{min(shared)} holds for every model; move it from {place} to beside `models`")
        check_keys(entry, MODEL_KEYS, place)
        models.append(read_model(override(override(args, entry), flags), place))
    names = [model.name for model in models]
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"two models are named {twice[0]}; give each a served_model_name of its own")
    return replace(convert({**args, **flags, "models": []}, ServerConfig, "args"), models=models)


def override(values: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """The two ways to count engines replace each other."""
    outdated = ENGINE_COUNTS if ENGINE_COUNTS & others.keys() else set()
    return {key: value for key, value in values.items() if key not in outdated} | dict(others)


def check_keys(values: Mapping[str, Any], known: Collection[str], place: str) -> None:
    if "api_key" in values:
        raise StartupError(f"{place} has an api_key, which Serve would log and show; set MOERAY_API_KEY instead")
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            way_out = f"did you mean {close[0]}?" if close else "keys are flags of `moeray serve`, with underscores"
            raise StartupError(f"{place} has the unknown key {key}; {way_out}")


def read_model(values: dict[str, Any], place: str) -> ModelConfig:
    engine, settings = convert(values, EngineConfig, place), convert(values, ServerSettings, place)
    scaling = convert(values, Scaling, place)
    scaling.check()
    if scaling.prefill_engines and not engine.enable_prefix_caching:
        raise StartupError("--prefill-engines works through the prefix cache; leave out --no-enable-prefix-caching")
    return ModelConfig(engine, replace(settings, served_model_name=settings.served_model_name or engine.model), scaling)


def convert(values: Mapping[str, Any], kind: type[T], place: str) -> T:
    """Takes the keys that are fields of `kind`, within the bounds of their flags."""
    try:
        struct = msgspec.convert({key: values[key] for key in kind.__struct_fields__ if key in values}, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{error} (in {place})".replace("`$.", "`")) from None
    for key in FLAGS.keys() & kind.__struct_fields__:
        if isinstance(value := getattr(struct, key), int | float):
            try:
                FLAGS[key].check(value)
            except typer.BadParameter as error:
                raise StartupError(f"{key} in {place}: {error}") from None
    return struct


def with_pinned_commits(config: ServerConfig) -> ServerConfig:
    """So that an engine or a router that starts days later has the same weights and tokenizer as the others."""
    return replace(config, models=[replace(model, engine=pinned(model.engine)) for model in config.models])


def with_absolute_paths(model: ModelConfig) -> ModelConfig:
    """For a command's paths, which start from its own directory."""
    engine, settings = model.engine, model.settings
    engine = replace(engine, model=absolute(engine.model), tokenizer=engine.tokenizer and absolute(engine.tokenizer))
    template, log = settings.chat_template, settings.request_log
    log = log and os.path.abspath(os.path.expanduser(log))
    settings = replace(settings, chat_template=template and absolute(template), request_log=log)
    return ModelConfig(engine, settings, model.scaling)


class _Environment(msgspec.Struct):
    env_vars: dict[str, str] = {}


class _Application(msgspec.Struct):
    import_path: str
    name: str | None = None
    args: dict[str, Any] = {}
    runtime_env: _Environment = msgspec.field(default_factory=_Environment)


class _ServeConfig(msgspec.Struct):
    """The parts that `moeray serve` reads."""

    applications: list[_Application]
    http_options: dict[str, Any] = {}


def read_file(path: Path) -> ConfigFile:
    try:
        config = msgspec.convert(yaml.safe_load(path.read_bytes()), _ServeConfig)
    except OSError as error:
        raise StartupError(f"cannot read --config {path}: {error.strerror}") from None
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a Ray Serve config, with a list of `applications`: {error}") from None
    if [application.import_path in IMPORT_PATHS for application in config.applications] != [True]:
        raise StartupError(
            f"{path} must have one application, with `import_path: {IMPORT_PATHS[0]}`; list several models in its "
            "args, or give the file to `serve deploy`"
        )
    [application] = config.applications
    address = {key: value for key, value in config.http_options.items() if key in ("host", "port")}
    args = {key: value for key, value in application.args.items() if (key, value) != ("port", None)}
    return ConfigFile(address | args, application.name, application.runtime_env.env_vars)
