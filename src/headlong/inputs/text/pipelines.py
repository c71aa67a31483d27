"""Applies transformers 5's overrides of tokenizer.json's pipeline, for the tokenizer classes of our families.

Most of its classes take only the vocabulary from that file. Models are trained and evaluated with the result.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import msgspec
import tokenizers
from tokenizers import processors

from headlong.loader.gguf.pre_tokenizers import PRE_TOKENIZERS

Json: TypeAlias = dict[str, Any]

_SPACE = "▁"
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_ALIASES = {"Bart": "Roberta"}
# By model_type, the class of a checkpoint that names none.
_USUAL_CLASSES = {"bart": "Roberta", "gpt2": "GPT2", "opt": "GPT2", "t5": "T5", "whisper": "Whisper"}
_USUAL_CLASSES |= dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma")
_USUAL_CLASSES |= dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2")

_SENTENCEPIECE_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_GPT2_TOKENS = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
_INFILL_TOKENS = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
_DEFAULT_TOKENS = {
    "Llama": _SENTENCEPIECE_TOKENS,
    "CodeLlama": _SENTENCEPIECE_TOKENS | _INFILL_TOKENS,
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
    "GPT2": _GPT2_TOKENS,
    "GPTNeoX": _GPT2_TOKENS,
    "Whisper": _GPT2_TOKENS,
    "Qwen2": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
    "Roberta": _SENTENCEPIECE_TOKENS
    | {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"},
    "T5": {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"},
}
_FRAMES = {"CodeLlama": ["bos_token", "$A"], "GPTNeoX": ["$A"], "T5": ["$A", "eos_token"]}


class Pipeline:
    """A tokenizer.json, as its class reads it."""

    def __init__(self, text: str, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> None:
        self._parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])  # the vocabulary stays unparsed
        self._steps = {name: msgspec.json.decode(self._parts.get(name, b"null")) for name in _STEPS}
        self._config = config
        self._class = choose_class(config, model_config)
        # Some checkpoints name a class of another kind, which would garble their text.
        is_byte_level = any(_find(self._steps[name], "ByteLevel") for name in ("pre_tokenizer", "decoder"))
        if is_byte_level == (self._class in ("Llama", "CodeLlama", "Gemma", "T5")):
            self._class = None

    @property
    def lacks_bos(self) -> bool:
        """DeepSeek asks for its BOS only in the config. transformers leaves it out, but training had it."""
        is_bare = (self._steps["post_processor"] or {}).get("type") == "ByteLevel"
        return is_bare and self._config.get("add_bos_token") is True

    def build(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(self._parts | self._new_steps()))
        if isinstance(model := backend.model, tokenizers.models.BPE):
            model.dropout = None
            if self._class in ("Llama", "CodeLlama", "Gemma"):
                model.byte_fallback = model.fuse_unk = True
        return backend

    def default_tokens(self, backend: tokenizers.Tokenizer) -> dict[str, str]:
        """The class's defaults for `bos_token` and the like, which a config need not name."""
        defaults = _DEFAULT_TOKENS.get(self._class or "", {})
        return {name: token for name, token in defaults.items() if backend.token_to_id(token) is not None}

    def frame(self, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        """Sets the special tokens around a text, for the classes that override tokenizer.json's post-processor."""
        named = ((role, token, backend.token_to_id(token)) for role, token in named_tokens.items())
        known = {role: (token, id) for role, token, id in named if id is not None}
        if self._class == "Roberta" and {"sep_token", "cls_token"} <= known.keys():
            flags = self._config.get("trim_offsets") is not False, bool(self._config.get("add_prefix_space"))
            backend.post_processor = processors.RobertaProcessing(known["sep_token"], known["cls_token"], *flags)
        elif (template := _FRAMES.get(self._class or "")) and (roles := set(template) - {"$A"}) <= known.keys():
            ids = [(role, known[role][1]) for role in roles]
            backend.post_processor = processors.TemplateProcessing(template, special_tokens=ids)

    def _new_steps(self) -> Json:
        prefix, splitter = self._config.get("add_prefix_space"), self._steps["pre_tokenizer"] or {}
        match self._class:
            case "Llama" | "CodeLlama":
                prefix = prefix is None or bool(prefix)
                is_legacy = self._class == "Llama" and self._config.get("legacy")
                scheme = "never" if not prefix else "always" if is_legacy else "first"
                return {
                    "normalizer": None,
                    "pre_tokenizer": _metaspace(scheme, split=False),
                    "decoder": _piece_decoder(strips=prefix or self._class == "CodeLlama"),
                }
            case "Gemma":
                return {
                    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
                    "pre_tokenizer": None,
                    "decoder": _piece_decoder(strips=False),
                }
            case "T5":
                metaspace = _metaspace("always", split=True)
                return {
                    "normalizer": _find(self._steps["normalizer"], "Precompiled"),
                    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
                    "decoder": metaspace,
                }
            case "Qwen2":
                [pattern] = PRE_TOKENIZERS["qwen2"].patterns
                split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
                steps = [split, _byte_level(bool(prefix), use_regex=False)]
                return {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
            # transformers also drops a file's own rules for splitting, with which the model was trained. Those stay.
            case "GPT2" | "GPTNeoX" | "Roberta" | "Whisper" if splitter.get("type") == "ByteLevel":
                return {
                    "normalizer": {"type": "NFC"} if self._class == "GPTNeoX" else None,
                    "pre_tokenizer": _byte_level(bool(prefix), use_regex=True),
                }
        return {}


def choose_class(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str | None:
    """The tokenizer class's name without "Tokenizer", or None to read tokenizer.json as it is."""
    model_type = str(model_config.get("model_type"))
    if model_type == "phi3" or (model_type in ("mistral", "mixtral") and "auto_map" not in config):
        return None
    if not (named := config.get("tokenizer_class") or model_config.get("tokenizer_class")):
        return _USUAL_CLASSES.get(model_type)
    name = str(named).removesuffix("Fast").removesuffix("Tokenizer")
    return _ALIASES.get(name, name)


def _find(step: Json | None, kind: str) -> Json | None:
    if not step or step.get("type") == kind:
        return step
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("decoders") or ()
    return next(filter(None, (_find(each, kind) for each in inner)), None)


def _metaspace(scheme: str, *, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": split}


def _byte_level(add_prefix_space: bool, *, use_regex: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": False, "use_regex": use_regex}


def _piece_decoder(*, strips: bool) -> Json:
    steps: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    return {"type": "Sequence", "decoders": steps + [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * strips}
