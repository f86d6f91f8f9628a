"""A rank's loop: it takes the scheduler's orders, and sends back what came of them."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from moeray.messages import ExpertLoad, Move, Step, StepLink, StepResult
from moeray.workers.moving.mover import Mover
from moeray.workers.transfer import Pending

MOVE_SECONDS = 1e-4  # between looks at its moves: a transfer's thread needs Python's lock
LOAD_SECONDS = 1.0  # between a busy rank's reports of its experts' load
REST_SECONDS = 0.05  # a rank that has had no step for this long reports at once


@dataclass
class StepLoop:
    link: StepLink
    launch: Callable[[Step], Pending[StepResult]]
    mover: Mover
    read_load: Callable[[], ExpertLoad]
    answers: bool  # for its group: the others have the same results, or none
    in_flight: deque[Pending[StepResult]] = field(default_factory=deque)
    reported_at: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        """While a step runs it polls: blocking on the GPU or on the link would starve the other."""
        while True:
            self._report_moves()
            if self.in_flight and self.in_flight[0].ready():
                self._answer(self.in_flight.popleft())
                self._report_load()
            else:
                self._take(self.link.receive(wait=not (self.in_flight or self.mover.busy)))

    def _take(self, order: Step | Move | None) -> None:
        if isinstance(order, Step):
            self.in_flight.append(self.launch(order))
        elif order:
            self.mover.start(order)
        elif self.mover.busy:
            time.sleep(MOVE_SECONDS)

    def _answer(self, ended: Pending[StepResult]) -> None:
        result = ended.result()  # every rank reads it, which brings its sampler up to date
        if self.answers:
            self.link.send(result)

    def _report_moves(self) -> None:
        if self.mover.busy:
            for moved in self.mover.ended():
                self.link.send(moved)

    def _report_load(self) -> None:
        rest = 0 if self.mover.busy else REST_SECONDS
        if time.monotonic() > self.reported_at + LOAD_SECONDS or not (self.in_flight or self.link.poll(rest)):
            self.link.send(self.read_load())
            self.reported_at = time.monotonic()
