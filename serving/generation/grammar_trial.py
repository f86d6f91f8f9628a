"""Tries a client's grammar in a child process before any router or worker trusts it.

llguidance cannot be interrupted, and some small grammars keep it busy for minutes or overflow its stack.
"""

import contextlib
import functools
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from moeray.grammar_compiler import CACHED, GrammarCompiler
from moeray.serving import limits

_STACK_BYTES = 1 << 20  # half of the least that a worker's thread has

Child = subprocess.Popen[bytes]


class GrammarRefusedError(Exception):
    """Its message is the cause."""


class GrammarTrials:
    """Any thread may call `seconds`. A child starts when all are busy, and ends when its stdin closes."""

    def __init__(self, tokenizer_file: Path) -> None:
        self._idle: list[Child] = []
        self.seconds = functools.lru_cache(CACHED)(functools.partial(_try, tokenizer_file, self._idle))
        self.close = weakref.finalize(self, _end, self._idle)


def _try(tokenizer_file: Path, idle: list[Child], grammar: str) -> float:
    """The processor time that `grammar` takes to compile. Raises `GrammarRefusedError`."""
    child = _take(tokenizer_file, idle)
    assert child.stdin and child.stdout
    with contextlib.suppress(BrokenPipeError):  # it has died, and the empty answer says so
        child.stdin.write(msgspec.json.encode((grammar, limits.GRAMMAR_SECONDS)) + b"\n")
        child.stdin.flush()
    if not (answer := child.stdout.readline()):
        child.communicate()
        causes = {
            -signal.SIGPROF: f"it takes more than {limits.GRAMMAR_SECONDS} s to compile; make it simpler",
            -signal.SIGSEGV: "it nests too deeply; make it simpler",
        }
        raise GrammarRefusedError(causes.get(child.returncode, f"its compiler ended with status {child.returncode}"))
    idle.append(child)
    error, seconds = msgspec.json.decode(answer, type=tuple[str | None, float])
    if error is not None:
        raise GrammarRefusedError(error)
    return seconds


def _take(tokenizer_file: Path, idle: list[Child]) -> Child:
    with contextlib.suppress(IndexError):
        while (child := idle.pop()).poll() is not None:
            _end([child])
        return child
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, tokenizer_file],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


def _end(children: list[Child]) -> None:
    while children:
        with children.pop() as child:
            child.kill()


def _serve(tokenizer_file: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    compiler, thread = GrammarCompiler(tokenizer_file), ThreadPoolExecutor(1)
    for line in sys.stdin.buffer:
        grammar, seconds = msgspec.json.decode(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        compiled = thread.submit(compiler.compile, grammar).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        error = compiled.error if compiled.start is None else None
        sys.stdout.buffer.write(msgspec.json.encode((error, compiled.seconds)) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
