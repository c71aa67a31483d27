"""The bodies of /completion and /infill, and their translation into a `Call`."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from headlong.inputs.text.fitting import context_length
from headlong.inputs.text.infill import File
from headlong.server.body import doc
from headlong.server.call import Call
from headlong.server.openai.body import OpenAiBody
from headlong.server.openai.dialects import HINTS, TOKEN_LIMITS
from headlong.server.service import Service
from headlong.types.errors import RequestError

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama.cpp's
_INFILL_MIN_P = 0.2
_NEEDS_CHOICES = {"logprobs": None, "prompt_logprobs": None, "echo": False, "exclude_input_from_output": True}


class NativeBody(OpenAiBody):
    """What both routes take, besides the sampling fields of OpenAI's."""

    n_indent: Annotated[int, Meta(ge=0), doc("Stop at a new line that is indented by less")] = 0
    t_max_predict_ms: Annotated[float, doc("Stop at a line's end once this long has passed since the first token")] = 0
    samplers: Annotated[tuple[str, ...], doc("Only with infill among them, which keeps to likely tokens")] = ()
    return_tokens: bool = False
    response_fields: Annotated[tuple[str, ...], Meta(max_length=64), doc("Keep only these paths")] = ()

    hints: ClassVar = (*HINTS, "id_slot", "t_max_prompt_ms")

    def __post_init__(self) -> None:
        if not self.only_reads:
            super().__post_init__()
        for name, value in self.given(_NEEDS_CHOICES).items():
            if value != _NEEDS_CHOICES[name]:
                raise RequestError(name, "is not supported here; use /v1/completions")
        if self.samplers and "infill" not in self.samplers:
            raise RequestError("samplers", "is supported only as [] or with infill; the order of the filters is fixed")

    @property
    def only_reads(self) -> bool:
        """Editors ask for no tokens to have a prompt cached."""
        return 0 in self.given(TOKEN_LIMITS).values()

    def prepare(self, service: Service) -> tuple[Call, bool]:
        """The call, and whether its prompt was truncated. This may be slow, so it belongs in a thread."""
        call = self.to_call(service, None, None, **_DEFAULTS)
        params = call.request.params
        call.request.streaming = True  # the limits on lines need the text as it comes
        if self.only_reads:
            params.max_tokens, params.min_tokens = 1, 0
        if self.samplers and params.n == 1:
            params.temperature = 0
        elif self.samplers:  # several suggestions must be able to differ
            params.temperature, params.min_p = 1, _INFILL_MIN_P
        return call, self._set_prompt(call)

    def _set_prompt(self, call: Call) -> bool:
        raise NotImplementedError


class NativeCompletionBody(NativeBody, kw_only=True):
    prompt: str | list[int]

    def _set_prompt(self, call: Call) -> bool:
        call.request.prompt = prompt = call.fit(self.prompt, add_special_tokens=True)
        if (kept := len(prompt)) != call.num_kept:
            return False
        longer = call.tokenizer.encode_last(self.prompt, kept + 1) if isinstance(self.prompt, str) else self.prompt
        return len(longer) > kept


class Extra(Struct):
    text: str
    filename: str = "tmp"


class InfillBody(NativeBody, kw_only=True):
    input_prefix: str
    input_suffix: str
    prompt: Annotated[str, doc("The end of the prefix")] = ""
    input_extra: Annotated[tuple[Extra, ...], doc("Other files, of which the last that fit are kept")] = ()

    def _set_prompt(self, call: Call) -> bool:
        call.names["prompt"] = "input_prefix"
        infill, context = call.set_infill("input_suffix"), context_length(call.service.llm.info)
        output = min(call.request.params.max_tokens or context // 4, context // 2)
        room = min(context - output, call.num_kept or context)
        files = [File(each.filename, each.text) for each in self.input_extra]
        call.request.prompt, is_cut = infill.fit(self.input_prefix + self.prompt, self.input_suffix, room, files)
        return is_cut
