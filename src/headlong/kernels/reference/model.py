"""The ops of a forward pass."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import PANEL, Adapters, Batch, KVCache, Matrix, Rows
from headlong.kernels.interface import Kernels


class ReferenceModelOps(Kernels):
    def embed(self, tokens: Tensor, table: Matrix, others: Tensor | None = None) -> Tensor:
        if others is None:
            return table.data[tokens]
        inside = tokens < table.out_features
        return torch.where(inside[:, None], table.data[tokens * inside], others)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        result = F.linear(x.float(), weight.data.float(), None if bias is None else bias.float())
        return result.to(self.dtype) if out is None else out.copy_(result)

    def adapt(self, x: Tensor, out: Tensor, adapters: Adapters, first_target: int, widths: tuple[int, ...]) -> None:
        for tile in range(int(adapters.num_tiles)):
            adapter, rows = adapters.tile_adapter[tile], adapters.tile_rows[tile]
            rows = rows[rows >= 0]
            for target, part in enumerate(out.split(list(widths), dim=1), start=first_target):
                offset, rank, scaled = adapters.table[adapter].view(-1, 3)[target].tolist()
                if not rank:
                    continue
                width, padded = part.shape[1], -(-part.shape[1] // PANEL) * PANEL
                sizes = [rank * x.shape[1], padded * rank, 2 * padded * scaled]
                a, b, scaling = adapters.weights[adapter, offset : offset + sum(sizes)].float().split(sizes)
                a, b = (w.view(-1, depth, PANEL).mT.flatten(0, 1) for w, depth in ((a, x.shape[1]), (b, rank)))
                result = part[rows] + x[rows].float() @ a.T @ b[:width].T
                if scaled:
                    gain, shift = scaling.view(2, padded)[:, :width]
                    result += result * gain + shift
                part[rows] = result.to(self.dtype)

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
        values = values.to(cache.values.dtype)
        sound = values.isfinite().all(-1, keepdim=True)
        cache.keys[page, :, offset] = rotate(keys).where(sound, torch.nan)[live].to(cache.keys.dtype)
        cache.values[page, :, offset] = values.where(sound, 0)[live]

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
