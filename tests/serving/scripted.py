"""A router with no model behind it: a small tokenizer, templates of several families, and an engine that recites."""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import asyncio
import contextlib
import json
import socket
import threading
import time
from pathlib import Path

import anthropic
import httpx
import openai
import uvicorn
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from moeray.cluster.client import EngineClient
from moeray.config import EngineConfig
from moeray.messages import GRAMMAR_COMPILED, GRAMMAR_PENDING, Capacity, Logprobs, Report, Stats, Submit, Update
from moeray.serving.app import create_models_app
from moeray.serving.settings import ServerSettings
from tests.serving.samples import BODIES

END = "<|end|>"
VOCABULARY = 512  # some rows are spare, as in real checkpoints
CONTEXT = 4096
CAPACITY = Capacity(
    pages=64,
    page_size=64,
    max_model_len=CONTEXT,
    max_num_seqs=256,
    max_num_batched_tokens=512,
    vocab_size=VOCABULARY,
    device="a script",
)

TEMPLATES = {
    "qwen": """
{%- if tools %}<|role|>tools: answer with <tool_call> {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
    {%- if message.role == "system" and not loop.first %}{{ raise_exception("the system comes first") }}{% endif %}
    {{- "<|role|>" + message.role + ": " }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant:
    {%- if enable_thinking is false %}<think></think>{% elif open_thinking %}<think>{% endif %}
{%- endif %}""",
    "granite": """
{%- if tools %}<|role|>tools: answer with <|tool_call|> {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|role|>{{ message.role }}: {{ message.content }}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|role|>assistant:{% endif %}""",
    "llama": """
{%- if tools %}<|role|>ipython: answer with a name and parameters {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|role|>{{ message.role }}:{{ " " }}
    {%- if "tool_calls" in message %}
        {%- if message.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}{% endif %}
        {{- message.tool_calls[0].function | tojson }}
    {%- else %}{{ message.content }}{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant:{% endif %}""",
    "qwen3_xml": """
{%- if tools %}<|role|>tools: answer with <tool_call><function=NAME> {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
    {%- if message.role == "system" and not loop.first %}{{ raise_exception("the system comes first") }}{% endif %}
    {{- "<|role|>" + message.role + ": " + message.content }}
    {%- for call in message.tool_calls %}{{ call.function.name }}
        {%- for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}
    {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant: <think>
    {{- "\\n\\n</think>\\n\\n" if enable_thinking is false else "\\n" }}
{%- endif %}""",
    "deepseek_v3": """
{%- for message in messages %}<|role|>{{ message.role }}: {{ message.content or "" }}
    {%- if message.content is none %}<｜tool▁calls▁begin｜>```json{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant:{% endif %}""",
    "deepseek_v31": """
{%- for message in messages %}<|role|>{{ message.role }}: {{ message.content }}
    {%- for call in message.tool_calls %}{{ "<｜tool▁calls▁begin｜>" if loop.first }}<｜tool▁call▁begin｜>
        {{- call.function.name + "<｜tool▁sep｜>" + call.function.arguments }}<｜tool▁call▁end｜>
        {{- "<｜tool▁calls▁end｜>" if loop.last }}
    {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant:{{ "<think>" if thinking else "</think>" }}{% endif %}""",
    "kimi_k2": """
{%- if tools %}<|role|>tools: {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|role|>{{ message.role }}: {{ message.tool_call_id }}{{ message.content }}
    {%- for call in message.tool_calls %}<|tool_calls_section_begin|>{{ call.id }}{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant:{% endif %}""",
    "plain": """
{%- for message in messages %}
    {%- if (message.role == "user") != (loop.index0 is even) %}{{ raise_exception("roles must alternate") }}{% endif %}
    {{- "[" + message.role + "] " + message.content }}
{%- endfor %}""",
    **dict.fromkeys(("none", "deepseek_v32", "deepseek_v4", "deepseek_v41")),
}
MARKERS = {
    "deepseek": [
        *(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")),
        *("｜DSML｜", "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"),
    ],
    "kimi": [
        f"<|tool_{name}|>"
        for name in ("calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end")
    ],
}


def write_model(folder: Path, family: str, generation_config=None) -> Path:
    """The files of a model, but for its weights."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    corpus = ['Hello there, the weather in Paris is sunny. {"name": "weather", "arguments": {"city": "Paris"}} 1, 2']
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens([END, "<|role|>", "<|tool_call|>", "<|python_tag|>"])
    tokenizer.add_tokens([AddedToken(text) for text in ("<think>", "</think>")])
    if family != "granite":  # which spells its second opener in plain tokens
        tokenizer.add_tokens([AddedToken(text) for text in ("<tool_call>", "</tool_call>")])
    tokenizer.add_special_tokens(MARKERS.get(family.partition("_")[0], []))
    folder.mkdir(parents=True, exist_ok=True)
    if family.startswith("deepseek"):
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATES[family]}))
    (folder / "generation_config.json").write_text(json.dumps(generation_config or {}))
    return folder


class ScriptedEngine:
    """Answers every sequence with the tokens of `script`, `per_step` at a time, and then the end token."""

    QUEUE_SECONDS = 0.25

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.live = {}
        self.open()
        self.reset()

    def open(self):
        self.client = EngineClient(CAPACITY)
        self.client.connect(self)

    def reset(self):
        self.submits = []
        self.probes, self.pending_probes = [], 0
        self.say("Hello there")

    def say(self, script, per_step=1, then="stop", cached=0):
        """`then` is what follows the script: "stop", "error", "hang", or "repeat"."""
        self.script = self.tokenizer.encode(script).ids if isinstance(script, str) else script
        self.per_step, self.then, self.cached = per_step, then, cached

    @property
    def prompt(self):
        return self.tokenizer.decode(self.submits[-1].prompt, skip_special_tokens=False)

    @property
    def sampling(self):
        return self.submits[-1].sampling

    def send(self, orders):
        for order in orders:
            if isinstance(order, Submit) and order.sampling.compile_only:
                self.probes.append(order)
                answer = GRAMMAR_PENDING if len(self.probes) <= self.pending_probes else GRAMMAR_COMPILED
                self.client.deliver(Report([Update(order.id, [], "error", error=answer)], Stats()))
            elif isinstance(order, Submit):
                self.submits.append(order)
                self.live[order.id] = asyncio.create_task(self._recite(order))
            elif task := self.live.pop(order.id, None):
                task.cancel()

    async def _recite(self, order):
        sampling, then = order.sampling, self.then
        end = [self.tokenizer.token_to_id(END)] if then == "stop" else []
        tokens = self.script * (sampling.max_tokens if then == "repeat" else 1) + end
        for place, token in enumerate(tokens, 1):
            finish = "length" if place == sampling.max_tokens else None
            update = Update(order.id, [token], "stop" if token in sampling.stop_token_ids else finish)
            if sampling.logprobs is not None:
                update.logprobs = [scores(token, sampling.logprobs)]
            if place == 1:
                update.cached_tokens, update.queue_seconds = self.cached, self.QUEUE_SECONDS
                if sampling.prompt_logprobs is not None:
                    update.prompt_logprobs = [scores(token, sampling.prompt_logprobs) for token in order.prompt[1:]]
            if update.finish_reason:
                return self._finish(update)
            self.client.deliver(Report([update], Stats(running=len(self.live))))
            if place % self.per_step == 0:
                for _ in range(4):  # turns enough for the router to write
                    await asyncio.sleep(0)
        if then != "hang":
            self._finish(Update(order.id, [], "error", error="a worker died"))

    def _finish(self, update):
        self.live.pop(update.id)
        self.client.deliver(Report([update], Stats(running=len(self.live))))


def scores(token, count):
    ids = [(token + rank) % VOCABULARY for rank in range(count)]
    return Logprobs(-0.5, ids, [-0.5 - rank for rank in range(count)])


class Clients:
    def __init__(self, url, key="unused"):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120)


@contextlib.contextmanager
def scripted_server(folder, tally=None, **settings):
    """The real app under uvicorn. Yields its clients, with the engine as `.engine`."""
    with scripted_models({"m": (folder, settings)}, tally) as clients:
        clients.engine = clients.engines["m"]
        yield clients


@contextlib.contextmanager
def scripted_models(models, tally=None):
    """`models` has a folder and settings for each name. `tally` stands for the supervisor's."""
    engines, served = {}, []
    for name, (folder, settings) in models.items():
        engine = engines[name] = ScriptedEngine(Tokenizer.from_file(str(folder / "tokenizer.json")))
        engine.client.tally = tally
        served.append(
            (EngineConfig(model=str(folder)), ServerSettings(served_model_name=name, **settings), engine.client)
        )
    server = uvicorn.Server(uvicorn.Config(None, log_level="warning", timeout_graceful_shutdown=1))
    server.config.app = create_models_app(served)  # after uvicorn has set up its logging, as the app may change that
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        clients = Clients(f"http://127.0.0.1:{listener.getsockname()[1]}", served[0][1].api_key or "unused")
        clients.engines = engines
        try:
            yield clients
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def open_request(server, route, fields):
    """A client that has sent its request, and reads nothing."""
    body = json.dumps(BODIES[route] | fields).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", server.http.base_url.port))
        client.sendall(
            b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (route.encode(), len(body), body)
        )
        yield


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
