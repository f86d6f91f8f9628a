import re
from pathlib import Path

import typer

from moeray.serving.cli import app


def test_every_flag_of_serve_has_help_and_is_documented():
    flags = [flag for flag in typer.main.get_command(app).commands["serve"].params if flag.opts[0].startswith("--")]
    shown = [flag for flag in flags if not flag.hidden]
    documented = set(re.findall(r"--[a-z-]+", (Path(__file__).parents[2] / "docs/serve.md").read_text()))
    assert len(shown) > 30
    assert [flag.name for flag in shown if not flag.help] == []
    assert [flag.name for flag in shown if not documented & {*flag.opts, *flag.secondary_opts}] == []
