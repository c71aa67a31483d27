"""Vertex AI's envelope: several bodies in, and only their texts out."""

import asyncio
import dataclasses
from typing import Any

from headlong.server.body import Fields, Json
from headlong.server.openai.chat import start_chat
from headlong.server.openai.dialects import ALIASES
from headlong.server.sender import FIELDS as SENDER_FIELDS
from headlong.server.service import Service
from headlong.server.tgi.call import TgiCall
from headlong.server.tgi.limits import TgiLimits
from headlong.server.tgi.reply import TgiReply
from headlong.types.errors import RequestError

_MAX_INSTANCES = 256
# A prediction is only text, so nothing else is computed.
_CHAT_EXTRAS = dict.fromkeys(("stream", "stream_options", "logprobs", "top_logprobs", "prompt_logprobs"))
_NO_DETAILS: Json = {"details": False, "decoder_input_details": False, "top_n_tokens": 0}


async def predict(service: Service, limits: TgiLimits, fields: Fields) -> list[str]:
    instances: list[Json] = fields.require("instances", list[dict[str, Any]])
    if not 1 <= len(instances) <= _MAX_INSTANCES:
        raise RequestError("instances", f"must list from 1 to {_MAX_INSTANCES} bodies, not {len(instances)}")
    sender = fields.take_each(SENDER_FIELDS)  # holds for every instance
    fields.finish()
    calls = [_read(instance, sender, fields.size) for instance in instances]
    num_samples = sum(call.parameters.best_of if isinstance(call, TgiCall) else 1 for call in calls)
    if num_samples > (limit := service.options.max_sequences):
        raise RequestError("instances", f"come to {num_samples} samples, and the limit is {limit}")
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_predict_one(service, limits, call)) for call in calls]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _read(instance: Json, sender: Json, size: int) -> TgiCall | Fields:
    """A call to generate, or the fields of a chat."""
    is_chat = "messages" in instance
    fields = Fields(instance | _CHAT_EXTRAS if is_chat else instance)
    fields.size = size
    for name, value in sender.items():
        fields.add(name, value, name)
    if not is_chat:
        call = TgiCall.parse(fields, do_sample=True)
        return dataclasses.replace(call, parameters=dataclasses.replace(call.parameters, **_NO_DETAILS))
    fields.lift("options")
    fields.rename(ALIASES)
    for name in ("n", "best_of", "beam_width"):  # a prediction is one string, and the limits count by request
        if fields.take(name, int, 1) != 1:
            raise RequestError(name, "must be 1 in an instance")
    return fields


async def _predict_one(service: Service, limits: TgiLimits, call: TgiCall | Fields) -> str:
    if isinstance(call, TgiCall):
        return await (await TgiReply.start(service, limits, call)).text()
    choice = await (await start_chat(service, call)).first_choice()
    return choice["message"]["content"] or ""
