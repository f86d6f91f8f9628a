"""Starts the real `moeray serve`, as a user does.

with Server(model, "--tensor-parallel-size", "2") as server:
    openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
"""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MOERAY = (sys.executable, "-m", "moeray")
MARK = "MOERAY_TEST_SERVER"  # inherited by every process that a server starts


def wait_for(condition, seconds=120, pause=0.1):
    """Returns the first true value of `condition()`. The limit is there only to turn a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


class Server:
    """Begins to start when made, so that several can start together. Entering it waits until it is ready."""

    def __init__(self, model, *flags, command=MOERAY, env=None, cwd=None):
        self.model = str(model)
        self._mark = secrets.token_hex(8)
        self._log = tempfile.NamedTemporaryFile("ab", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*map(str, command), "serve", self.model, "--port", "0", *map(str, flags)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}) | {MARK: self._mark, "SPT_NOENV": "1"},  # or Ray's titles overwrite MARK
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        try:
            self.url = self.wait_for_output(r"Ready at (\S+)")[1]
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, kind, *exception):
        if kind:
            print(f"The server's output:\n{self.output}", file=sys.stderr)
        self.stop()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for_output(self, pattern):
        wait_for(lambda: self.process.poll() is not None or re.search(pattern, self.output), seconds=500)
        match = re.search(pattern, self.output)
        assert match, f"the server ended with this output:\n{self.output}"
        return match

    def processes(self, title=""):
        """Those alive that it started, orphans included, with `title` in their command line."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def stop(self, number=signal.SIGTERM):
        """Signals its process group, as a terminal does, and returns the exit status."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)
        try:
            return self.process.wait(timeout=120)
        finally:
            self.process.kill()
