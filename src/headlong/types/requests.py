"""What a caller asks for. Values are checked when the request is submitted."""

import copy
import enum
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NotRequired, Protocol, Self, TypeAlias, TypedDict

from headlong.types.outputs import Tensor

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, a `TextPrompt`, a `TokensPrompt`, an `EmbedsPrompt` or an `ExplicitEncoderDecoderPrompt`."""
Folder: TypeAlias = str | os.PathLike[str]

# Of `SamplingParams`; at most one may be set.
GRAMMAR_FIELDS = ("json_schema", "regex", "grammar", "choices", "structural_tag")


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]
    """The text of those ids, which is only repeated in the output."""
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    mm_processor_kwargs: NotRequired[Mapping[str, Any]]


class EmbedsPrompt(TypedDict):
    prompt_embeds: Tensor
    """[length, hidden], in place of the tokens' embeddings."""
    prompt_token_ids: NotRequired[Sequence[int]]
    prompt_is_token_ids: NotRequired[Sequence[bool]]
    """True where the token of `prompt_token_ids` counts, and not the row."""
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: Prompt
    decoder_prompt: Prompt | None


class RequestOutputKind(enum.Enum):
    """What each update of a stream holds."""

    CUMULATIVE = 0  # all of the output so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # there is one update, at the end


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """One constraint on the output. Each means what the like-named field of `SamplingParams` does."""

    json: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    """Any JSON object."""
    structural_tag: Mapping[str, Any] | str | None = None


class LogitsProcessor(Protocol):
    def __call__(self, request_id: int, logits: Tensor, token_ids: list[int], client_id: Any, /) -> Tensor | None:
        """Edits float32 logits [vocab] in place, or returns others. `token_ids` is the prompt and the output so far."""


