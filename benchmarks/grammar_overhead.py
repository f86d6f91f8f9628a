"""How much constrained requests slow the unconstrained ones that share their steps.

    python -m benchmarks.grammar_overhead MODEL --tokenizer TOKENIZER --load-format dummy

Times a batch of plain requests twice: beside other plain requests, and beside as many with a JSON Schema. A round has
a new schema, so its compile is counted too.
"""

import statistics
import time
from concurrent.futures import wait
from typing import Annotated, Any

import typer

from moeray import LLM, SamplingParams, StructuredOutputsParams
from moeray.serving.commands.engine_flags import engine_flags


def endless_schema(round: int) -> StructuredOutputsParams:
    """Strings, numbers and keys in turn, in a list too long to end."""
    fields = {
        f"name_{round}": {"type": "string", "maxLength": 60},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "role": {"enum": ["admin", "user", "guest"]},
    }
    item = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return StructuredOutputsParams(json={"type": "array", "items": item, "minItems": 1000})


def seconds(llm: LLM, plain: int, others: int, tokens: int, shape: StructuredOutputsParams | None) -> float:
    """How long the plain requests take, when the others arrive just after them."""
    shared: dict[str, Any] = {"max_tokens": tokens, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "detokenize": False}
    params = [SamplingParams(**shared, ignore_eos=True)] * plain
    params += [SamplingParams(**shared, ignore_eos=shape is None, structured_outputs=shape)] * others
    began = time.perf_counter()
    futures = [llm.submit({"prompt_token_ids": list(range(100 + n, 132 + n))}, own) for n, own in enumerate(params)]
    wait(futures[:plain])
    elapsed = time.perf_counter() - began
    assert all(len(future.result().outputs[0].token_ids) == tokens for future in futures)
    return elapsed


@engine_flags
def main(
    model: str,
    engine_options: dict[str, Any],
    mixes: Annotated[str, typer.Option(help="Pairs of plain+constrained requests.")] = "1+1,31+1,24+8,192+64",
    tokens: int = 256,
    rounds: int = 5,
) -> None:
    with LLM(model, **engine_options) as llm:
        print(f"{llm.capacity.device}; the median of {rounds} rounds of {tokens} tokens")
        print("plain  constrained  ms a step without  ms a step with  slower by")
        for number, mix in enumerate(mixes.split(",")):
            plain, others = map(int, mix.split("+"))
            times = [
                [seconds(llm, plain, others, tokens, shape) for shape in (None, endless_schema(100 * number + round))]
                for round in range(rounds + 1)
            ]
            without, beside = (1000 * statistics.median(column) / tokens for column in zip(*times[1:], strict=True))
            print(f"{plain:5}  {others:11}  {without:17.2f}  {beside:14.2f}  {beside / without - 1:9.1%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
