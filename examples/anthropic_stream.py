"""Streams from a served model with Anthropic's client: python examples/anthropic_stream.py [URL]"""

import sys

import anthropic

client = anthropic.Anthropic(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000", api_key="none")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the capital of France?"}]

with client.messages.stream(model=model, messages=messages, max_tokens=24, extra_body={"temperature": 0}) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print()
