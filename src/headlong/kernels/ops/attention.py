"""RoPE, writing the KV cache, and paged attention over it."""

import torch
from torch import Tensor

from headlong.kernels.data import Batch, LayerCache, Norm, Rows, ValueRule
from headlong.kernels.ops import Ops, op
from headlong.kernels.ops.model import apply_norm


class AttentionOps(Ops):
    @op
    def rotate_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        rows: Rows,
        cache: LayerCache,
        norms: tuple[Norm, Norm] | None = None,
        value_rule: ValueRule | None = None,
    ) -> None:
        """Applies RoPE to each row's queries in place, and writes its rotated keys and its values to the KV cache.

        `qkv` has the heads of the queries, keys and values side by side. A value may be narrower than a key.

        `rotations` is float32 [positions, n]: cosines, then sines. They rotate a head's first n dimensions, of which i
        pairs with i + n / 2. `norms`, with no bias and not centered, first apply to each query and each key.

        A head whose values are not all finite in the cache's type gets NaN keys and zero values. A row that sees it
        still fails, and one that masks it can multiply it by 0. In FP8, finite values stop at its largest.
        """
        kv_heads, dims = cache.keys.shape[1], (cache.keys.shape[3], cache.keys.shape[3], cache.values.shape[3])
        from_key, eps, scale = value_rule or ValueRule()
        widths = kv_heads * dims[1], 0 if from_key else kv_heads * dims[2]
        parts = qkv.split([qkv.shape[1] - sum(widths), *widths], dim=1)
        queries, keys, values = (x.unflatten(1, (-1, dim)) for x, dim in zip(parts, dims, strict=True))
        values = (keys if from_key else values).float()
        if eps is not None:
            values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
        rotated = [apply_norm(queries, norms[0]), apply_norm(keys, norms[1])] if norms else [queries, keys]
        if rotations is not None:
            rotated = [_rotate(x, rotations[rows.position], interleaved=False) for x in rotated]
        queries.copy_(rotated[0])
        self._write(rotated[1], values * scale, rows, cache)

    @op
    def rotate_queries(self, queries: Tensor, rotations: Tensor, rows: Rows, norm: Norm) -> None:
        """The same for queries alone, by head: those of a layer that reads another's KV cache."""
        queries.copy_(_rotate(apply_norm(queries, norm), rotations[rows.position], interleaved=False))

    @op
    def rotate_and_cache_latent(
        self,
        queries: Tensor,
        compressed: Tensor,
        norm: Norm,
        rotations: Tensor | None,
        rows: Rows,
        cache: LayerCache,
        *,
        interleaved: bool,
    ) -> None:
        """The same for MLA: takes the rotary parts of queries, by head, and a latent followed by its rotary key.

        The latent is normalized and cached as the value. If `interleaved`, dimension 2i pairs with 2i + 1.
        `compressed` may be overwritten.
        """
        latents, keys = compressed[:, None].split([cache.values.shape[3], cache.keys.shape[3]], dim=2)
        if rotations is not None:
            queries.copy_(_rotate(queries, rotations[rows.position], interleaved))
            keys = _rotate(keys, rotations[rows.position], interleaved)
        self._write(keys, apply_norm(latents, norm), rows, cache)

    @op
    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: Batch,
        scale: float,
        *,
        soft_cap: float = 0.0,
        latent_queries: Tensor | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
        query_gains: Tensor | None = None,
    ) -> Tensor:
        """PagedAttention: each row's queries, by head, attend to what the row may see, all read from the KV cache.

        `latent_queries`, by head, add their product with the values to the scores, which are then scaled and capped.
        `bias` [heads, 2 * n + 1] is float32, and is added last: at n + a key's place - the row's, or at the nearer end.
        `sinks` [heads] is float32: for each head, one more score in the softmax, unscaled, whose value is 0.
        `query_gains` [positions] is float32, and multiplies `scale` by the row's position.
        """
        _, kv_heads, size, value_dim = cache.values.shape
        rows = batch.rows
        out = queries.new_zeros(len(queries), queries.shape[1] * value_dim)
        for row, (slot, visible) in enumerate(zip(rows.slot.tolist(), rows.visible.tolist(), strict=True)):
            if slot < 0:
                continue
            words = rows.ancestors[row].tolist()
            path = [visible + j for j in range(32 * len(words)) if words[j // 32] >> j % 32 & 1]
            seen = [*range(visible), *path] if cache.lengths is None else list(range(cache.lengths[slot]))
            start = max(0, int(rows.place[row]) + 1 - cache.window) if cache.window else 0
            index, places = torch.tensor(seen[start:]), torch.arange(start, len(seen))
            page = cache.page_table[slot, index // size]
            stored = zip((cache.keys, cache.values), cache.scales, strict=True)
            keys, values = (x[page, :, index % size].float() * own for x, own in stored)  # [seen, kv_heads, dim]
            scores = torch.einsum("hgd,nhd->hgn", queries[row].float().unflatten(0, (kv_heads, -1)), keys)
            if latent_queries is not None:
                scores += torch.einsum("hgd,nhd->hgn", latent_queries[row].float().unflatten(0, (kv_heads, -1)), values)
            if query_gains is not None:
                scores *= query_gains[rows.position[row]]
            scores = (scores * scale / soft_cap).tanh() * soft_cap if soft_cap else scores * scale
            if bias is not None:
                reach = bias.shape[1] // 2
                scores += bias[:, reach + (places - rows.place[row]).clamp(-reach, reach)].view_as(scores)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(kv_heads, -1, 1)], dim=-1)
            out[row] = torch.einsum("hgn,nhd->hgd", scores.softmax(-1)[..., : len(values)], values).flatten()
        return out

    def _write(self, keys: Tensor, values: Tensor, rows: Rows, cache: LayerCache) -> None:
        live = rows.slot >= 0
        index = rows.cell[live]
        page, offset = cache.page_table[rows.slot[live], index // self.page_size], index % self.page_size
        keys, values = keys.float() * (1 / cache.scales[0]), values.float() * (1 / cache.scales[1])
        finite = _narrow(values, cache.values.dtype).float().isfinite().all(-1, keepdim=True)
        cache.keys[page, :, offset] = _narrow(keys.where(finite, torch.nan)[live], cache.keys.dtype)
        cache.values[page, :, offset] = _narrow(values.where(finite, 0)[live], cache.values.dtype)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float8_e4m3fn:
        x = x.clamp(-(most := torch.finfo(dtype).max), most).where(x.isfinite(), torch.nan)
    return x.to(dtype)


def _rotate(heads: Tensor, rotations: Tensor, interleaved: bool) -> Tensor:
    half, out = rotations.shape[1] // 2, heads.to(torch.float32, copy=True)
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    low, high = (out[..., 0::2], out[..., 1::2]) if interleaved else (out[..., :half], out[..., half : 2 * half])
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return out
