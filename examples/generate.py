"""Continues a batch of prompts, and streams a chat: python examples/generate.py [MODEL]"""

import sys

from moeray import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"

with LLM(model, max_model_len=1024) as llm:
    for result in llm.generate(["The capital of France is", "1, 2, 3,"], SamplingParams(temperature=0, max_tokens=8)):
        print(f"{result.prompt!r} -> {result.outputs[0].text!r}")

    question = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
    for piece in llm.stream(question, SamplingParams(temperature=0, max_tokens=40)):
        print(piece.text, end="", flush=True)
    print()
