"""What travels between routers, the scheduler and the workers.

router ── Submit, Cancel ──▶ scheduler ── Step ──▶ every rank
       ◀────── Report ──────           ◀─ StepResult ── one rank of each group's last stage
"""

from typing import Any, Literal, Protocol

import msgspec

FinishReason = Literal["stop", "length", "error"]

GRAMMAR_PENDING = "the grammar is being compiled"  # the two answers to `Sampling.compile_only`
GRAMMAR_COMPILED = "the grammar is compiled"
GRAMMAR_FAILED = "the grammar cannot be followed"  # starts an error that is the request's fault


class Thinking(msgspec.Struct, frozen=True):
    """The reasoning that may open an output, between two tokens. A grammar holds only for what follows it."""

    start: int
    end: int
    opened: bool  # the prompt has the start token already
    budget: int | None = None  # the end token is forced after this many tokens of reasoning
    gap: int | None = None  # a token of layout that may stand between the end token and a grammar's text


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one sequence picks its tokens and when it ends. The router has checked every value."""

    max_tokens: int  # prompt + max_tokens fits the context
    seed: int = 0  # a signed 64-bit number; a draw depends on (seed, index, position) alone
    index: int = 0  # which of the request's `n` sequences this is
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: list[int] = []  # with the model's end tokens, unless the request ignores them
    min_tokens: int = 0  # stop tokens cannot be drawn until the output is this long
    logprobs: int | None = None  # how many alternatives to report beside each output token
    prompt_logprobs: int | None = None  # the same for prompt tokens; such a sequence takes no prefix hit
    grammar: str | None = None  # in llguidance's format; it allows the stop tokens where its text is complete
    thinking: Thinking | None = None  # set only with a grammar or a budget
    compile_only: bool = False  # a probe: starts compiling the grammar, and ends at once with an error below


class Logprobs(msgspec.Struct, array_like=True):
    """One position under the model's own distribution: before temperature, penalties and filters."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Media(msgspec.Struct, frozen=True):
    """A picture, or a group of a video's frames, that stands in a prompt for `length` tokens from `start`."""

    start: int
    length: int
    shape: tuple[int, int, int]  # frames, height, width
    pixels: bytes  # 8-bit RGB, already resized
    digest: bytes  # of the shape and the pixels


# Between a router and the scheduler.


class Submit(msgspec.Struct, tag=True, kw_only=True):
    """Starts one sequence."""

    id: int  # unique among its router's sequences
    prompt: list[int]
    sampling: Sampling
    output: list[int] = []  # tokens already delivered, when a sequence is sent again after a failure
    priority: int = 0  # lower runs first
    cache_salt: str = ""  # sequences share prefix pages only under the same salt
    media: list[Media] = []
    marks: list[int] = []  # places where later prompts are likely to part from this one; by default, its end


class Cancel(msgspec.Struct, tag=True):
    id: int


