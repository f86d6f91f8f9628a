"""Generation from Python, on the engine that the server runs."""

import asyncio
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import msgspec

from moeray.cluster.client import EngineClient
from moeray.cluster.engine import start_engine
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.messages import Capacity, Progress
from moeray.serving.errors import RequestError
from moeray.serving.generation.compile_ahead import compile_ahead
from moeray.serving.generation.model import PreparedPrompt, ServedModel, check_token_ids
from moeray.serving.generation.reader import Choice
from moeray.serving.generation.request import Chat, Prompt, Request
from moeray.serving.generation.run import Generation
from moeray.serving.outputs import RequestOutput, StreamOutput, request_output, stream_output
from moeray.serving.progress import counting_bar
from moeray.serving.protocols.openai_chat import ChatFields, read_chat
from moeray.serving.sampling_params import SamplingParams, check_kind
from moeray.serving.settings import ServerSettings

T = TypeVar("T")
TextPrompt = str | Mapping[str, Any]  # a string, {"prompt": "..."} or {"prompt_token_ids": [...]}
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_CHAT_PARAMS = SamplingParams(max_tokens=None)


class LLM:
    """A loaded model. Its methods block, and any thread may call them; calls made at once share batches."""

    def __init__(
        self,
        model: str,
        *,
        skip_tokenizer_init: bool = False,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        allowed_media_networks: Sequence[str] = (),
        ray_address: str | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        **engine_options: Any,
    ) -> None:
        """`engine_options` are the fields of `EngineConfig`. Raises `StartupError`."""
        config = _engine_config(model, engine_options)
        settings = ServerSettings(
            chat_template=chat_template,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
            allowed_media_networks=list(allowed_media_networks),
        )
        self._model = ServedModel(config, settings, with_tokenizer=not skip_tokenizer_init)

        # A loop of our own, so that `LLM` also works where one is running already, as in a notebook.
        self._loop = asyncio.new_event_loop()
        engines: list[EngineClient] = []
        thread = threading.Thread(target=_run_loop, args=(self._loop, engines), name="moeray-llm", daemon=True)
        thread.start()
        self._finalizer = weakref.finalize(self, _stop_loop, self._loop, thread)
        try:
            self._engine = self._wait(start_engine(config, ray_address=ray_address, on_progress=on_progress))
        except BaseException:
            self.close()
            raise
        engines.append(self._engine)

    @property
    def capacity(self) -> Capacity:
        """What the engine can hold: `max_model_len`, `pages`, `page_size`, `vocab_size` and more."""
        return self._engine.capacity

    def close(self) -> None:
        """Frees the model and whatever was started for it."""
        self._finalizer()
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_kind("text", text, str, "a string")
        return self._model.tokenizer.encode(text, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._model.tokenizer.decode(check_token_ids(token_ids, self.capacity.vocab_size, "token_ids"))

    def generate(
        self, prompts: TextPrompt | Sequence[TextPrompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is refused, raises `RequestError` and runs none."""
        batch = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else prompts
        return self._complete([_prompt(prompt) for prompt in batch], sampling_params or SamplingParams(), use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **chat_fields: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation in OpenAI's form, or a list of them. `chat_fields` are `tools` and the like."""
        check_kind("messages", messages, Sequence, "a list")
        batch: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        chats: list[Prompt] = [_chat(conversation, chat_fields) for conversation in batch]
        return self._complete(chats, sampling_params or _CHAT_PARAMS, use_tqdm)

    def stream(
        self, prompt: TextPrompt | Messages, sampling_params: SamplingParams | None = None, **chat_fields: Any
    ) -> Iterator[StreamOutput]:
        """The reply to a prompt or a conversation, piece by piece. Closing the iterator stops the work."""
        return self._stream(self._prepare_one(prompt, sampling_params, chat_fields))

    def submit(
        self, prompt: TextPrompt | Messages, sampling_params: SamplingParams | None = None, **chat_fields: Any
    ) -> Future[RequestOutput]:
        """Starts a prompt or a conversation, and returns at once. Cancelling the future stops the work."""
        prepared = self._prepare_one(prompt, sampling_params, chat_fields)

        async def run() -> RequestOutput:
            return request_output(self._model, await self._fold([prepared], lambda choice: None))

        return self._start(run())

    def _prepare_one(
        self, prompt: TextPrompt | Messages, params: SamplingParams | None, chat_fields: dict[str, Any]
    ) -> PreparedPrompt:
        if not isinstance(prompt, str | Mapping):
            return self._prepare(_chat(prompt, chat_fields), params or _CHAT_PARAMS)
        if chat_fields:
            raise RequestError(f"{', '.join(chat_fields)} can be used only with messages")
        return self._prepare(_prompt(prompt), params or SamplingParams())

    def _prepare(self, prompt: Prompt, params: SamplingParams) -> PreparedPrompt:
        check_kind("sampling_params", params, SamplingParams, "a SamplingParams")
        request = Request(prompts=[prompt], params=params)
        if attachments := request.attachments:
            self._wait(self._model.vision.load(attachments))
        return self._model.prepare(request, self.capacity)[0]

    def _complete(
        self, prompts: list[Prompt], params: SamplingParams | Sequence[SamplingParams], show: bool
    ) -> list[RequestOutput]:
        is_several = isinstance(params, Collection) and not isinstance(params, Mapping)
        each: Any = params if is_several else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(each)} sampling_params", "sampling_params")
        prepared = []
        for place, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                prepared.append(self._prepare(prompt, own))
            except RequestError as error:
                raise RequestError(f"at index {place}: {error}", error.param, code=error.code) from None
        with counting_bar("Generating", sum(own.n for own in each), show) as advance:
            choices = iter(self._wait(self._fold(prepared, lambda choice: advance())))
        return [request_output(self._model, [next(choices) for _ in range(own.n)]) for own in each]

    async def _begin(self, prompts: list[PreparedPrompt]) -> Generation:
        await compile_ahead(self._engine, prompts)
        return Generation(self._engine, self._model, prompts)

    async def _fold(self, prompts: list[PreparedPrompt], on_finish: Callable[[Choice], None]) -> list[Choice]:
        generation = await self._begin(prompts)
        try:
            await generation.complete(on_finish)
        finally:
            generation.cancel()
        return generation.choices

    def _stream(self, prompt: PreparedPrompt) -> Iterator[StreamOutput]:
        pieces: queue.SimpleQueue[StreamOutput | None] = queue.SimpleQueue()

        async def run() -> None:
            generation = await self._begin([prompt])
            try:
                async for deltas in generation:
                    for delta in deltas:
                        pieces.put(stream_output(self._model, delta, generation.choices[delta.index]))
            finally:
                generation.cancel()

        running = self._start(run())
        running.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from iter(pieces.get, None)
            running.result()
        finally:
            running.cancel()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if not self._finalizer.alive:
            work.close()
            raise RuntimeError("this LLM is closed; make a new one")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        running = self._start(work)
        try:
            return running.result()
        finally:
            running.cancel()  # on Ctrl-C


def _engine_config(model: str, options: dict[str, Any]) -> EngineConfig:
    if unknown := sorted(options.keys() - EngineConfig.__struct_fields__):
        raise StartupError(f"LLM has no option {unknown[0]}; it has {', '.join(EngineConfig.__struct_fields__[1:])}")
    options = options | {"model": str(model), "tokenizer": options.get("tokenizer") and str(options["tokenizer"])}
    try:
        return msgspec.convert(options, EngineConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"an option of LLM is wrong: {error}") from None


def _prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is not None:
        return list(prompt["prompt_token_ids"])
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    if not isinstance(text, str):
        raise RequestError('a prompt is a string, {"prompt": "..."} or {"prompt_token_ids": [...]}', "prompt")
    return text


def _chat(messages: Any, fields: dict[str, Any]) -> Chat:
    if unknown := sorted(fields.keys() - ChatFields.__struct_fields__):
        raise RequestError(f"a chat has no field {unknown[0]}", unknown[0])
    return read_chat(fields | {"messages": messages})


def _run_loop(loop: asyncio.AbstractEventLoop, engines: list[EngineClient]) -> None:
    async def finish() -> None:
        for engine in engines:
            engine.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if tasks and engines:  # callers that still wait are told that the engine was closed
            await asyncio.wait(tasks, timeout=1)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        runner.run(finish())


def _stop_loop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    with contextlib.suppress(RuntimeError):  # the collector may run this on that very thread
        thread.join()