BatchedLogitsProcessor: TypeAlias = Callable[[list[int], list[Tensor], list[list[int]], list[Any]], Any]
"""As a `LogitsProcessor`, with a list for each argument."""


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to decode."""

    # Stopping
    max_tokens: int | None = None
    """Most tokens to generate. Unset or too large, it becomes the rest of the context."""
    min_tokens: int = 0
    """Nothing but `max_tokens` or a finished grammar ends the output within this many tokens."""
    stop: str | Sequence[str] | None = None
    """Strings that end the output. Only generated text is searched."""
    stop_token_ids: Sequence[int] | None = None
    """Tokens that end the output, besides EOS."""
    stop_words: Sequence[Sequence[int]] | None = None
    """Token sequences that end the output and stay in it. One may begin in the prompt."""
    end_id: int | None = None
    """The EOS token, instead of the model's own."""
    pad_id: int | None = None
    """Must be a token id. No output is ever padded, so it appears in none."""
    ignore_eos: bool = False
    thinking_token_budget: int | None = None
    """Most tokens in a thought, which is then closed so that the answer can follow. -1 sets no limit."""

    # Rules, in the order in which they apply
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None
    apply_batched_logits_processor: bool = False
    """Also run the engine's `batched_logits_processor`."""
    logit_bias: Mapping[int, float] | None = None
    embedding_bias: Sequence[float] | None = None
    """A tensor, array or list [vocab] that is added to the logits."""
    allowed_token_ids: Sequence[int] | None = None
    """Bans all other tokens, EOS included."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the output."""
    presence_penalty: float = 0.0
    """Subtracted from the logits of tokens in the output."""
    frequency_penalty: float = 0.0
    """Subtracted for each time that a token is in the output."""
    relative_frequency_penalty: bool = False
    """As in TGI: `frequency_penalty` is multiplied by the token's share of the prompt and the output instead."""
    no_repeat_ngram_size: int = 0
    """Bans each token that would repeat a run of this many, in the prompt or the output."""
    bad_words: Sequence[str | Sequence[int]] | None = None
    """Bans the last token of each wherever the rest precede it. A string counts with and without a leading space."""
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    """In Lark's syntax or GBNF."""
    choices: Sequence[str] | None = None
    structural_tag: Mapping[str, Any] | str | None = None
    """Free text with tagged parts, each held to a schema. It is in XGrammar's format."""
    structured_outputs: StructuredOutputsParams | None = None
    """Any one of the five above."""

    # Sampling. The filters apply in this order, and tokens that tie stand or fall together.
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """Keep the k likeliest tokens. 0 and -1 keep all."""
    top_p: float = 1.0
    """Keep the fewest likeliest tokens whose probabilities reach this sum."""
    top_p_decay: float = 1.0
    """Each token multiplies `top_p` by this, down to `top_p_min`, except that `top_p_reset_id` restores it."""
    top_p_min: float = 1e-6
    top_p_reset_id: int | None = None
    min_p: float = 0.0
    """Keep the tokens that are at least this fraction as likely as the likeliest."""
    typical_p: float = 1.0
    """Keep the tokens whose surprise is nearest to the entropy, until their probabilities reach this sum."""
    seed: int | None = None
    """A signed or unsigned 64-bit integer. Unset or -1, one is drawn at submit."""

    # Several outputs
    n: int = 1
    best_of: int | None = None
    """Draw this many samples, and return the `n` with the highest cumulative log-prob."""
    best_per_token: bool = False
    """As in OpenAI's API: `best_of` goes by the mean log-prob instead."""
    beam_width: int = 1
    length_penalty: float = 1.0
    """A finished beam's score is divided by its length to this power."""
    early_stopping: bool | Literal["never"] = False
    """Once `beam_width` beams have finished: stop, stop if no better one is likely, or stop if none is possible."""
    beam_search_diversity_rate: float = 0.0
    """Added to a candidate's score, for ranking only, for each beam that ranks above its own."""

    # Speed. These never change the answer, and a beam search takes no drafts.
    speculate: Literal["auto", "off", "suffix", "lookahead", "draft"] | bool | None = None
    """The source of this request's drafts, instead of the engine's. True and False switch them on and off."""
    lookahead_config: tuple[int, int, int] | None = None
    """(W, N, G), each within the engine's. Unless `speculate` is set, this chooses lookahead."""

    # What is returned
    logprobs: int | None = None
    """Return each chosen token's log-prob, and those of this many of the likeliest tokens (0 to 20)."""
    logprobs_mode: Literal["raw", "processed"] = "raw"
    """With processed, the output's log-probs and logits are those after the rules, temperature and filters."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_encoder_output: bool = False
    exclude_input_from_output: bool = True
    """False puts the prompt before each output's text and tokens, unless it is streamed."""
    include_stop_str_in_output: bool = False
    """Keep the text of the stop string or stop token."""
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    """Has no effect: the text never has a space that its tokens do not spell."""
    detokenize: bool = True
    """False leaves the output's text empty."""
    output_kind: RequestOutputKind | None = None
    """Unset, a `Request` streams what is new, and a bare prompt all of the output so far."""

    def clone(self) -> Self:
        """A copy whose lists and dicts are its own. Logits processors are shared."""
        processors = self.logits_processor if isinstance(self.logits_processor, Sequence) else [self.logits_processor]
        return copy.deepcopy(self, {id(processor): processor for processor in processors})


@dataclass(slots=True)
class BeamSearchParams:
    """For `LLM.beam_search`. Each field means what it does in `SamplingParams`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None


@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """How to embed, score or classify a text."""

    dimensions: int | None = None
    """Keep this many of an embedding's first values, before it is normalized. It suits Matryoshka models."""
    use_activation: bool | None = None
    """Whether to normalize an embedding, or turn logits into probabilities. Unset, the model's files decide."""
    prompt_name: str | None = None
    """One of the model's prompts, such as query, which then goes before the text."""
    instruction: str | None = None
    """The text of such a prompt. A reranker's chat template gets it as the system message."""
    truncate_prompt_tokens: int | None = None
    """Cut a longer text to this many tokens, or with -1 to as many as fit. Unset, it is refused."""
    truncation_side: Literal["left", "right"] = "right"
    """The end that is cut."""
    max_tokens_per_query: int | None = None
    """Cut the first text of a pair to this many tokens."""
    max_tokens_per_doc: int | None = None
    """The same for the second."""
    add_special_tokens: bool = True
    chat_template: str | None = None
    """A Jinja template that gets a text as a user's message, and a pair with the roles query and document."""


