"""Draws each step's tokens. They go straight into the row table, and reach the host later."""

from collections import deque
from collections.abc import Callable

import numpy as np
from torch import Tensor

from moeray.config import EngineConfig
from moeray.kernels.filters import find_cutoffs
from moeray.kernels.sampling import draw, scramble
from moeray.messages import Admission, Logprobs, StepResult
from moeray.workers.layers.decoder import Decoder
from moeray.workers.rows import RowTable, Work
from moeray.workers.sampling.bias import Bias
from moeray.workers.sampling.grammar import Grammars
from moeray.workers.sampling.logprobs import LogprobReporter
from moeray.workers.sampling.penalties import Penalties
from moeray.workers.sampling.rules import Draws, Rule
from moeray.workers.sampling.thinking_budget import ThinkingBudget
from moeray.workers.transfer import Pending, upload

COLDEST = 1e-5  # a lower temperature is greedy; dividing by it could overflow
UNFILTERED = (0, 1, 0)


class Sampler:
    def __init__(self, config: EngineConfig, model: Decoder, table: RowTable) -> None:
        rows = len(table.tokens)
        self.model, self.table = model, table
        self.rules: list[Rule] = [Penalties(rows), Bias(), Grammars(config), ThinkingBudget()]
        self.logprobs = LogprobReporter(table, model.logits)
        self.settings = np.zeros((rows, 4), np.float32)  # temperature, top-k, top-p, min-p
        self.keys = np.zeros(rows, np.uint64)
        self.histories: list[list[int]] = [[] for _ in range(rows)]
        self.unread = deque[Pending[StepResult]]()

    def admit(self, admission: Admission) -> None:
        row, sampling = admission.row, admission.sampling
        top_k = sampling.top_k if 0 < sampling.top_k < self.model.vocab_size else 0
        filters = top_k, sampling.top_p, sampling.min_p
        self.settings[row] = (sampling.temperature, *filters) if sampling.temperature >= COLDEST else (0, *UNFILTERED)
        self.keys[row] = scramble(scramble(np.array([sampling.seed]), np.zeros(1)), np.array([sampling.index]))[0]
        self.histories[row] = list(admission.tokens)
        self.logprobs.admit(admission)
        for rule in self.rules:
            rule.admit(admission)

    def sample(self, hidden: Tensor, work: Work) -> Pending[StepResult]:
        prompt_reports = self.logprobs.of_prompts(hidden, work)
        read_draws = self._draw(hidden, work)

        def read() -> StepResult:
            result = read_draws()
            for row, reports in prompt_reports.items():
                result.prompt_logprobs[row] = [entry for report in reports for entry in report.read()]
            self.unread.remove(pending)
            return result

        pending = Pending(hidden.device, read)
        self.unread.append(pending)
        return pending

    def _draw(self, hidden: Tensor, work: Work) -> Callable[[], StepResult]:
        rows, lengths = work.rows[work.draws], work.lengths[work.draws]
        if not len(rows):
            return lambda: StepResult({})
        last, places, keys, *settings = upload(
            hidden.device, np.cumsum(work.counts)[work.draws] - 1, self.table.places(rows, lengths),
            scramble(self.keys[rows], lengths).view(np.int64), *self._settings(rows),
        )  # fmt: skip
        draws = Draws(rows, lengths, self.table.prompt_lengths[rows], self.table.tokens, self._host_tokens, {}, places)
        tokens, read_logprobs = self._pick(hidden.index_select(0, last), draws, keys, *settings)
        self.table.tokens.view(-1).index_copy_(0, places, tokens)
        on_host, own = tokens.to("cpu", non_blocking=True), rows.tolist()
        histories = [self.histories[row] for row in own]

        def read() -> StepResult:
            drawn = on_host.tolist()
            for history, token in zip(histories, drawn, strict=True):
                history.append(token)
            logprobs = {own[draw]: entry for draw, entry in read_logprobs().items()}
            errors = {own[draw]: cause for draw, cause in draws.errors.items()}
            return StepResult(dict(zip(own, drawn, strict=True)), logprobs, {}, errors)

        return read

    def _settings(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.settings[rows, 0], self.settings[rows]

    def _pick(
        self, hidden: Tensor, draws: Draws, keys: Tensor, temperatures: Tensor, settings: Tensor
    ) -> tuple[Tensor, Callable[[], dict[int, Logprobs]]]:
        """A token for each draw, and a way to read the logprobs that are wanted, by draw."""
        logits = self.model.logits(hidden)
        logprobs = self.logprobs.of_outputs(logits, draws.rows)
        for rule in self.rules:
            rule.apply(logits, draws)
        cutoffs = find_cutoffs(logits, settings) if (self.settings[draws.rows, 1:] != UNFILTERED).any() else None
        tokens = draw(logits, temperatures, keys, cutoffs)
        return tokens, logprobs.report(tokens) if logprobs else dict

    def _host_tokens(self, row: int) -> list[int]:
        while self.unread:
            self.unread[0].result()
        return self.histories[row]
