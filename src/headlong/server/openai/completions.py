"""What is particular to /v1/completions."""

from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from headlong.server.body import Fields
from headlong.server.openai.call import Call
from headlong.server.openai.reply import Json, Reply, finite
from headlong.server.service import Service
from headlong.text.detokenizer import Detokenizer
from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import RequestError
from headlong.types.outputs import CompletionOutput
from headlong.types.requests import Prompt

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route only


async def start_completion(service: Service, fields: Fields) -> Reply:
    model = service.find_model(fields.take("model", str))
    prompts = _split_prompts(fields.require("prompt", str | list[Any]))
    call = Call.parse(model, fields)
    call.params.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    requests = [call.request(prompt) for prompt in prompts]
    params = requests[0].params
    format = _CompletionFormat(
        None if params.logprobs is None else service.llm.get_tokenizer(), params.skip_special_tokens
    )
    return Reply(await service.start(requests), format, call)


def _split_prompts(prompt: str | list[Any]) -> list[Prompt]:
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
        return [prompt]
    try:
        prompts: list[Prompt] = msgspec.convert(prompt, list[str | list[int]])
    except msgspec.ValidationError as error:
        raise RequestError("prompt", f"is not valid: {error}") from None
    return prompts


class _CompletionFormat:
    id_prefix: ClassVar[str] = "cmpl"
    object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(self, tokenizer: Tokenizer | None, skip_special_tokens: bool) -> None:
        """Without a tokenizer it writes no log-probs."""
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._writers: dict[int, _LogprobWriter] = {}

    def choice(self, index: int, prompt: list[int], completion: CompletionOutput) -> Json:
        if self._tokenizer and index not in self._writers:
            self._writers[index] = _LogprobWriter(self._tokenizer, prompt, self._skip_special_tokens)
        return {
            "index": index,
            "text": completion.text,
            "logprobs": self._writers[index].write(completion) if self._tokenizer else None,
            "finish_reason": completion.finish_reason,
        }

    def chunks(self, index: int, prompt: list[int], update: CompletionOutput) -> Iterator[Json]:
        if update.text or update.logprobs or update.finish_reason:
            yield self.choice(index, prompt, update)


class _LogprobWriter:
    """Follows one choice, to know where in its text each token starts."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip_special_tokens)
        self._offset = 0

    def write(self, completion: CompletionOutput) -> Json:
        steps = list(zip(completion.token_ids, completion.logprobs or [], strict=True))
        return {
            "tokens": [self._name(id) for id, _ in steps],
            "token_logprobs": [finite(entries[id]) for id, entries in steps],
            "top_logprobs": [{self._name(id): finite(entries[id]) for id in entries} for _, entries in steps],
            "text_offset": [self._advance(id) for id, _ in steps],
        }

    def _name(self, token_id: int) -> str:
        """Names are keys, so parts of characters cannot all be U+FFFD."""
        spelling = self._tokenizer.token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _advance(self, token_id: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.push(token_id))
        return start
