"""The pre-tokenizers of byte-level BPE. A GGUF file holds only the name of one, in tokenizer.ggml.pre."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that those before it leave
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # text is brought to NFC first, unless the file says


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LINE = r"(?:\r?\n)+(?:[^\r\n]+|\r(?!\n))*"  # with the line breaks before it
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED = (  # DeepSeek's own list, which no class of Unicode equals
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_letters(digits: str, *, marks: bool = False) -> tuple[str]:
    letters = r"\p{L}\p{M}" if marks else r"\p{L}"
    word = r"[^\r\n\p{L}\p{N}]?" + (f"[{letters}]+" if marks else f"{letters}+")
    return (rf"{_CONTRACTION}|{word}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "", *, apart: str = "", tail: str = r"\r\n/") -> tuple[str]:
    """A run of the script `apart` is a word of its own. Punctuation takes along the characters of `tail`."""
    lead, others = r"[^\r\n\p{L}\p{N}]?", r"\p{Lm}\p{Lo}\p{M}" + (f"&&[^{apart}]" if apart else "")
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}{others}]", rf"[\p{{Ll}}{others}]"
    words = f"{apart}+|" * bool(apart) + f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{tail}]*|{_SPACES}",)


_THREES = r"\p{N}{1,3}"
_O200K = _by_case(_THREES, f"{_CONTRACTION}?")
_KINDS = {
    ("gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling"): PreTokenizer((_GPT2,)),
    ("mpt", "olmo"): PreTokenizer((_GPT2,), composes=True),
    ("smollm", "starcoder", "refact", "minerva-7b"): PreTokenizer((r"\p{N}", _GPT2)),
    ("command-r",): PreTokenizer((r"\p{N}", _GPT2), composes=True),
    ("falcon",): PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "midm-2.0"): PreTokenizer(
        _by_letters(_THREES), whole_words=True, adds_bos=True
    ),
    ("smaug-bpe", "glm4"): PreTokenizer(_by_letters(_THREES), whole_words=True),  # the former is Llama 3's without BOS
    ("dbrx",): PreTokenizer(_by_letters(_THREES)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer(_by_letters(r"\p{N}"), composes=True),
    ("qwen35",): PreTokenizer(_by_letters(r"\p{N}", marks=True)),
    ("laguna",): PreTokenizer((_LINE, *_by_letters(r"\p{N}"))),
    ("tekken", "pixtral"): PreTokenizer(_by_case(r"\p{N}"), whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer(_O200K, whole_words=True),
    ("kanana2",): PreTokenizer(_O200K),
    ("minimax-m2",): PreTokenizer(_O200K, composes=True),
    ("kimi-k2",): PreTokenizer(_by_case(_THREES, f"{_CONTRACTION}?", apart=r"\p{Han}", tail=r"\r\n"), whole_words=True),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    ("deepseek-llm",): PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_CASED}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        )
    ),
    ("deepseek-v3", "joyai-llm"): PreTokenizer(
        (
            _THREES,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
PRE_TOKENIZERS = {name: pre for names, pre in _KINDS.items() for name in names}
