"""What a PEFT adapter does to the embeddings and the head, and to the size of the vocabulary.

PEFT starts from the model's table, resized as in training. Over it come, in this order: a copy of it that was saved
with the adapter, a copy in `modules_to_save`, trainable tokens, and LoRA. Copies are whole, but often differ from the
model's table in a few rows or in none, so only the rows that differ are kept.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from headlong.layers.adapter_tables import to_array
from headlong.loader.adapters.peft import SAVED_WEIGHTS, AdapterTensors, is_among
from headlong.loader.checkpoint import Checkpoint, DummyWeights, open_checkpoint
from headlong.loader.config import read_config
from headlong.loader.fallback.stored import open_as_stored
from headlong.loader.files import ADAPTER_CONFIG
from headlong.types.adapters import Role, SavedRows, TableChange, Tables, TableTargets
from headlong.types.errors import ModelError
from headlong.types.messages import ModelInfo

_WRAPPERS = ("base_layer", "token_adapter", "original_module")  # under which PEFT keeps the module that it wraps
_NEW_ROWS = ("input_embeddings", "output_embeddings")  # in a file of their own
_SLAB = 4096  # rows that are widened to float32 at a time


@dataclass
class _Module:
    """What an adapter holds for one table."""

    underlying: Tensor | None = None  # replaces the model's weight, also in tables tied to it
    own: Tensor | None = None  # from `modules_to_save`
    new_rows: Tensor | None = None  # for the added tokens, if neither copy was saved
    token_ids: list[int] | None = None  # that the config gives it
    token_rows: Tensor | None = None
    factors: tuple[Tensor, Tensor] | None = None  # [vocab, rank] and [rank, hidden]
    magnitude: Tensor | None = None


def read_tables(state: AdapterTensors, model: ModelInfo, checkpoint: Path | None) -> Tables | None:
    if (targets := model.tables) is None:
        return None
    names = dict.fromkeys([targets.input_module, *targets.modules.values()])
    tensors = {name: [key for key in state.unread if key.startswith(f"{name}.")] for name in names}
    new_rows = [name for name in _NEW_ROWS if name in state.unread]
    if not any(tensors.values()) and not new_rows and not state.settings.trainable_token_indices:
        return None
    size = _find_vocab_size(state, [key for keys in tensors.values() for key in keys], model.vocab_size)
    shape, head = (size, model.hidden_size), targets.modules["head"]
    modules = {name: _read_module(state, name, tensors[name], shape, targets, is_head=name == head) for name in names}
    for tensor in new_rows:
        rows = state.take(tensor, (size - model.vocab_size, model.hidden_size))
        for name in (name for name in names if (name == head) == (tensor == _NEW_ROWS[1])):
            modules[name].new_rows = rows
    _tie(modules, targets, state)

    source = functools.cache(lambda: _open_base(checkpoint, model))  # the model's own tables are read only on demand
    base = functools.cache(lambda name: source().read(f"{name}.weight", (model.vocab_size, model.hidden_size)))
    changes, saved = dict[Role, TableChange](), list[SavedRows]()
    for role, name in targets.modules.items():
        module, stored = modules[name], targets.stored[role]
        ids, values = _changed_rows(module, functools.partial(base, stored), model, size)
        if not len(ids) and not module.factors:
            continue
        own = SavedRows(to_array(ids), to_array(values)) if len(ids) else None
        if own and own not in saved:
            saved.append(own)
        by_token, by_hidden = map(to_array, module.factors) if module.factors else (None, None)
        gain = None
        if module.magnitude is not None and module.factors:
            table = values if len(ids) == size else _with_rows(base(stored), size, ids, values)
            gain = to_array(module.magnitude / _norms(table, *module.factors, by_token=role == "head"))
        changes[role] = TableChange(
            saved=saved.index(own) if own else None, by_token=by_token, by_hidden=by_hidden, gain=gain
        )
    return Tables(vocab_size=size, changes=changes, saved=saved) if changes or size != model.vocab_size else None


def _open_base(checkpoint: Path | None, model: ModelInfo) -> Checkpoint:
    if checkpoint is None:
        return DummyWeights(torch.float32, torch.device("cpu"))
    if model.fallback:
        return open_as_stored(checkpoint)
    return open_checkpoint(checkpoint, *read_config(checkpoint), torch.float32)


def _find_vocab_size(state: AdapterTensors, names: list[str], usual: int) -> int:
    """No setting records the size, so take it from a table or LoRA factor, or else from the trainable tokens' ids."""
    for name in names:
        tensor, axis = state.unread[name], int(name.endswith(".lora_embedding_A"))
        spans_tokens = axis or (name.endswith(".weight") and not name.endswith(".lora_A.weight"))
        if spans_tokens and isinstance(tensor, Tensor) and tensor.ndim == 2 and tensor.shape[axis]:
            return tensor.shape[axis]
    for tensor in map(state.unread.get, _NEW_ROWS):
        if isinstance(tensor, Tensor) and tensor.ndim == 2:
            return usual + len(tensor)
    indices = state.settings.trainable_token_indices or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    added = {id for ids in lists for id in ids if id >= usual}
    if added and max(added) >= usual + 2 * len(added) + _SLAB:  # or a typo could allocate a vast table
        raise ModelError(f"trainable_token_indices has the id {max(added)}, far beyond the vocabulary of {usual}")
    return max(added, default=usual - 1) + 1


