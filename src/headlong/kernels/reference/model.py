"""The ops of a forward pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import Batch, KVCache, Matrix, Rows
from headlong.kernels.interface import Kernels


class ReferenceModelOps(Kernels):
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return table.data[tokens]

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, float32: bool = False) -> Tensor:
        out = F.linear(x.float(), weight.data.float(), None if bias is None else bias.float())
        return out if float32 else out.to(self.dtype)

    def rms_norm(self, stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            stream += update
        x = stream.float()
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight).to(self.dtype)

    def gated_silu(self, x: Tensor) -> Tensor:
        gate, up = x.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(self.dtype)

    def rotate_and_cache(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: KVCache) -> None:
        _, kv_heads, page_size, head_dim = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        cos, sin = rotations[rows.position, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.float().chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        queries.copy_(rotate(queries))
        live = rows.cell >= 0
        page, offset = rows.cell[live] // page_size, rows.cell[live] % page_size
        cache.keys[page, :, offset] = rotate(keys)[live].to(cache.keys.dtype)
        cache.values[page, :, offset] = values[live].to(cache.values.dtype)

    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        _, kv_heads, page_size, head_dim = cache.keys.shape
        rows = batch.rows
        out = torch.zeros_like(queries)
        for row, (entry, visible) in enumerate(zip(rows.entry.tolist(), rows.visible.tolist(), strict=True)):
            if entry < 0:
                continue
            words = rows.ancestors[row].tolist()
            path = [visible + j for j in range(32 * len(words)) if words[j // 32] >> j % 32 & 1]
            index = torch.tensor([*range(visible), *path])
            page = batch.page_table[batch.entries.slot[entry], index // page_size]
            keys, values = (x[page, :, index % page_size].float() for x in cache)  # [seen, kv_heads, head_dim]
            query = queries[row].float().view(kv_heads, -1, head_dim)
            weights = (torch.einsum("hgd,nhd->hgn", query, keys) * scale).softmax(-1)
            out[row] = torch.einsum("hgn,nhd->hgd", weights, values).flatten()
        return out
