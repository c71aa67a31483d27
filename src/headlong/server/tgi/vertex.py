"""Vertex AI's envelope: several bodies in, and only their texts out."""

import asyncio
from typing import Any

import msgspec

from headlong.server.body import Fields, Json
from headlong.server.openai.chat import start_chat
from headlong.server.service import Service
from headlong.server.tgi.call import Call
from headlong.server.tgi.limits import Limits
from headlong.server.tgi.reply import Reply
from headlong.types.errors import RequestError

_MAX_INSTANCES = 256


async def predict(service: Service, limits: Limits, fields: Fields) -> list[str]:
    instances: list[Json] = fields.require("instances", list[dict[str, Any]])
    if not 1 <= len(instances) <= _MAX_INSTANCES:
        raise RequestError("instances", f"must list from 1 to {_MAX_INSTANCES} bodies, not {len(instances)}")
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_predict_one(service, limits, instance)) for instance in instances]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def _predict_one(service: Service, limits: Limits, instance: Json) -> str:
    if "messages" in instance:
        for field in ("n", "best_of", "beam_width"):  # a prediction is one string, and the limits count by request
            if instance.get(field) not in (None, 1):
                raise RequestError(field, "must be 1 in an instance")
        chat = await start_chat(service, Fields(instance | {"stream": None, "stream_options": None}))
        choices = msgspec.json.decode((await chat.respond()).body)["choices"]
        return choices[0]["message"]["content"] or ""
    reply = await Reply.start(service, limits, Call.parse(Fields(instance), do_sample=True))
    return str((await reply.result())["generated_text"])