def _read_module(
    state: AdapterTensors,
    name: str,
    tensors: list[str],
    shape: tuple[int, int],
    targets: TableTargets,
    *,
    is_head: bool,
) -> _Module:
    module, settings, (size, hidden) = _Module(), state.settings, shape
    peft_name = state.peft_name(name, tensors[0]) if tensors else name
    module.token_ids = _token_ids(state, peft_name, is_input=name == targets.input_module)
    # Tying saves a head that modules_to_save does not name.
    is_saved = is_among(settings.modules_to_save or [], peft_name) or any(".modules_to_save." in x for x in tensors)
    for tensor in tensors:
        suffix = tensor.removeprefix(f"{name}.")
        bare = ".".join(part for part in suffix.split(".") if part not in _WRAPPERS)
        if suffix in SAVED_WEIGHTS and is_saved:
            module.own = state.take(tensor, shape)
        elif bare == "weight":
            module.underlying = state.take(tensor, shape)
        elif bare == "trainable_tokens_delta":  # whole rows, despite the name
            # A table tied to the input embedding may be saved with a copy of that embedding's rows.
            ids = module.token_ids or _token_ids(state, targets.input_module, is_input=True)
            if not ids or max(ids) >= size or len(set(ids)) < len(ids):
                raise ModelError(
                    f"trainable_token_indices in {ADAPTER_CONFIG} must list distinct ids below {size} for {name}"
                )
            module.token_ids, module.token_rows = ids, state.take(tensor, (len(ids), hidden))

    a, b = (f"{name}.lora_{side}.weight" if is_head else f"{name}.lora_embedding_{side}" for side in "AB")
    if found := next((tensor for tensor in (a, b) if tensor in state.unread), None):
        # Tying gives a LoRA to tables that target_modules does not name.
        rank, scaling = state.low_rank(name, found, checked=not settings.ensure_weight_tying)
        if is_head:
            by_token, by_hidden = state.take(b, (size, rank)), state.take(a, (rank, hidden))
        else:
            by_token, by_hidden = state.take(a, (rank, size)).T, state.take(b, (hidden, rank)).T
        module.factors = by_token, by_hidden.float() * scaling
        if settings.use_dora:
            module.magnitude = state.take(f"{name}.lora_magnitude_vector", (size if is_head else hidden,)).float()
    return module


def _token_ids(state: AdapterTensors, module: str, *, is_input: bool) -> list[int] | None:
    indices = state.settings.trainable_token_indices
    if isinstance(indices, dict):
        return next((ids for end, ids in indices.items() if is_among([end], module)), None)
    return indices if is_input else None


