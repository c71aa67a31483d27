"""From a header's vocabulary to tokenizer.json and tokenizer_config.json."""

import base64
import functools
from typing import NoReturn

from headlong.loader.gguf.config import read_architecture
from headlong.loader.gguf.header import GgufHeader
from headlong.loader.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from headlong.loader.gguf.settings import Json
from headlong.types.errors import ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # types of token
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding"}
_DEFAULT_IDS: dict[str, dict[str, int]] = {
    "gpt2": {},
    "gemma4": {},
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}
# A file records only one of a model's EOS tokens, so the other stop tokens are recognized by their text.
_STOP_TOKENS = frozenset(
    {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|EOT|>"}
    | {"<end_of_turn>", "<eos>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>", "<turn|>", "<|tool_response>"}
    | {"<|return|>", "<|call|>", "<|eot|>", "[EOT]", "[EOS]", "[e~["}
)
_NORMALIZERS = ("lowercase", "strip_accents", "nfkc")  # that are not implemented
_OLD_PRE_TOKENIZERS = {"gpt2": "gpt-2", "qwen2": "qwen2"}  # by architecture, for files from before tokenizer.ggml.pre
_COMPOSING = ("qwen35", "qwen35moe")  # architectures whose text is in NFC, which older files do not record
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "▁"


def has_vocabulary(header: GgufHeader) -> bool:
    return header.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


class GgufVocabulary:
    def __init__(self, header: GgufHeader) -> None:
        self._header, self._model = header, header.need("tokenizer.ggml.model", str)
        self._architecture = header.get("general.architecture", "")
        if self._model not in _DEFAULT_IDS:
            self._refuse(f"the tokenizer {self._model!r} is not supported; Headlong reads {', '.join(_DEFAULT_IDS)}")
        tokens = header.need("tokenizer.ggml.tokens", list[str])
        types = header.find("tokenizer.ggml.token_type", list[int]) or [_NORMAL] * len(tokens)
        if len(types) != len(tokens):
            raise ModelError(f"{header.path}: tokenizer.ggml.token_type must have an entry for each token")
        while types and types[-1] == _UNUSED:  # they pad the vocabulary to the embedding's size
            del tokens[-1], types[-1]
        # Older converters mark some stop tokens as ordinary text. llama.cpp overrides that too.
        types = [_CONTROL if token in _STOP_TOKENS else type for token, type in zip(tokens, types, strict=True)]
        self._tokens, self._types = tokens, types
        ids = {
            role: header.get(f"tokenizer.ggml.{key}_token_id", _DEFAULT_IDS[self._model].get(role, -1))
            for role, key in _ROLES.items()
        }
        self._ids = {role: id for role, id in ids.items() if 0 <= id < len(tokens)}

    @functools.cached_property
    def eos_ids(self) -> list[int]:
        named = {self._ids[role] for role in ("eos", "eot", "eom") if role in self._ids}
        known = {self._tokens[id]: id for id in self._added if self._tokens[id] in _STOP_TOKENS}
        if "<|return|>" in known:  # in gpt-oss's format, <|end|> closes a thought, and the answer follows
            known.pop("<|end|>", None)
        return sorted(named.union(known.values()))

    def make_config(self) -> Json:
        # A named token becomes special, and some files name an ordinary one in a role that the model does not have.
        named = {role: id for role, id in self._ids.items() if role == "eos" or self._types[id] != _NORMAL}
        templates = [
            {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": self._header.need(key, str)}
            for key in self._header.values
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        ]
        return {f"{role}_token": self._tokens[id] for role, id in named.items()} | {"chat_template": templates}

    def make_tokenizer(self) -> Json:
        for key in (f"tokenizer.ggml.normalizer.{name}" for name in _NORMALIZERS):
            if self._header.get(key, False):
                self._refuse(f"{key} is not supported")
        stages = {"gpt2": self._byte_level, "t5": self._unigram}.get(self._model, self._sentencepiece)()
        # Phi-3's markers swallow the white space that follows them, which no key records.
        strips = self._model == "llama" and self._architecture == "phi3"
        added = [
            {
                "id": id,
                "content": self._tokens[id],
                "special": self._types[id] != _USER_DEFINED or id in self.eos_ids,
                "rstrip": strips and self._tokens[id] not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }
            for id in self._added
        ]
        return stages | {"added_tokens": added}

    @functools.cached_property
    def _added(self) -> list[int]:
        """The tokens that are matched whole, before the rest of a text is cut up."""
        return [id for id, type in enumerate(self._types) if _UNKNOWN <= type <= _USER_DEFINED and self._tokens[id]]

    def _byte_level(self) -> Json:
        pre = self._pre_tokenizer()
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in pre.patterns
        ]
        composes = self._header.get("tokenizer.ggml.normalizer.nfc", pre.composes or self._architecture in _COMPOSING)
        merges = self._header.find("tokenizer.ggml.merges", list[str]) or []
        if not merges and self._types.count(_NORMAL) > 256:
            raise ModelError(f"{self._header.path}: the key tokenizer.ggml.merges is missing")
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "model": {"type": "BPE", "vocab": self._index(), "merges": merges, "ignore_merges": pre.whole_words},
            "post_processor": self._post_processor(bos=pre.adds_bos, eos=False),
            "decoder": byte_level,
        }

    def _sentencepiece(self) -> Json:
        """Gemma 4's differs from Llama's in that the file has the merges."""
        is_gemma = self._model == "gemma4"
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        splitter = None
        if self._header.get("tokenizer.ggml.add_space_prefix", not is_gemma):
            # No key says whether text after a special token gets a space. As in transformers, only Phi-3's does.
            if self._architecture == "phi3":
                normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            else:
                # Metaspace adds nothing before its own mark. So it adds a plain space, which then becomes the mark.
                steps = [
                    {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": False}
                    for mark, scheme in ((" ", "first"), (_SPACE, "never"))
                ]
                splitter = {"type": "Sequence", "pretokenizers": steps}
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self._tokens[self._ids["unk"]] if "unk" in self._ids else None
        model = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
        merges = self._header.need("tokenizer.ggml.merges", list[str]) if is_gemma else self._infer_merges()
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": splitter,
            "model": model | {"vocab": self._index(), "merges": merges},
            "post_processor": self._post_processor(bos=True, eos=False),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _unigram(self) -> Json:
        scheme = "always" if self._header.get("tokenizer.ggml.add_space_prefix", True) else "never"
        metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme}
        trims = self._header.get("tokenizer.ggml.remove_extra_whitespaces", False) and scheme == "always"
        pieces = list(zip(self._tokens, self._scores(), strict=True))
        return {
            "normalizer": self._precompiled(),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*[{"type": "WhitespaceSplit"}] * trims, metaspace]},
            "model": {"type": "Unigram", "vocab": pieces, "unk_id": self._ids.get("unk")},
            "post_processor": self._post_processor(bos=False, eos=True),
            "decoder": metaspace,
        }

    def _precompiled(self) -> Json | None:
        """Sentencepiece's normalizer: a trie's size, the trie, and text. `tokenizers` would panic on anything else."""
        key = "tokenizer.ggml.precompiled_charsmap"
        if not (table := bytes(byte & 0xFF for byte in self._header.find(key, list[int]) or ())):
            return None
        size = int.from_bytes(table[:4], "little")
        if size % 4 or not 0 < size <= len(table) - 4 or not _is_utf8(table[4 + size :]):
            raise ModelError(f"{self._header.path}: {key} is damaged")
        return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}

    def _pre_tokenizer(self) -> PreTokenizer:
        name = self._header.get("tokenizer.ggml.pre", "") or "default"
        if name == "default":
            name = _OLD_PRE_TOKENIZERS.get(self._architecture, name)
        if name == "default":
            self._refuse("the pre-tokenizer 'default' does not say how text is split; use a newer conversion")
        if name not in PRE_TOKENIZERS:
            known = ", ".join(sorted(PRE_TOKENIZERS))
            self._refuse(f"the pre-tokenizer {name!r} is not supported; Headlong reads {known}")
        return PRE_TOKENIZERS[name]

    def _refuse(self, cause: str) -> NoReturn:
        read_architecture(self._header)  # if that is not supported either, it makes the clearer error
        raise ModelError(f"{self._header.path}: {cause}")

    def _index(self) -> dict[str, int]:
        ids = {token or f"[EMPTY_{id}]": id for id, token in enumerate(self._tokens)}
        if len(ids) < len(self._tokens):
            twice = next(token for id, token in enumerate(self._tokens) if ids.get(token, id) != id)
            raise ModelError(f"{self._header.path}: tokenizer.ggml.tokens has {twice!r} twice")
        return ids

    def _scores(self) -> list[float]:
        scores = self._header.need("tokenizer.ggml.scores", list[float])[: len(self._tokens)]
        if len(scores) < len(self._tokens):
            raise ModelError(f"{self._header.path}: tokenizer.ggml.scores must have an entry for each token")
        return scores

    def _infer_merges(self) -> list[tuple[str, str]]:
        """Derives BPE merges. Sentencepiece merges the pair whose result scores best, and on a tie the leftmost."""
        rows = zip(self._tokens, self._types, self._scores(), strict=True)
        scores = {token: score for token, type, score in rows if type == _NORMAL}
        if len(set(scores.values())) == 1:  # converted from a tokenizer.json, whose pieces are in the order of merging
            scores = {token: -rank for rank, token in enumerate(scores)}
        # On a tie, a piece that is already partly merged is the leftmost, so longer left halves go first.
        merges = [
            (-score, -cut, token[:cut], token[cut:])
            for token, score in scores.items()
            for cut in range(1, len(token))
            if token[:cut] in scores and token[cut:] in scores
        ]
        return [merge[2:] for merge in sorted(merges)]

    def _post_processor(self, **defaults: bool) -> Json:
        """The post-processor, which puts BOS and EOS around a text."""
        adds = {role: self._header.get(f"tokenizer.ggml.add_{role}_token", usual) for role, usual in defaults.items()}
        adds["bos"] |= self._model == "gemma4"  # its first files say no, though the model needs it
        ids = {role: self._ids[role] for role in adds if adds[role] and role in self._ids}
        before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in ids) for role in ("bos", "eos"))
        first, second = ([*before, {"Sequence": {"id": text, "type_id": 0}}, *after] for text in "AB")
        special = {role: {"id": role, "ids": [id], "tokens": [self._tokens[id]]} for role, id in ids.items()}
        return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data
