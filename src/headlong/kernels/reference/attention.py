"""RoPE, writing the KV cache, and paged attention over it."""

import torch
from torch import Tensor

from headlong.kernels.data import Batch, LayerCache, Norm, Rows
from headlong.kernels.interface import Kernels
from headlong.kernels.reference.model import apply_norm


class ReferenceAttentionOps(Kernels):
    def rotate_and_cache(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        rows: Rows,
        cache: LayerCache,
        norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        _, kv_heads, _, head_dim = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        turned = [apply_norm(queries, norms[0]), apply_norm(keys, norms[1])] if norms else [queries, keys]
        if rotations is not None:
            turned = [_rotate(x, rotations[rows.position], interleaved=False) for x in turned]
        queries.copy_(turned[0])
        self._write(turned[1], values, rows, cache)

    def rotate_and_cache_latent(
        self,
        queries: Tensor,
        compressed: Tensor,
        norm: Norm,
        rotations: Tensor,
        rows: Rows,
        cache: LayerCache,
        *,
        interleaved: bool,
    ) -> None:
        latents, keys = compressed[:, None].split([cache.values.shape[3], cache.keys.shape[3]], dim=2)
        queries.copy_(_rotate(queries, rotations[rows.position], interleaved))
        self._write(_rotate(keys, rotations[rows.position], interleaved), apply_norm(latents, norm), rows, cache)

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
    ) -> Tensor:
        _, kv_heads, size, value_dim = cache.values.shape
        rows = batch.rows
        out = queries.new_zeros(len(queries), queries.shape[1] * value_dim)
        for row, (slot, visible) in enumerate(zip(rows.slot.tolist(), rows.visible.tolist(), strict=True)):
            if slot < 0:
                continue
            words = rows.ancestors[row].tolist()
            path = [visible + j for j in range(32 * len(words)) if words[j // 32] >> j % 32 & 1]
            seen = [*range(visible), *path] if cache.lengths is None else list(range(cache.lengths[slot]))
            index, places = torch.tensor(seen[-cache.window :]), torch.arange(len(seen))[-cache.window :]
            page = cache.page_table[slot, index // size]
            stored = zip(cache[:2], cache.scales, strict=True)
            keys, values = (x[page, :, index % size].float() * own for x, own in stored)  # [seen, kv_heads, dim]
            scores = torch.einsum("hgd,nhd->hgn", queries[row].float().unflatten(0, (kv_heads, -1)), keys)
            if latent_queries is not None:
                scores += torch.einsum("hgd,nhd->hgn", latent_queries[row].float().unflatten(0, (kv_heads, -1)), values)
            scores = (scores * scale / soft_cap).tanh() * soft_cap if soft_cap else scores * scale
            if bias is not None:
                reach = bias.shape[1] // 2
                scores += bias[:, reach + (places - rows.place[row]).clamp(-reach, reach)].view_as(scores)
            out[row] = torch.einsum("hgn,nhd->hgd", scores.softmax(-1), values).flatten()
        return out

    def _write(self, keys: Tensor, values: Tensor, rows: Rows, cache: LayerCache) -> None:
        live = rows.slot >= 0
        index = rows.cell[live]
        page, offset = cache.page_table[rows.slot[live], index // self.page_size], index % self.page_size
        keys, values = keys.float() * (1 / cache.scales[0]), values.float() * (1 / cache.scales[1])
        sound = _narrow(values, cache.values.dtype).float().isfinite().all(-1, keepdim=True)
        cache.keys[page, :, offset] = _narrow(keys.where(sound, torch.nan)[live], cache.keys.dtype)
        cache.values[page, :, offset] = _narrow(values.where(sound, 0)[live], cache.values.dtype)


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
