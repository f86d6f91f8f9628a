"""Shows how far an engine is with starting: a bar on a terminal, and a line for each stage in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

from moeray.messages import Progress

LOG_SECONDS = 5  # between lines about one stage


@contextlib.contextmanager
def load_progress() -> Iterator[Callable[[Progress], None]]:
    console = rich.console.Console(stderr=True)
    if not console.is_terminal:
        yield ProgressLog(console)
        return
    columns = (
        rich.progress.SpinnerColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("Starting", total=None)
        began = bar.tasks[0].start_time

        def show(progress: Progress) -> None:
            bar.tasks[0].total = progress.total or None  # `update` cannot take a measure away
            bar.reset(task, description=progress.stage, completed=progress.done)
            bar.tasks[0].start_time = began

        yield show


class ProgressLog:
    def __init__(self, console: rich.console.Console) -> None:
        self._console = console
        self._began = self._written = time.monotonic()
        self._last = Progress("")

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        same_stage = progress.stage.partition(":")[0] == self._last.stage.partition(":")[0]  # details follow a colon
        if progress != self._last and (not same_stage or now - self._written > LOG_SECONDS):
            share = f" {progress.done / progress.total:.0%}" if progress.total else ""
            self._console.out(f"[{now - self._began:5.1f} s] {progress.stage}{share}", highlight=False)
            self._last, self._written = progress, now
