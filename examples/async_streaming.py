"""Streams to several asyncio tasks at once. Their requests share the engine's steps."""

import asyncio

from headlong import AsyncLLM, Request, SamplingParams

PROMPTS = ["Monday, Tuesday,", "One, two, three,", "A, B, C,"]


async def follow(llm: AsyncLLM, prompt: str) -> None:
    text = prompt
    async for update in llm.generate(Request(prompt, SamplingParams(max_tokens=6, temperature=0), streaming=True)):
        text += update.outputs[0].text
        print(text)


async def main() -> None:
    async with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        await asyncio.gather(*(follow(llm, prompt) for prompt in PROMPTS))


asyncio.run(main())
