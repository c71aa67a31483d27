"""The fields of /v1/audio/transcriptions and /v1/audio/translations."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self, TypeAlias

from msgspec import Meta

from headlong.inputs.audio.vocabulary import WhisperVocabulary
from headlong.server.body import Fields, Unsupported
from headlong.server.sender import Sender
from headlong.server.service import ServedModel, Service
from headlong.types.errors import RequestError

Format: TypeAlias = Literal["json", "text", "srt", "vtt", "verbose_json"]

_OPENAI_NAME = "whisper-1"  # many programs offer no way to send another


def _number(value: int) -> Unsupported:
    return Unsupported((str(value), f"{value}.0"))  # a form's values are text


# OpenAI's and vLLM's.
_UNSUPPORTED = {
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references"), Unsupported()),
    **dict.fromkeys(("keywords", "hotwords"), Unsupported(advice="put the words in prompt")),
    "languages": Unsupported(advice="give one as language"),
    "to_language": Unsupported(advice="/v1/audio/translations writes English"),
    "max_completion_tokens": Unsupported(),
    "use_beam_search": Unsupported(("false", "False")),
    "top_k": Unsupported(("0", "-1")),
    **dict.fromkeys(("n", "top_p", "repetition_penalty", "length_penalty"), _number(1)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), _number(0)),
}
# They say how to find the speech in a file, which is always done.
_HINTS = (
    "chunking_strategy",
    *(f"chunking_strategy[{name}]" for name in ("type", "prefix_padding_ms", "silence_duration_ms", "threshold")),
)


@dataclass(frozen=True, kw_only=True)
class AudioCall:
    model: ServedModel
    file: bytes
    language: str | None
    prompt: list[int]
    temperature: float
    seed: int | None
    format: Format
    stream: bool
    sender: Sender

    @classmethod
    def parse(cls, service: Service, vocabulary: WhisperVocabulary, fields: Fields) -> Self:
        name, language = fields.take("model", str), fields.take("language", str)
        means_base = name == _OPENAI_NAME and name not in service.llm.list_loras()
        if not isinstance(file := fields.require("file", object), bytes):
            raise RequestError("file", "must be one uploaded file, not text")
        call = cls(
            model=service.find_model(None if means_base else name),
            file=file,
            language=language and vocabulary.find_language(language),
            prompt=vocabulary.encode(fields.take("prompt", str, "")),
            temperature=fields.take("temperature", Annotated[float, Meta(ge=0, le=1)], 0.0),
            seed=fields.take("seed", int),
            format=fields.take("response_format", Format, "json"),
            stream=fields.take("stream", bool, False),
            sender=Sender.take(fields),
        )
        if call.stream and call.format not in ("json", "text"):
            raise RequestError("stream", "is supported only when response_format is json or text")
        if granularities := fields.take("timestamp_granularities", list[str] | str):
            if granularities != "segment" and set(granularities) != {"segment"}:
                raise RequestError("timestamp_granularities", "is supported only as segment; words are not timed")
            if call.format != "verbose_json":
                raise RequestError("timestamp_granularities", "is allowed only when response_format is verbose_json")
        fields.skip(_HINTS)
        fields.finish(_UNSUPPORTED)
        return call
