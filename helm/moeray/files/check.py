"""`helm test`: waits for the server at URL for up to SECONDS, and has it write some tokens."""

import json
import os
import sys
import time
import urllib.request

url, deadline = sys.argv[1], time.monotonic() + float(sys.argv[2])
key = os.environ.get("MOERAY_API_KEY", "").strip()  # a Secret made from a file ends with a newline
headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}


def call(path: str, body: dict | None = None) -> dict:
    request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)


while True:
    try:
        call("/health")
        break
    except OSError as error:
        if time.monotonic() > deadline:
            sys.exit(f"{url} is not ready ({error}); see the routers' logs")
        time.sleep(2)

model = call("/v1/models")["data"][0]["id"]
reply = call("/v1/completions", {"model": model, "prompt": "One, two,", "max_tokens": 8, "ignore_eos": True})
if reply["usage"]["completion_tokens"] != 8:
    sys.exit(f"8 tokens were asked for, and the reply was {reply}")
print(f"{model} answered: {reply['choices'][0]['text']!r}")
