"""A combination's checkpoints, and its engine's config."""

import functools
import shutil

import torch

from moeray.config import EngineConfig
from tests import quantized_models
from tests.devices import ON_GPU
from tests.tiny_hybrids import save_fp8_hybrid, save_hybrid
from tests.tiny_models import save_fp8_twin, save_tiny, save_tokenizer
from tests.workers.combinations.drawing import COMPRESSED, CONVERTED, HYBRID, LAYOUTS, V4, WITH_MTP
from tests.workers.drafting import DFLASH, save_dflash
from tests.workers.sights import PADS
from tests.workers.test_deepseek import with_mtp_head
from tests.workers.v4 import checkpoints

CONTEXT, ROWS = 128, 4
V4_FIELDS = {"deepseek_v4": checkpoints.V4 | {"compress_ratios": [0, 4, 16, 0]}, "deepseek_v41": checkpoints.V41}
PACKERS = {
    "w4a16_asymmetric": functools.partial(quantized_models.compressed, "W4A16_ASYM", group_size=32),
    "nvfp4": functools.partial(quantized_models.compressed, "NVFP4"),
}


class Checkpoints:
    """Each is written when it is first needed, and has any drafting head and vision tower of its family."""

    def __init__(self, root):
        self.root, self.model, self.dflash = root, functools.cache(self._model), functools.cache(self._dflash)

    def _model(self, family, stored):
        folder = self.root / f"{family}-{stored}"
        if family in V4:
            checkpoints.save(V4_FIELDS[family], folder)
            return folder / ("plain" if stored == "plain" else "packed")
        if stored != "plain":
            source = shutil.copytree(self.model(family, "plain"), folder / "source")
            torch.manual_seed(0)
            if stored in COMPRESSED:
                return quantized_models.save_twins(source, folder, PACKERS[stored])[0]
            return save_tokenizer((save_fp8_hybrid if family in HYBRID else save_fp8_twin)(source, folder / "packed"))
        if family in HYBRID:
            save_hybrid(folder, experts=family.endswith("moe"), vision=PADS, mtp=True, stacked=False)
        elif family in WITH_MTP:
            with_mtp_head(family, folder)
        else:
            save_tiny(family, folder)
        return folder

    def _dflash(self, last_tap):
        (folder := self.root / f"dflash-{last_tap}").mkdir()
        return save_dflash(folder, dflash_config=DFLASH["dflash_config"] | {"target_layer_ids": [0, last_tap]})


def stored_numbers(drawn, saved):
    """The fields that the plain run shares."""
    return {
        "model": str(saved.model(drawn.family, "plain" if drawn.weights in CONVERTED else drawn.weights)),
        "quantization": drawn.weights if drawn.weights in CONVERTED else None,
        "dtype": drawn.dtype,
        "kv_cache_dtype": drawn.kv,
        "max_model_len": CONTEXT,
        "max_image_tokens": 16 * drawn.images,
    }


def config_of(drawn, saved, rng):
    tensor, groups, stages = LAYOUTS[drawn.layout]
    speculation = {"method": drawn.drafter, "num_speculative_tokens": 3 if ON_GPU else rng.choice([2, 3, 5])}
    if drawn.drafter == "dflash":
        speculation["model"] = str(saved.dflash(2 if drawn.family in HYBRID else 0))
    balancing = {"num_redundant_experts": 3, "step_interval": 4} if drawn.experts == "balanced" else {}
    return EngineConfig(
        **stored_numbers(drawn, saved),
        tensor_parallel_size=tensor,
        data_parallel_size=groups,
        pipeline_parallel_size=stages,
        gpus_per_rank=1 / (tensor * groups * stages),
        enable_expert_parallel=drawn.experts != "cut",
        enable_eplb=bool(balancing),
        eplb_config=balancing,
        enable_context_parallel=drawn.context,
        speculative_config=speculation,
        enforce_eager=not drawn.graphs,
        deterministic=drawn.deterministic,
        enable_prefix_caching=drawn.prefix,
        kv_offloading_size=0.01 * drawn.spill,
        block_size=drawn.page,
        max_num_seqs=ROWS,
        max_num_batched_tokens=drawn.budget,
        num_gpu_blocks_override=CONTEXT // drawn.page * (1 if drawn.preemption else 2 if drawn.spill else ROWS) + 1,
    )
