"""Lets a served model call a function, with OpenAI's client: python examples/openai_tools.py [URL]"""

import json
import sys

import openai

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
model = client.models.list().data[0].id


def get_weather(city: str) -> str:
    return json.dumps({"city": city, "celsius": 23})


parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
function = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": parameters}
request = {"model": model, "tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 64}
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

asking = client.chat.completions.create(messages=messages, tool_choice="required", **request).choices[0].message
messages.append(asking)
for call in asking.tool_calls:
    result = get_weather(json.loads(call.function.arguments)["city"])
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(client.chat.completions.create(messages=messages, **request).choices[0].message.content)
