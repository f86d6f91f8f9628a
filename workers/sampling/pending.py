"""The result of a step that the GPU may still be running."""

from collections.abc import Callable

import torch

from moeray.messages import StepResult


class PendingStep:
    def __init__(self, device: torch.device, read: Callable[[], StepResult]) -> None:
        """Made after the step's last copy to the host was queued; `read` runs once, after that copy has ended."""
        self._read = read
        self._result: StepResult | None = None
        self._done = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def ready(self) -> bool:
        return self._done is None or self._done.query()

    def result(self) -> StepResult:
        if self._result is None:
            if self._done is not None:
                self._done.synchronize()
            self._result = self._read()
        return self._result
