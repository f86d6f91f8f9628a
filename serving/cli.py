"""The `moeray` command. Each subcommand imports what is heavy only when it runs."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from moeray.errors import Replaced, StartupError
from moeray.serving.commands.bench import bench
from moeray.serving.commands.chat import chat
from moeray.serving.commands.convert import convert
from moeray.serving.commands.doctor import doctor
from moeray.serving.commands.drain import drain
from moeray.serving.commands.evaluate import evaluate
from moeray.serving.commands.generate import generate
from moeray.serving.commands.perplexity import perplexity
from moeray.serving.commands.plan import plan
from moeray.serving.commands.serve import serve
from moeray.serving.errors import GenerationError, RequestError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, doctor, drain, plan, chat, generate, bench, convert, perplexity):
    app.command()(command)
app.command("eval")(evaluate)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"moeray {metadata.version('moeray')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Serve mixture-of-experts language models on Ray."""


def main() -> None:
    try:
        app(prog_name="moeray")
    except (StartupError, RequestError, GenerationError) as error:
        sys.exit(f"Error: {error}")
    except Replaced as news:  # no failure, or a service manager would start the command again
        typer.echo(news, err=True)
