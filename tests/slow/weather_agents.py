"""One agent of each framework asks for the weather, through the server whose URL, key and model are the arguments.

For each, it prints a line of JSON: the framework, the towns that the tool was called with, and the final answer.
"""

import asyncio
import json
import sys

URL, KEY, MODEL = sys.argv[1:]
QUESTION, MAX_TOKENS, MAX_TURNS = "What is the weather in Paris?", 64, 3
towns = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    towns.append(city)
    return f"It is 23 degrees and sunny in {city}."


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=URL, api_key=KEY, temperature=0, max_tokens=MAX_TOKENS)
    state = create_agent(model, [get_weather]).invoke({"messages": QUESTION}, {"recursion_limit": 2 * MAX_TURNS})
    return state["messages"][-1].content


def pydantic_ai():
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=URL, api_key=KEY))
    agent = Agent(model, tools=[get_weather], model_settings={"temperature": 0, "max_tokens": MAX_TOKENS})
    return agent.run_sync(QUESTION, usage_limits=UsageLimits(request_limit=MAX_TURNS)).output


def openai_agents():
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="Forecaster",
        instructions="You are a helpful assistant.",
        model=agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=URL, api_key=KEY)),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=MAX_TOKENS),
        tools=[agents.function_tool(get_weather)],
    )
    return agents.Runner.run_sync(agent, QUESTION, max_turns=MAX_TURNS).final_output


def llama_index():
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    kinds = {"is_chat_model": True, "is_function_calling_model": True}
    model = OpenAILike(
        model=MODEL, api_base=URL, api_key=KEY, temperature=0, max_tokens=MAX_TOKENS, timeout=600, **kinds
    )

    async def run():
        return await FunctionAgent(tools=[get_weather], llm=model).run(QUESTION, max_iterations=MAX_TURNS)

    return str(asyncio.run(run()))


if __name__ == "__main__":
    for framework in (langchain, pydantic_ai, openai_agents, llama_index):
        towns.clear()
        try:
            answer = framework()
        except Exception as error:
            answer = repr(error)
        print(json.dumps([framework.__name__, towns, answer]), flush=True)
