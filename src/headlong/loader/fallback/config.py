"""From config.json to a traced model of transformers. Importing this imports transformers, which takes seconds."""

import logging
import math
from pathlib import Path
from typing import Any

import transformers
from msgspec.structs import replace
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headlong.layers.rotary import Context
from headlong.loader.fallback.names import idle_modules, match_names, moved_modules, usual_origins
from headlong.loader.fallback.stored import open_as_stored, storage_settings
from headlong.loader.files import parse_settings
from headlong.models.base import Config, Model
from headlong.models.fallback.embedding import find_embedding
from headlong.models.fallback.graph import ExpertsOp, Untraceable
from headlong.models.fallback.model import InterleavedTracedModel, ModelTrace, TracedConfig, TracedModel, refusing
from headlong.models.fallback.patterns import split_head
from headlong.models.fallback.skeleton import Skeleton
from headlong.types.errors import ModelError
from headlong.types.options import EngineOptions

logger = logging.getLogger(__name__)

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CODE_KEYS = ("auto_map", "trust_remote_code")  # by which a nested config could ask for code to be run
_CONTEXTS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")


def trace_config(folder: Path, raw: dict[str, Any], name: str, options: EngineOptions) -> tuple[type[Model], Config]:
    """`raw` is the folder's config.json, and `name` its architecture.

    Many folders still have code for transformers 4, for a model that transformers has since taken in.
    """
    if options.trust_remote_code and "AutoModelForCausalLM" in _auto_map(raw):
        try:
            return _trace(folder, raw, name, options, own_code=True)
        except ModelError as refusal:
            if not hasattr(transformers, name):
                raise
            logger.warning("%s. So transformers' own %s is tried instead", refusal, name)
    return _trace(folder, raw, name, options, own_code=False)


def _trace(
    folder: Path, raw: dict[str, Any], name: str, options: EngineOptions, *, own_code: bool
) -> tuple[type[Model], Config]:
    refusal = f"{folder / 'config.json'}: the architecture {name} is not supported"
    with refusing(refusal):
        kind, own, code = _find_code(folder, raw, own_code)
        refusal += f" through {code}"
    with refusing(refusal):
        skeleton, context = Skeleton(kind, own), _context_of(own.get_text_config())
        tracer = skeleton.trace(traced_context := context.longest)
        graph = tracer.graph
        used = set(graph.count_weights())
        head = split_head(graph)
        embedding = find_embedding(graph, skeleton, traced_context, head.factor.width)
    if (limit := tracer.context_limit) < context.longest:
        logger.warning("%s attends in chunks, so its context is cut to the first, of %d tokens", name, limit)
        context = context._replace(usual=limit, longest=limit)
    settings = storage_settings(folder) | {
        "vocab_size": head.factor.width,
        "hidden_size": graph.output.size,
        "num_hidden_layers": tracer.num_layers,
        "tie_word_embeddings": embedding.name in skeleton.tied.get(head.factor.weight.name, ()),
        "trace": None,
    }
    config = parse_settings(settings, TracedConfig, folder / "config.json")
    origins, unused = usual_origins(skeleton), list[str]()
    interleaved = any(isinstance(node.op, ExpertsOp) and node.op.interleaved for node in graph.nodes)
    if options.load_format != "dummy":
        with refusing(refusal):
            stored = open_as_stored(folder, interleaved=interleaved).shapes
            origins, unused = match_names(skeleton, stored, used, interleaved=interleaved)
    unused += idle_modules(skeleton, used)
    names = origins, unused, moved_modules(skeleton, origins)
    parts = skeleton, tracer.calls, graph, head, embedding, *names, context, traced_context
    family = InterleavedTracedModel if interleaved else TracedModel
    return family, replace(config, trace=ModelTrace(refusal, *parts, code))


def _auto_map(raw: dict[str, Any]) -> dict[str, Any]:
    return own if isinstance(own := raw.get("auto_map"), dict) else {}


def _find_code(folder: Path, raw: dict[str, Any], own_code: bool) -> tuple[Any, Any, str]:
    """The model's class, transformers' config for it, and whose code it is."""
    own, model_type, library = _auto_map(raw), str(raw.get("model_type")), f"transformers {transformers.__version__}"
    dropped = {"quantization_config", *(() if own_code else _CODE_KEYS)}
    try:
        if own_code:
            kind: Any = get_class_from_dynamic_module(own["AutoModelForCausalLM"], folder)
            config_kind: Any = get_class_from_dynamic_module(own["AutoConfig"], folder) if "AutoConfig" in own else None
            code = f"the {kind.__name__} in its folder"
        else:
            named = raw.get("architectures") or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, model_type)
            known = str(named[0] if isinstance(named, list) else named)
            if not (kind := getattr(transformers, known, None)):
                advice = "; its folder has code for it, which runs only with trust_remote_code"
                raise Untraceable(f"{library} does not have it{advice if 'AutoModelForCausalLM' in own else ''}")
            if not known.endswith(_GENERATORS) and known not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
                raise Untraceable("it is not a model that generates text")
            config_kind, code = model_type in CONFIG_MAPPING and CONFIG_MAPPING[model_type], library
        config = (config_kind or kind.config_class).from_dict(_clean(raw, dropped))
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"its code or settings cannot be loaded: {type(error).__name__}: {error}") from error
    if config.is_encoder_decoder:
        raise Untraceable("it is an encoder-decoder, and only decoders run through transformers")
    if code == library and not isinstance(config, kind.config_class):
        config = config.get_text_config()
        if not isinstance(config, kind.config_class):
            raise Untraceable(f"its model_type, {model_type}, is another model's")
    return kind, config, code


def _clean(value: Any, dropped: set[str]) -> Any:
    """A copy without these keys at any depth, and with floats for what transformers saves as {"__float__": ...}."""
    if isinstance(value, list):
        return [_clean(each, dropped) for each in value]
    if not isinstance(value, dict):
        return value
    if "__float__" in value:
        return float(value["__float__"])
    return {key: _clean(each, dropped) for key, each in value.items() if key not in dropped}


def _context_of(config: Any) -> Context:
    """Only a claim: the tables show whether positions are encoded alike at these lengths."""
    length = next((own for key in _CONTEXTS if (own := getattr(config, key, None))), 2048)
    if not isinstance(length, int) or length < 2:
        raise Untraceable(f"its context, of {length!r} tokens, is too short")
    if not (rope := getattr(config, "rope_parameters", None)):
        return Context(length, length, embeddable=length)
    short = 0
    for own in [each for each in rope.values() if isinstance(each, dict)] or [rope]:  # by type of layer, or for all
        original = own.get("original_max_position_embeddings") or length
        if own.get("rope_type") == "yarn":
            length = max(length, math.floor(original * (own.get("factor") or 1)))
        elif own.get("rope_type") == "longrope" and original < length:
            short = original
    return Context(length, length, short)
