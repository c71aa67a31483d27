"""Validators for user input. Each returns the value as a plain type, or raises an error that names the field."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headlong.types.errors import RequestError


def integer(field: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise RequestError(field, f"must be an integer{_bounds(low, high)}, not {brief(value)}")
    return int(value)


def number(field: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    value = float(value) if isinstance(value, np.floating) else value  # or the bounds would round to its precision
    is_number: bool = isinstance(value, numbers.Real) and not isinstance(value, bool)
    # Comparisons reject NaN, and unlike float() they cannot overflow on a huge integer.
    if not is_number or not max(low, -1e308) <= value <= min(high, 1e308):
        raise RequestError(field, f"must be a finite number{_bounds(low, high)}, not {brief(value)}")
    return float(value)


def positive(field: str, value: Any, high: float = math.inf) -> float:
    if (checked := number(field, value, 0, high)) == 0:
        raise RequestError(field, "must be above 0")
    return checked


def flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(field, f"must be True or False, not {brief(value)}")
    return value


def one_of(field: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise RequestError(field, f"must be one of {', '.join(choices)}, not {brief(value)}")
    return value


def text(field: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise RequestError(field, f"must hold non-empty strings, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "holds a lone surrogate, which is not text") from None
    return value


def items(field: str, values: Any, kind: str) -> list[Any]:
    """None counts as an empty list."""
    if hasattr(values, "tolist"):  # an array or a tensor
        values = values.tolist()
    if values is not None and (isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable)):
        raise RequestError(field, f"must be a list of {kind}, not {type(values).__name__}")
    return [] if values is None else list(values)


def token_ids(field: str, values: Any, vocab_size: int, num_soft: int = 0) -> list[int]:
    tokens, size = items(field, values, "token ids"), vocab_size + num_soft
    for index, token in enumerate(tokens):  # unlike `min` and `max`, a loop lets other threads run
        if type(token) is not int:
            token = tokens[index] = integer(field, token, 0)
        if not 0 <= token < size:
            table = f" and the {num_soft} rows of prompt_embedding_table" if num_soft else ""
            raise RequestError(
                field, f"holds the id {brief(token)}, which is outside the vocabulary of {vocab_size}{table}"
            )
    return tokens


def float_array(field: str, value: Any) -> NDArray[np.float32]:
    """From a tensor on any device, an array or nested lists."""
    try:
        array = np.asarray(value.detach().float().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind not in "fiu":
            raise TypeError
        with np.errstate(all="ignore"):
            return array.astype(np.float32)
    except (TypeError, ValueError, RuntimeError):
        raise RequestError(field, f"must be an array of numbers, not {brief(value)}") from None


def brief(value: Any) -> str:
    try:
        shown = repr(value)
    except (ValueError, RecursionError):  # Python declines to print it
        return f"a huge {type(value).__name__}"
    return shown if len(shown) <= 40 else shown[:37] + "..."


def _bounds(low: float, high: float) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f" of at least {low}"
    return f" from {low} to {high}"
