"""Shows how far an engine is with starting: one live line on a terminal, and a line for each stage in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from moeray.messages import Progress

LOG_SECONDS = 5  # between lines about one stage


@contextlib.contextmanager
def load_progress() -> Iterator[Callable[[Progress], None]]:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    began = time.monotonic()
    logged, logged_at = Progress(""), began

    def describe(progress: Progress) -> str:
        share = f" {progress.done / progress.total:.0%}" if progress.total else ""
        return f"[{time.monotonic() - began:5.1f} s] {progress.stage}{share}"

    def log(progress: Progress) -> None:
        nonlocal logged, logged_at
        same_stage = progress.stage.partition(":")[0] == logged.stage.partition(":")[0]  # details follow a colon
        if progress != logged and (not same_stage or time.monotonic() - logged_at > LOG_SECONDS):
            console.out(describe(progress), highlight=False)
            logged, logged_at = progress, time.monotonic()

    if console.is_terminal:
        with console.status("Starting") as line:
            yield lambda progress: line.update(Text(describe(progress)))
    else:
        yield log