def _tie(modules: dict[str, _Module], targets: TableTargets, state: AdapterTensors) -> None:
    """Copies to each tied table what PEFT saves only once."""
    source, head = modules[targets.input_module], modules[targets.modules["head"]]
    # PEFT ties only an embedding of this name, and as a rule saves the head's tensors too.
    if state.settings.ensure_weight_tying and targets.tied and targets.input_module.endswith("embed_tokens"):
        if head.own is None and head.underlying is None:
            head.own = source.own
        if head.factors is None and source.magnitude is not None:
            raise ModelError(f"{ADAPTER_CONFIG} sets ensure_weight_tying, but DoRA's tensors for lm_head are missing")
        head.factors = head.factors or source.factors

    shares_head = targets.stored["head"] == targets.stored["embedding"]
    sharing = [module for module in modules.values() if shares_head or module is not head]
    underlying = next((module.underlying for module in sharing if module.underlying is not None), None)
    for module in sharing:
        module.new_rows = source.new_rows if module.new_rows is None else module.new_rows
        module.underlying = underlying if module.underlying is None else module.underlying

    if state.settings.trainable_token_indices and all(module.token_rows is None for module in modules.values()):
        raise ModelError(
            f"{ADAPTER_CONFIG} sets trainable_token_indices, but there is no trainable_tokens_delta for a table"
        )
    alike = all(module.token_ids in (None, source.token_ids) for module in modules.values())
    if targets.tied and alike and source.token_rows is not None:
        for module in modules.values():
            module.token_ids, module.token_rows = source.token_ids, source.token_rows


def _changed_rows(module: _Module, base: Callable[[], Tensor], model: ModelInfo, size: int) -> tuple[Tensor, Tensor]:
    """The sorted ids of the rows that differ from the model's, and those rows."""
    copy, usual, hidden = module.underlying if module.own is None else module.own, model.vocab_size, model.hidden_size
    ids = torch.arange(min(usual, size), size)
    if copy is not None:
        pairs = zip(copy[:usual].split(_SLAB), base()[:size].split(_SLAB), strict=True)
        differs = torch.cat([(ours != theirs).any(1) for ours, theirs in pairs])
        ids = torch.cat([differs.nonzero()[:, 0], ids])
        # If most rows differ, one matmul with the whole copy is faster than the model's plus a nearly equal one.
        ids, values = (torch.arange(size), copy) if len(ids) > size // 2 else (ids, copy[ids])
    elif module.new_rows is not None:
        values = module.new_rows
    elif set(ids.tolist()) <= set(module.token_ids or () if module.token_rows is not None else ()):
        values = torch.empty(len(ids), hidden, dtype=torch.float32)
    else:  # added rows that were not saved: transformers starts them at the mean of the others
        mean = sum(rows.float().sum(0) for rows in base().split(_SLAB)) / usual
        values = torch.as_tensor(mean).expand(len(ids), hidden)
    if module.token_rows is None:
        return ids, values
    trained = torch.tensor(module.token_ids)
    kept = ~torch.isin(ids, trained)
    ids, order = torch.cat([ids[kept], trained]).sort()
    return ids, torch.cat([values[kept], module.token_rows])[order]


def _with_rows(table: Tensor, size: int, ids: Tensor, values: Tensor) -> Tensor:
    if not len(ids):
        return table[:size]
    result = torch.empty(size, table.shape[1], dtype=torch.promote_types(table.dtype, values.dtype))
    result[: len(table)] = table[:size]
    result[ids] = values.to(result.dtype)
    return result


def _norms(table: Tensor, left: Tensor, right: Tensor, *, by_token: bool) -> Tensor:
    """The L2 norms of table + left @ right: of its rows if `by_token`, and otherwise of its columns."""
    slabs = zip(table.split(_SLAB), left.split(_SLAB), strict=True)
    right = right.double()  # the process may have lowered the precision of float32 matmuls
    squares = [(rows.float() + (own.double() @ right).float()).square().sum(int(by_token)) for rows, own in slabs]
    return (torch.cat(squares) if by_token else torch.stack(squares).sum(0)).sqrt()
