"""Progress on stderr, drawn only where that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def counting_bar(label: str, total: int, show: bool = True) -> Iterator[Callable[[], None]]:
    """Yields the function that counts one more. Any thread may call it."""
    if not (show and sys.stderr.isatty()):
        yield lambda: None
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
