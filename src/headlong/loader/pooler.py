"""Reads a pooling model's `Pooler`: from sentence-transformers' files, from config.json, and from the options."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec
import tokenizers
from msgspec import Meta, Struct
from msgspec.structs import replace

from headlong.loader.files import MODULES, exists, parse_settings, read_json, read_optional_json, read_text
from headlong.models.base import Config
from headlong.types.conventions import Json
from headlong.types.errors import ModelError, OptionError
from headlong.types.options import Count, EngineOptions
from headlong.types.pooling import DenseActivation, DenseModule, OutputActivation, Pooler, PoolingMode

TokenId: TypeAlias = Annotated[int, Meta(ge=0)]

# In the order in which their vectors are joined.
_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VLLM_MODES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_PROBLEMS: dict[Any, OutputActivation] = {"regression": "identity", "multi_label_classification": "sigmoid"}
_MAY_FOLLOW = {"Transformer": ("Pooling", "LogitScore"), "Pooling": ("Dense", "Normalize")}
_MAY_FOLLOW["Dense"] = _MAY_FOLLOW["Pooling"]


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Pooling(Struct):
    pooling_mode: Annotated[tuple[PoolingMode, ...], Meta(min_length=1)]
    include_prompt: bool = True

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        modes = raw.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if raw.get(flag)]
        return raw | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class _Dense(Struct):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: Literal[False] = False
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class _LogitScore(Struct):
    true_token_id: TokenId
    false_token_id: TokenId | None = None


class _MessageFormat(Struct):
    format: Literal["flat"] = "flat"


class _Modalities(Struct):
    message: _MessageFormat | None = None


class _Processing(Struct, forbid_unknown_fields=True):
    chat_template: Json = {}


class _TextSettings(Struct):
    """Those of sentence_bert_config.json and config_sentence_transformers.json."""

    max_seq_length: Count | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None
    query_expansion: None = None
    modality_config: _Modalities | None = None
    processing_kwargs: _Processing | None = None
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"


class _Labels(Struct):
    """Those of config.json."""

    id2label: dict[str, str] | None = None
    num_labels: Annotated[int, Meta(gt=0, le=2**20)] | None = None
    problem_type: str | None = None
    pad_token_id: int | None = None
    classifier_from_token: Annotated[list[str], Meta(min_length=1, max_length=2)] | None = None
    sentence_transformers: Json | None = None
    sbert_ce_default_activation_function: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        named = self.id2label or {}
        return tuple(named.get(str(id), f"LABEL_{id}") for id in range(self.num_labels or len(named) or 2))


class _PoolerConfig(Struct, forbid_unknown_fields=True):
    """The option, whose fields are vLLM's."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    dimensions: Count | None = None
    logit_mean: float | None = None
    logit_sigma: Annotated[float, Meta(gt=0)] | None = None
    task: Literal["embed", "classify"] | None = None
    enable_chunked_processing: Literal[False] = False


def asks_for_pooling(folder: Path, architecture: str, options: EngineOptions) -> bool:
    """For a model that could also generate."""
    if options.runner != "auto":
        return options.runner == "pooling"
    is_saved_so = architecture.endswith("ForSequenceClassification") or exists(folder / MODULES)
    return is_saved_so or options.convert in ("embed", "classify") or options.pooler_config is not None


def read_pooler(folder: Path, raw: Json, architecture: str, config: Config, options: EngineOptions) -> Pooler:
    files = ("sentence_bert_config.json", "config_sentence_transformers.json")
    text = parse_settings(
        read_optional_json(folder / files[0]) | read_optional_json(folder / files[1]), _TextSettings, folder
    )
    labels = parse_settings(raw, _Labels, folder / "config.json")
    has_classifier = architecture.endswith("ForSequenceClassification")
    modules = _read_modules(folder)
    if options.convert != "embed" and labels.classifier_from_token:  # as vLLM is told of Qwen3-Reranker's
        pooler = _scoring_by(_find_tokens(Path(options.tokenizer or folder), labels.classifier_from_token[::-1]))
    elif options.convert != "embed" and has_classifier and len(modules) < 2:
        names = labels.names
        usual = _PROBLEMS.get(labels.problem_type, "softmax" if names[1:] else "sigmoid")
        pooler = Pooler(modes=(config.classifier_mode,), size=len(names), activation=usual, labels=names)
        pooler = pooler if config.is_bidirectional else replace(pooler, padding_id=labels.pad_token_id)
    elif len(modules) > 1:
        pooler = _follow_modules(folder, modules, config.hidden_size)
    else:
        mode: PoolingMode = "mean" if config.is_bidirectional else "lasttoken"
        pooler = Pooler(modes=(mode,), size=config.hidden_size, activation="normalize")
    if options.convert == "classify" and not pooler.labels:
        raise OptionError(
            f"convert=classify needs a classifier's head, which {architecture} lacks; to score by the logits of two "
            'tokens, set hf_overrides to {"classifier_from_token": ["no", "yes"]}'
        )
    if options.convert == "embed" and pooler.labels:
        raise OptionError(f"convert=embed cannot be honoured: {folder / MODULES} describes {pooler.kind}")
    if any(token >= config.vocab_size for token in pooler.score_tokens):
        raise ModelError(f"{folder} scores by the tokens {pooler.score_tokens}, which are outside its vocabulary")
    named = (labels.sentence_transformers or {}).get("activation_fn") or labels.sbert_ce_default_activation_function
    if len(pooler.labels) == 1 and (named := text.activation_fn or named):
        pooler = replace(pooler, activation=_read_activation(str(named), ("identity", "sigmoid"), folder))
    longest = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
    pooler = replace(
        pooler,
        max_length=text.max_seq_length or (longest if isinstance(longest, int) and 1 < longest < 2**31 else None),
        lower_case=text.do_lower_case,
        prompts={name: prompt or "" for name, prompt in (text.prompts or {}).items()},
        default_prompt=text.default_prompt_name,
        dimensions=text.truncate_dim,
        templates_texts=bool(text.modality_config and text.modality_config.message),
        template_variables=text.processing_kwargs.chat_template if text.processing_kwargs else {},
    )
    if pooler.default_prompt not in (None, *pooler.prompts):
        raise ModelError(f"{folder / files[1]} has a default_prompt_name that is not among its prompts")
    return _override(pooler, options.pooler_config or {})


