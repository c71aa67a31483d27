"""Gets structured output and a tool call through OpenAI's client (`pip install openai`). First start a server:

headlong serve HuggingFaceTB/SmolLM2-135M-Instruct
"""

from typing import Literal

import openai
import pydantic

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


class GetWeather(pydantic.BaseModel):
    """Looks up the weather in a city."""

    city: str = pydantic.Field(max_length=20)


# A grammar holds the answer to the schema, so even a model this small gives one that parses.
messages = [{"role": "user", "content": "Give the name and continent of the capital of France, in JSON."}]
reply = client.chat.completions.parse(model=MODEL, messages=messages, response_format=City, temperature=0)
print(repr(reply.choices[0].message.parsed))

# This model was not trained on tools, so the call is required. With one that was, leave the choice to it.
reply = client.chat.completions.parse(
    model=MODEL,
    messages=[{"role": "user", "content": "What is the weather in Paris?"}],
    tools=[openai.pydantic_function_tool(GetWeather)],
    tool_choice="required",
    parallel_tool_calls=False,
    temperature=0,
)
[call] = reply.choices[0].message.tool_calls
print(repr(call.function.parsed_arguments))
