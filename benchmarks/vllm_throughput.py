"""Usage: python -m benchmarks.vllm_throughput MODEL [--workloads NAME...] [--repeats N] [--max-num-seqs N]

Runs the workloads on an installed vLLM, with the kind of random weights that moeray's `--load-format dummy` makes.
"""

import json
import os
import time
from typing import Any

from benchmarks.workloads import SETTINGS, Workloads, command_line, mixed_lengths, offline


def spread_weights(model: Any) -> None:
    """vLLM's own dummy weights are so small that every token takes the same experts."""
    import torch

    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float8_e4m3fn:
            for part in parameter.data.split(16):
                part.copy_((64 * torch.randn_like(part, dtype=torch.bfloat16)).clamp(-448, 448))
        elif "weight_scale" in name:
            parameter.data.fill_(0.01 / 64)
        elif parameter.dim() > 1:
            parameter.data.normal_(std=1.0 if "embed_tokens" in name else 0.01)
        elif "norm" in name:
            parameter.data.fill_(1)


def main() -> None:
    arguments, started = command_line(__doc__).parse_args(), time.perf_counter()
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # `apply_model` pickles its function
    os.environ.setdefault("VLLM_DEEP_GEMM_WARMUP", "skip")  # it takes minutes, and each workload first runs untimed
    import vllm

    llm = vllm.LLM(arguments.model, **SETTINGS | {"max_num_seqs": arguments.max_num_seqs})
    print(json.dumps({"vllm": vllm.__version__, "start_s": round(time.perf_counter() - started)}), flush=True)
    llm.apply_model(spread_weights)
    workloads = Workloads(offline(llm, vllm.SamplingParams), arguments.repeats)
    workloads.seconds([(prompt, output // 8) for prompt, output in mixed_lengths()])  # it compiles on first use
    for name in arguments.workloads:
        print(json.dumps({"workload": name, "tokens/s": round(workloads.tokens_a_second(name), 1)}), flush=True)


if __name__ == "__main__":
    main()
