"""Gets JSON that fits a schema: python examples/structured_output.py [MODEL]"""

import json
import sys

from moeray import LLM, SamplingParams, StructuredOutputsParams

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
schema = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
params = SamplingParams(temperature=0, max_tokens=128, structured_outputs=StructuredOutputsParams(json=schema))

with LLM(model, max_model_len=1024) as llm:
    [result] = llm.chat([{"role": "user", "content": "Ada is 36. Give her name and age as JSON."}], params)
    print(json.loads(result.outputs[0].text))
