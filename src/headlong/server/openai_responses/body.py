"""The body of /v1/responses."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from msgspec import Meta

from headlong.inputs.text.chat_prompt import Effort
from headlong.inputs.text.constraints import ANY_OBJECT
from headlong.server.blocks import OneAnswerBody
from headlong.server.body import Body, Json, Unsupported, doc
from headlong.server.openai.dialects import HINTS, UNSUPPORTED
from headlong.server.openai_responses.history import ITEMS, ItemReference
from headlong.server.openai_responses.shapes import HostedTool
from headlong.server.openai_responses.tools import TOOLS
from headlong.server.variants import described
from headlong.types.errors import RequestError
from headlong.types.sampling import MAX_LOGPROBS

if TYPE_CHECKING:
    _Item: TypeAlias = Json
    _Tool: TypeAlias = Json
else:
    _Item, _Tool = described(*ITEMS, ItemReference), described(*TOOLS, HostedTool)

_FIELDS_HERE = ("metadata", "store", "prompt_cache_options")


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: Annotated[bool | None, doc("The schema always holds")] = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.schema is not None):
            raise RequestError("text.format.schema", "must be given if the type is json_schema, and only then")


class TextOptions(Body):
    format: TextFormat | None = None

    hints: ClassVar = ("verbosity",)

    def constraints(self) -> list[tuple[str, Any]]:
        if self.format is None or self.format.type == "text":
            return []
        return [("json_schema", ANY_OBJECT if self.format.schema is None else self.format.schema)]


class ReasoningOptions(Body):
    effort: Effort | None = None
    context: Annotated[Literal["auto", "current_turn", "all_turns"], doc("Whose thoughts the template gets")] = "auto"

    hints: ClassVar = ("summary", "generate_summary")  # the whole thought is returned
    unsupported: ClassVar = {"mode": Unsupported(["standard"]), "experimental": Unsupported([{}])}


class PromptCacheOptions(Body):
    prewarm: Annotated[bool, doc("Only fill the prefix cache")] = False

    hints: ClassVar = ("mode", "ttl", "comparison_response_id")


class ResponsesBody(OneAnswerBody):
    input: str | list[_Item] | None = None
    instructions: Annotated[str | None, doc("A system message, which the next response does not inherit")] = None
    previous_response_id: str | None = None
    store: Annotated[bool, doc("Keep the response in the server's memory")] = True
    truncation: Annotated[Literal["auto", "disabled"], doc("auto drops the oldest turns until it fits")] = "disabled"

    tools: Annotated[list[_Tool] | None, doc("Hosted tools are left out, here and in the reply")] = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None

    include: Annotated[list[str] | None, doc("reasoning.encrypted_content, message.output_text.logprobs")] = None
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0
    metadata: Annotated[Json | None, doc("Repeated in the reply")] = None
    prompt_cache_options: PromptCacheOptions | None = None

    constraint_holders: ClassVar = (*OneAnswerBody.constraint_holders, "text")
    hints: ClassVar = (
        *(name for name in HINTS if name not in _FIELDS_HERE),
        *("access_programs", "client_metadata", "max_tool_calls", "storage_routing"),  # the third is for hosted tools
    )
    unsupported: ClassVar = UNSUPPORTED | {
        "background": Unsupported([False], "use stream"),
        "context_management": Unsupported([[]], "shorten the input in the client, or use truncation"),
        "conversation": Unsupported([], "use previous_response_id"),
        "messages": Unsupported([], "send them as input"),
        "prompt": Unsupported([], "send instructions and input"),
        "reasoning_effort": Unsupported([], "use reasoning.effort"),
        "system": Unsupported([""], "use instructions"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.input or self.input == "" or self.previous_response_id):
            raise RequestError("input", "is required")

    @property
    def only_prefills(self) -> bool:
        return self.prompt_cache_options is not None and self.prompt_cache_options.prewarm

    @property
    def has_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())