def _read_modules(folder: Path) -> list[_Module]:
    if not exists(path := folder / MODULES):
        return []
    try:
        modules = [each for each in msgspec.json.decode(read_text(path), type=list[_Module]) if each.kind != "Dropout"]
    except msgspec.DecodeError as error:
        raise ModelError(f"{path} is not a list of modules: {error}") from None
    allowed: tuple[str, ...] = ("Transformer",)
    for module in modules:
        if module.kind not in allowed:
            raise ModelError(
                f"{path} has a module {module.kind} that is not supported there. A Transformer may be followed by "
                "LogitScore, or by Pooling, Dense and Normalize"
            )
        own = PurePosixPath(module.path)
        if own.is_absolute() or ".." in own.parts or (module.kind == "Transformer" and own.parts):
            raise ModelError(f"{path} has its {module.kind} in {module.path!r}, which is not supported")
        allowed = _MAY_FOLLOW.get(module.kind, ())
    return modules


def _follow_modules(folder: Path, modules: list[_Module], hidden_size: int) -> Pooler:
    def read(module: _Module, kind: Any) -> Any:
        path = folder / module.path / "config.json"
        return parse_settings(read_json(path), kind, path)

    if modules[1].kind == "LogitScore":
        score = read(modules[1], _LogitScore)
        return _scoring_by([id for id in (score.true_token_id, score.false_token_id) if id is not None])
    pooling, layers, gives_scores = read(modules[1], _Pooling), [], False
    size = len(pooling.pooling_mode) * hidden_size
    for module in (module for module in modules if module.kind == "Dense"):
        dense, place = read(module, _Dense), folder / module.path
        if dense.in_features != size:
            raise ModelError(f"{place} takes {dense.in_features} values, but the module before it gives {size}")
        activation = _read_activation(dense.activation_function, get_args(DenseActivation), place)
        layers.append(DenseModule(module.path, size, dense.out_features, dense.bias, activation))
        size, gives_scores = dense.out_features, dense.module_output_name == "scores"
    last: OutputActivation = "normalize" if modules[-1].kind == "Normalize" else "identity"
    return Pooler(
        modes=pooling.pooling_mode,
        size=size,
        activation=("softmax" if size > 1 else "sigmoid") if gives_scores else last,
        labels=_Labels(num_labels=size).names if gives_scores else (),
        dense=tuple(layers),
        pools_prompt=pooling.include_prompt,
    )


def _scoring_by(tokens: list[int]) -> Pooler:
    return Pooler(modes=("lasttoken",), size=1, activation="sigmoid", labels=("LABEL_0",), score_tokens=tuple(tokens))


def _find_tokens(folder: Path, names: list[str]) -> list[int]:
    vocabulary = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    ids = [vocabulary.token_to_id(name) for name in names]
    if None in ids:
        raise ModelError(f"classifier_from_token has {names[ids.index(None)]!r}, which is not a token of the model")
    return [id for id in ids if id is not None]


def _read_activation(name: str, known: tuple[str, ...], place: Path) -> Any:
    """`name` is a class of PyTorch's, such as torch.nn.modules.linear.Identity."""
    if (own := name.rpartition(".")[2].lower()) not in known:
        raise ModelError(f"{place} has the activation {name}, which is none of {', '.join(known)}")
    return own


def _override(pooler: Pooler, given: Json) -> Pooler:
    try:
        own = msgspec.convert({name: value for name, value in given.items() if value is not None}, _PoolerConfig)
    except msgspec.ValidationError as error:
        raise OptionError(f"pooler_config is not supported: {error}") from None
    if own.task not in (None, "classify" if pooler.labels else "embed"):
        raise OptionError(f"pooler_config has task={own.task}, but the model is {pooler.kind}; set convert too")
    if mode := own.pooling_type or own.seq_pooling_type:
        if len(pooler.modes) > 1 and pooler.dense:
            raise OptionError("pooler_config cannot set pooling_type, as the model's Dense takes several poolings")
        size = pooler.size // len(pooler.modes)
        pooler = replace(pooler, modes=(_VLLM_MODES[mode],), size=size)
    if (activates := own.normalize if own.use_activation is None else own.use_activation) is not None:
        pooler = replace(pooler, activation=pooler.activation_if(activates))
    dimensions = own.dimensions or pooler.dimensions
    if dimensions and (pooler.labels or dimensions > pooler.size):
        raise OptionError(f"pooler_config has dimensions={dimensions}, but the model is {pooler.kind} of {pooler.size}")
    return replace(pooler, dimensions=dimensions, logit_mean=own.logit_mean or 0.0, logit_sigma=own.logit_sigma or 1.0)
