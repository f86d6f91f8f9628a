"""Every kernel compiles for the GPUs that we support, at real shapes, and fits their shared memory."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.compile_for import GPUS

ROOT = Path(__file__).parents[2]
QWEN3_30B = {
    "model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4,
    "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "intermediate_size": 6144, "mlp_only_layers": [1], "vocab_size": 151_936, "dtype": "bfloat16",
}  # fmt: skip
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}, "mlp_only_layers": []}
NOT_ON_AMPERE = {"_quantize", "_gather", "_attend_tiles", "_multiply_tiles"}


def compiled(capability, config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability), folder]
    binaries = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert max(shared for _, shared in binaries) <= GPUS[capability][-1]
    return {name for name, _ in binaries}


@pytest.mark.parametrize(
    ("capability", "configs"), [(80, [QWEN3_30B]), (90, [QWEN3_30B, QWEN3_30B | FP8])], ids=["80", "90"]
)
def test_start_up_compiles_every_kernel(capability, configs, tmp_path):
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+),", sources)) - (NOT_ON_AMPERE if capability == 80 else set())
    assert set().union(*(compiled(capability, config, tmp_path) for config in configs)) == launched