class UnsetParams(SamplingParams):
    """Marks a request that was given no parameters. The model's defaults apply, except to fields that are changed."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Markup:
    """A part of a chat's output that is not content, such as a thought or a tool call."""

    opener: str
    closer: str
    """Without one, it runs to the end."""
    leading: bool = False
    """It can come only before any content."""
    opened: bool = False
    """The prompt ends inside it."""
    ending: str = ""
    """Only a thought has one: the text that a thinking budget forces, which ends in the closer."""


@dataclass(frozen=True, slots=True)
class LoRA:
    """An adapter as tensors, in TensorRT-LLM's form. Once it is cached, its `task_id` alone will do."""

    task_id: int
    weights: Tensor | None = None
    """A row for each row of `config`: A [rank, in], then B [out, rank] with the scaling in it, then padding."""
    config: Tensor | None = None
    """Rows of (module, layer, rank)."""


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """vLLM's way to name a PEFT folder. An adapter is known by its content, so the name and id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: Folder
    """Or the id of one on the Hugging Face Hub."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Has no effect: a folder whose files have changed is always read again."""


AdapterSource: TypeAlias = Folder | LoRA | LoRARequest


@dataclass(slots=True)
class Request:
    """What to run."""

    prompt: Prompt
    params: SamplingParams = field(default_factory=UnsetParams)
    """Without any, the model's generation_config.json decides."""
    _: KW_ONLY
    streaming: bool = False
    """Deliver an update after every step, not only at the end."""
    priority: float = 0.5
    """From 0 to 1. Higher goes first, and equal priorities go in order of arrival."""
    fairness_key: str | None = None
    """Slots are shared equally among requests of one priority, and those with the same key count as one."""
    timeout: float | None = None
    """Seconds from submitting, waiting included, after which the request ends with what it has."""
    client_id: Any = None
    """Opaque; echoed in every output, and given to logits processors."""
    cache_salt: str | Mapping[int, str] | None = None
    """Requests share cached pages and drafts only if their salts agree. A mapping gives each salt the prompt index from
    which it counts, so that what comes before can be shared more widely."""
    watermark: tuple[float, float] | None = None
    """(gamma, delta), as in TGI: each token picks a share gamma of the vocabulary, whose logits then gain delta."""
    lora: AdapterSource | None = None
    """A registered name, a PEFT folder or tensors."""
    prompt_embedding_table: Tensor | Folder | None = None
    """[rows, hidden], where the prompt's id `vocab_size + i` selects row i; or a PEFT prompt-tuning folder."""
    input_token_extra_ids: Sequence[int] | None = None
    """A uint64 for each prompt token. Prompts share cached pages only where these agree too."""
    decoder_prompt: Prompt | None = None
    """Where `prompt` feeds an encoder: the start of the output, after the model's start token."""
    answer_prefix: str = ""
    """The end of the prompt that is already part of the answer. A grammar goes on from this text."""
    markup: Sequence[Markup] = ()
    """Where `stop` and `stop_words` do not count. Markers stay in the text even if they are special tokens."""
    pooling: PoolingParams | None = None
    """Asks an embedder, a reranker or a classifier for the prompt's vector, in place of `params`."""
    pair: str | None = None
    """With `pooling`: the document that a reranker scores against the prompt."""
    multi_modal_data: Mapping[str, Any] | None = None
    """`{"image": ...}` with one image or a list, for the placeholders in the prompt; or `video`, or `audio`."""
    mm_processor_kwargs: Mapping[str, Any] | None = None
    """Settings of the model's image processor, such as `max_pixels`."""
    encoder_features: Tensor | None = None
    """[frames, bins], for a speech model. `prompt` is then the decoder's, and may be empty."""
    encoder_output_length: int | None = None
    """The model determines this length, so the value is only checked."""
    position_ids: Sequence[int] | None = None
    """One for each prompt token. The output goes on from the last."""
    prediction: str | Sequence[int] | None = None
    """Text that the output is likely to repeat in long stretches, such as a file that it edits. Drafts come from it."""
    draft_tokens: Sequence[int] | None = None
    """A guess at the start of the output, which is checked in one step."""
    draft_logits: Tensor | None = None
    """[draft tokens, vocab], from whose softmax they were drawn. They are then judged by rejection sampling."""
    acceptance_threshold: float | None = None
    """Accept a caller's draft token if its probability is this fraction of the draft's. This changes the answer."""
