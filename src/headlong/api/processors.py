"""Runs callers' logits processors, in the callers' process.

They get the logits in host memory. On a GPU, one bad index would otherwise end every request with a device-side assert.
"""

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from headlong.api import checks
from headlong.types.messages import Advice, Consult, Consultation
from headlong.types.outputs import Tensor
from headlong.types.requests import BatchedLogitsProcessor

logger = logging.getLogger(__name__)


class Chain(NamedTuple):
    """One request's processors."""

    own: list[Callable[..., Any]]
    batched: bool
    client_id: Any


class Processors:
    def __init__(self, batched: BatchedLogitsProcessor | None) -> None:
        self.chains: dict[int, Chain] = {}  # of the open requests
        self.thread: threading.Thread | None = None  # in which they run, while the engine waits
        self._batched = batched

    def consult(self, question: Consult) -> Advice:
        import torch

        self.thread = threading.current_thread()
        asked, errors = question.consultations, dict[int, str]()
        chains = [self.chains[consultation.id] for consultation in asked]
        rows = [torch.frombuffer(bytearray(consultation.logits), dtype=torch.float32) for consultation in asked]
        with torch.no_grad():
            for index, (consultation, chain, row) in enumerate(zip(asked, chains, rows, strict=True)):
                with _blaming("logits_processor", [index], errors):
                    for processor in chain.own:
                        _adopt(processor(consultation.id, row, consultation.tokens, chain.client_id), row)
                    _check(row, consultation)
            if self._batched and (batch := [i for i, chain in enumerate(chains) if chain.batched and i not in errors]):
                with _blaming("batched_logits_processor", batch, errors):
                    given = [rows[i] for i in batch]
                    returned = self._batched(
                        [asked[i].id for i in batch],
                        given,
                        [asked[i].tokens for i in batch],
                        [chains[i].client_id for i in batch],
                    )
                    for index, row in zip(batch, given if returned is None else returned, strict=True):
                        with _blaming("batched_logits_processor", [index], errors):
                            _adopt(row, rows[index])
                            _check(rows[index], asked[index])
        logits: Mapping[int, Tensor] = {i: row for i, row in enumerate(rows) if i not in errors}
        return Advice({index: row.numpy().tobytes() for index, row in logits.items()}, errors)


@contextlib.contextmanager
def _blaming(name: str, indices: list[int], errors: dict[int, str]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # even a call of sys.exit() must not take the engine with it
        logger.warning("A %s failed", name, exc_info=True)
        wording = traceback.format_exception_only(error)[-1].strip()  # safe even if its __str__ raises
        message = f"{name} failed: {wording}".encode(errors="replace").decode()
        errors.update(dict.fromkeys(indices, message))


def _adopt(returned: Any, row: Tensor) -> None:
    if returned is not None and returned is not row:
        values = checks.float_array("its result", returned)
        if values.size != len(row):
            raise ValueError(f"it returned the shape {list(values.shape)} for logits of [{len(row)}]")
        row.numpy()[:] = values.reshape(-1)


def _check(row: Tensor, consultation: Consultation) -> None:
    if row.numpy().dtype != np.float32 or row.numpy().nbytes != len(consultation.logits):
        raise ValueError(f"it left the logits as {row.dtype} of the shape {list(row.shape)}")
    if np.isnan(row.numpy()).any():
        raise ValueError("the logits hold NaN")
