"""From files to logprobs, against transformers' processor and model."""

import asyncio
import types

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

from moeray.config import EngineConfig
from moeray.serving.generation.model import ServedModel
from moeray.serving.protocols import openai_chat
from moeray.serving.settings import ServerSettings
from tests.pictures import TEMPLATE, filmed, let_see, noise, part, saved, text, user
from tests.servers import Server
from tests.serving.scripted import CAPACITY, Clients
from tests.tiny_hybrids import save_hybrid
from tests.tiny_models import VOCAB_SIZE
from tests.workers.sights import frames_of, patches_of

MOST_TOKENS, RATE = 64, 4
IMAGES = [noise(100, 170), noise(20, 31, 1), noise(600, 333, 2), noise(80, 112, 3)]  # scaled every way, and to even
FRAMES = [noise(70, 100, seed) for seed in range(11)]
TAKEN = [0, 2, 5, 8, 10]
MESSAGES = user(
    text("Compare"), *(part("image", saved(image)) for image in IMAGES), text("with "),
    part("video", filmed(FRAMES, RATE)), text("?"),
)  # fmt: skip


class Processor(Qwen3VLProcessor):
    """Its half for video needs torchvision, so the frames go through the half for images."""

    def check_argument_for_proper_class(self, *arguments):
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pads = {"image_token_id": VOCAB_SIZE + 2, "video_token_id": VOCAB_SIZE + 3}
    return let_see(save_hybrid(tmp_path_factory.mktemp("seeing"), vision=pads, spare_rows=4, mtp=True))


@pytest.fixture(scope="module")
def expected(folder):
    """The model's inputs."""
    sizes = {"shortest_edge": 4096, "longest_edge": MOST_TOKENS * 32 * 32}
    images = Qwen2VLImageProcessorPil(patch_size=16, size=sizes, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    processor = Processor(images, transformers.PreTrainedTokenizerFast.from_pretrained(folder), chat_template=TEMPLATE)
    processor.video_processor = types.SimpleNamespace(merge_size=2, temporal_patch_size=2)
    frames = np.stack([FRAMES[index].resize((96, 64), Image.Resampling.BICUBIC) for index in [*TAKEN, TAKEN[-1]]])
    video = {
        "pixel_values_videos": torch.cat([patches_of(pair)[0] for pair in np.split(frames, 3)]),
        "video_grid_thw": torch.tensor([[3, 4, 6]]),
    }
    metadata = {"video_metadata": [types.SimpleNamespace(fps=RATE, frames_indices=TAKEN.copy())]}
    inputs = dict(images(IMAGES, return_tensors="pt"))
    parts = [own | {"type": own["type"].removesuffix("_url")} for own in MESSAGES[0]["content"]]
    prompt = processor.tokenizer.apply_chat_template(user(*parts), tokenize=False, add_generation_prompt=True)
    if "get_text_with_replacements" not in vars(Qwen3VLProcessor):  # 5.17 wrongly keeps the marks around all frames
        prompt = prompt.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    pads = [processor.replace_image_token(inputs, index) for index in range(len(IMAGES))]
    prompt = processor.get_text_with_replacements([prompt], pads, [processor.replace_video_token(video | metadata, 0)])[
        0
    ]
    return inputs | video | {"input_ids": torch.tensor(processor.tokenizer(prompt)["input_ids"])}


def test_tokens_and_pixels_are_those_of_transformers(folder, expected):
    model = ServedModel(EngineConfig(model=str(folder), max_image_tokens=MOST_TOKENS), ServerSettings())
    request = openai_chat.read({"messages": MESSAGES})[1]
    asyncio.run(model.vision.load(request.attachments))
    (prompt,) = model.prepare(request, CAPACITY)
    assert prompt.tokens == expected["input_ids"][0].tolist()
    patches = torch.cat([patches_of(frames_of(media))[0] for media in prompt.media])
    assert torch.equal(patches, torch.cat([expected["pixel_values"], expected["pixel_values_videos"]]))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_server_gives_the_logprobs_of_transformers(folder, expected, ranks):
    flags = "--dtype", "float32", "--max-image-tokens", MOST_TOKENS, "--max-num-batched-tokens", 50, "--device", "cpu"
    fields = {"messages": MESSAGES, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True}
    fields |= {"return_token_ids": True, "logit_bias": {VOCAB_SIZE + 2: -100, VOCAB_SIZE + 3: -100}}
    with Server(folder, *flags, "--tensor-parallel-size", ranks) as server:
        replies = [Clients(server.url).http.post("/v1/chat/completions", json=fields).json() for _ in range(2)]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies] == [False, True]

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for choice in (reply["choices"][0] for reply in replies):
        output = torch.tensor([choice["token_ids"]])
        ids = torch.cat([expected["input_ids"], output[:, :-1]], 1)
        kinds = (ids == model.config.image_token_id) + 2 * (ids == model.config.video_token_id)
        with torch.inference_mode():
            logits = model(**expected | {"input_ids": ids, "mm_token_type_ids": kinds}).logits[0, -8:]
        actual = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
        torch.testing.assert_close(actual, logits.log_softmax(-1).gather(1, output.T)[:, 0], atol=3e-4, rtol=0)