class Update(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to one sequence."""

    id: int
    tokens: list[int]  # a stop token is included
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] | None = None  # one for each of `tokens`
    prompt_logprobs: list[Logprobs] | None = None  # for prompt[1:], with the first token
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied, with the first token
    error: str | None = None
    queue_seconds: float | None = None  # from reaching the scheduler to first running, with the first token


class Stats(msgspec.Struct, array_like=True):
    """The scheduler's figures: three gauges, then totals since it started."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0  # the share of the pages that running sequences hold
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    steps: int = 0
    step_seconds: float = 0.0  # time with a step in flight
    draft_rounds: int = 0  # times that a stream had drafts in a step
    draft_tokens: int = 0
    accepted_tokens: int = 0
    rebalances: int = 0  # times that experts were moved between ranks
    spilled_tokens: int = 0  # whose pages went to host memory
    restored_tokens: int = 0  # that were not computed, as they came back from there
    transferred_tokens: int = 0  # that were not computed, as they came from a prefill engine
    failed_transfers: int = 0  # prompts that a prefill engine was asked for, and was lost with
    rank_tokens: list[int] = []  # the last field: each rank's `ExpertLoad.tokens`, up to a second behind

    @classmethod
    def added_up(cls, each: list["Stats"]) -> "Stats":
        """With the mean of `kv_usage`, and no `rank_tokens`."""
        if len(each) == 1:  # as in each step of most engines
            return msgspec.structs.replace(each[0], rank_tokens=[])
        *columns, _ = zip(*map(msgspec.structs.astuple, each), strict=True)
        sums: list[Any] = list(map(sum, columns))
        total = cls(*sums)
        total.kv_usage /= len(each)
        return total


class Report(msgspec.Struct, array_like=True):
    """One step's news for one router."""

    updates: list[Update]
    stats: Stats
    plain: list[int] = []  # only in the channel: id, token, id, token... for further updates that have nothing else

    def unpacked(self) -> "Report":
        return Report(self.updates + plain_updates(self.plain), self.stats)


def plain_updates(plain: list[int]) -> list[Update]:
    return [Update(id, [token]) for id, token in zip(plain[::2], plain[1::2], strict=True)]


# Between the scheduler and the workers.


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    """What a loaded engine can hold. Every rank reports the same. Its groups share pages and rows equally."""

    pages: int  # each group numbers its own from 0
    page_size: int
    max_model_len: int  # one sequence of this length fits in a group's pages
    max_num_seqs: int  # rows, numbered like pages
    max_num_batched_tokens: int  # for each group
    vocab_size: int
    device: str  # for people, as in "NVIDIA H100 80GB HBM3"
    stages: int = 1
    slots: int = 0  # for the state of running sequences and for snapshots, numbered like pages; 0 if there is no state
    short_step_tokens: int = 0  # a step of up to this many may end before a result has brought the next
    max_drafts: int = 0  # for a stream in a step
    draft_step_tokens: int = 0  # the most that a group's streams may have in a step with drafts
    host_pages: int = 0  # in host memory, for each group
    host_slots: int = 0
    least_fetch_tokens: int = 1  # fewer are computed sooner than they are fetched from the host or another engine


def draft_lengths(max_drafts: int) -> list[int]:
    """The numbers of drafts that a step may have. Steps are padded to powers of two, which these fill."""
    return sorted({min(length, max_drafts) for length in (1, 3, 7, 15)} - {0})


class Progress(msgspec.Struct, frozen=True):
    """How far a worker is with starting. A `total` of 0 means that the stage has no measure."""

    stage: str
    done: int = 0
    total: int = 0


class Admission(msgspec.Struct, array_like=True):
    """A sequence takes a row of the workers' tables, and replaces whatever the row held."""

    row: int
    tokens: list[int]  # every token known: the prompt, then the output so far
    prompt_length: int
    computed: int  # leading tokens whose KV is in its pages already; fewer than `len(tokens)`
    sampling: Sampling
    slot: int = 0  # of its state
    snapshot: int | None = None  # the slot that its state is first copied from; without one it starts as zeros
    media: list[Media] = []


class PageGrant(msgspec.Struct, array_like=True):
    """Sets a row's page table, from entry `start` on."""

    row: int
    start: int
    pages: list[int]


class Step(msgspec.Struct, array_like=True, tag=0):
    """Row `rows[i]` computes its next `counts[i]` tokens, and draws one more if they are the last it knows.

    A drawn token stays on the workers, so the next step may use it before the scheduler has seen it. Steps run in
    order, and in each layer all KV is written before any is read: a page can be reused as soon as it is freed, and
    shared as soon as the step that fills it is being built.
    """

    rows: list[int]  # empty only while another group has some
    counts: list[int]
    admissions: list[Admission] = []
    grants: list[PageGrant] = []
    padded: tuple[int, int, int] | None = None  # the most that any group has of tokens, of counts of 1, and of others
    snapshots: list[tuple[int, int]] = []  # state slots to copy, as (from, to), once the step has run
    # A stream's count may be 1 + `drafts`. The workers guess the tokens past its last known one, keep those that they
    # would have drawn anyway, and draw one more. So only they know where its next step starts.
    drafts: int = 0
    drafted: int = 0  # the most such streams that any group has
    # If no group has more than one token, the longest sequence among them, to within a page. It chooses a graph, and
    # all ranks must replay the same one.
    longest: int = 0


class StepResult(msgspec.Struct, array_like=True, tag=0):
    """The answer to one `Step`. Every mapping is keyed by row."""

    tokens: dict[int, int]  # for the rows that drew one
    logprobs: dict[int, Logprobs] = {}
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # for the prompt token after each token computed in this step
    errors: dict[int, str] = {}  # rows that cannot go on, with the cause
    accepted: dict[int, list[int]] = {}  # for the rows that had drafts: those kept, which come before `tokens`
    accepted_logprobs: dict[int, list[Logprobs]] = {}
    seconds: float = 0.0  # with a drafter: from the end of the step before to its own, by the device's clock


class ExpertLoad(msgspec.Struct, array_like=True, tag=1):
    """A rank's totals since it started."""

    rank: int
    tokens: int  # that its experts computed: a token counts once for each expert, in each layer
    rebalances: int = 0


Swap = tuple[int, int | None, int | None]  # a page or slot; the host's place for what it holds; that of what it gets


class Spill(msgspec.Struct, array_like=True, tag=1):
    """Copies to and from host memory. One with a number runs beside the steps; the next step waits for any other."""

    number: int | None
    pages: list[Swap]
    slots: list[Swap]


class Transfer(msgspec.Struct, array_like=True, tag=2):
    """Each rank of a prefill engine's group sends to its like in a decode engine's, beside the steps."""

    number: int
    pages: list[int]
    slots: list[int]
    sends: bool
    connection: str  # between the two schedulers
    groups: tuple[int, int]  # the sender's and the receiver's
    store: tuple[str, int]  # where the ranks meet


class Hangup(msgspec.Struct, array_like=True, tag=3):
    """Fails the transfers of a connection, which has no more."""

    connection: str


Move = Spill | Transfer | Hangup  # one starts after the steps that were sent before it


class Moved(msgspec.Struct, array_like=True, tag=2):
    """From each rank, once it will no longer touch the pages and slots of the move with this number."""

    number: int
    error: str | None = None


class StepLink(Protocol):
    """A worker's end of the channel to its scheduler."""

    def receive(self, wait: bool) -> Step | Move | None:
        """The next order, or None if there is none yet and `wait` is false."""

    def poll(self, seconds: float) -> bool:
        """Waits up to this long for an order, and tells whether there is one."""

    def send(self, news: StepResult | ExpertLoad | Moved) -> None: ...
