"""Chooses an engine's limits and KV cache size, by memory profiling on a GPU. Unset limits shrink to fit the rest."""

import bisect

import torch
from msgspec.structs import replace

from headlong.kernels.data import GPU_PAGE, PANEL, whole_panels
from headlong.kernels.interface import Kernels
from headlong.layers.adapters import packed_size
from headlong.models.base import Config, Lengths, Model
from headlong.models.learned.base import DraftHead
from headlong.models.vision.base import TowerConfig
from headlong.runner.cache_layout import PageLayout, choose_tables, state_table
from headlong.runner.cuda_graphs import CompileOnly
from headlong.runner.machine import available_memory
from headlong.runner.model_runner import make_stage
from headlong.runner.stage import Stage
from headlong.types.errors import OptionError
from headlong.types.limits import CacheKind, Limits
from headlong.types.lookahead import LARGEST_LOOKAHEAD, LookaheadConfig
from headlong.types.options import EngineOptions
from headlong.types.steps import MAX_EXPANSION_DEPTH

_CPU_CACHE_SHARE = 0.5  # of the memory that is available once the weights are loaded
_SPARE_LOGIT_ROWS = 256  # beyond one for each sequence: for scoring prompts, and for drafts
_DRAFT_NODES = 128  # for one sequence, unless an option asks for more
_DOUBLING_WIDTHS = 6  # at width w, a layer's weights take a row about 12w² products, and attention 2w for each key
_CUDA_ADAPTER_SHARE = 0.01
_CUDA_SLACK = 1 << 30  # bytes, for the CUDA graphs themselves and for libraries' workspaces


def wanted_limits(
    options: EngineOptions, config: Config, device: torch.device, tower: TowerConfig | None = None
) -> Limits:
    """The limits that the options ask for, before they are fitted to the layers and to the memory."""
    context, on_gpu, stages = config.context.usual, device.type == "cuda", options.pipeline_parallel_size
    if config.pooler:
        context = min(context, config.pooler.max_length or context)
    page_size = GPU_PAGE if on_gpu else PANEL
    length = options.max_model_len or min(context, options.kv_cache_tokens or context)
    if length > config.context.longest:
        raise OptionError(f"max_model_len={length} exceeds the model's context of {config.context.longest} tokens")
    if length < 2:
        raise OptionError("max_model_len and kv_cache_tokens must be at least 2: one token in and one out")
    default_seqs, default_tokens = (256, 2048 if options.cpu_experts else 8192) if on_gpu else (64, 512)
    seqs = options.max_num_seqs or min(default_seqs, options.max_num_batched_tokens or default_seqs)
    source = config.source_length(length)
    each = -(-length // page_size) + -(-source // page_size)
    pages = -(-options.kv_cache_tokens // page_size) if options.kv_cache_tokens else seqs * each
    tokens = options.max_num_batched_tokens or max(default_tokens, seqs)
    packed = tokens if config.takes_whole_texts else 0
    if packed and not options.kv_cache_tokens:  # for the steps in flight and the next, as no page outlasts its step
        pages = min(pages, (stages + 2) * -(-max(tokens, length) // page_size) + seqs)
    seqs = min(seqs, pages, tokens)  # more could never run
    if not options.max_model_len:
        length = min(length, (2**30 - 1) // seqs)
    if seqs * length >= 2**30:
        raise OptionError(f"max_num_seqs={seqs} times max_model_len={length} is too large; lower one of them")
    sizes = config.hidden_size, config.num_hidden_layers
    vision = tower.describe(*sizes, options.max_image_tokens, length) if tower else None
    whole = vision.max_tokens if vision and vision.is_bidirectional else 0  # rows that must share a step
    whole = length if packed else whole
    tokens = min(max(tokens, seqs + whole), seqs * (length + source), pages * page_size)
    lookahead = LookaheadConfig(*options.lookahead_config or LARGEST_LOOKAHEAD)
    nodes = max(_DRAFT_NODES, options.num_speculative_tokens or 0, lookahead.num_drafts)
    extra_vocab_size = options.lora_extra_vocab_size
    if extra_vocab_size is None:  # on a CPU, the extra columns cost no memory until they are used
        extra_vocab_size = 4096 if on_gpu else 32768
    limits = Limits(
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        max_logit_rows=min(tokens, seqs + max(nodes, whole, _SPARE_LOGIT_ROWS)),
        vocab_size=config.vocab_size,
        max_draft_nodes=min(nodes, tokens - 1),
        max_rows_beside_streams=options.max_num_batched_tokens or (1024 if on_gpu else 24),
        doubling_context=2**62 if options.max_num_batched_tokens else _DOUBLING_WIDTHS * config.hidden_size,
        balance_rows=200 if on_gpu else 8,
        num_pages=pages,
        page_size=page_size,
        num_host_pages=-(-(options.host_cache_tokens or 0) // page_size),
        max_steps_in_flight=stages + on_gpu,  # on a CPU, planning ahead would only take a core from the step
        num_stages=stages,
        max_loras=options.max_loras,
        extra_vocab_size=whole_panels(extra_vocab_size),  # which keeps the rows of logits aligned
        max_source_len=config.source_length(length),
        vision=vision,
        max_packed_tokens=packed,
    )
    return replace(limits, max_logit_rows=seqs, max_draft_nodes=0, extra_vocab_size=0) if config.pooler else limits


def fit_to_layers(
    limits: Limits, options: EngineOptions, model: Model, drafter: type[DraftHead] | None, cache_dtype: torch.dtype
) -> Limits:
    """Adds the page tables that the layers have declared, and what a learned drafter of this kind needs."""
    config, length, own = model.config, limits.max_model_len, model.own_layers
    if set(model.caches(own)) & set(model.caches(range(own.start))):
        raise OptionError(f"pipeline_parallel_size={limits.num_stages} would part layers that share a KV cache")
    if drafter:
        on_device = model.kernels.device.type == "cuda" and options.num_ranks == 1
        limits = replace(
            limits, expansion_depth=MAX_EXPANSION_DEPTH, keys_cover_next=drafter.has_cache, device_drafts=on_device
        )
    # A drafter with a KV cache attends to the whole context, through the first page table.
    tables = _tables(model, limits, cache_dtype, needs_full=limits.keys_cover_next)
    limits = limits.with_tables(tables)
    if limits.recurrent and not options.kv_cache_tokens:
        each = limits.fixed_pages + limits.recurrent.state_pages  # a sequence leaves three checkpoints, not two
        limits = replace(limits, num_pages=limits.num_pages - limits.fixed_pages + limits.max_num_seqs * each)
    if not options.max_model_len:
        limits = _shorten(limits, config) or limits
    too_few_tokens = not any(kind.window for kind in limits.tables) and (options.kv_cache_tokens or length) < length
    if too_few_tokens or limits.pages_for_sequence(limits.max_model_len) > limits.num_pages:
        raise OptionError(
            f"kv_cache_tokens={options.kv_cache_tokens} cannot hold one request of max_model_len={length}"
        )
    return limits


def position_lengths(options: EngineOptions, config: Config, limits: Limits) -> Lengths:
    """A caller's `position_ids` may run past `max_model_len`, as far as a table of modest size allows."""
    context = options.max_model_len or config.context.usual
    positions = max(limits.max_model_len, min(config.context.usual, 65536))
    return Lengths(context, positions, config.context.short if config.context.short < positions else 0)


def limits_for_drafting(limits: Limits, model: Model, cache_dtype: torch.dtype) -> Limits:
    """A draft model's limits: the target's slots and KV cache capacity, and no draft nodes, as it decodes chains."""
    own = limits.with_tables(_tables(model, limits, cache_dtype))
    # The pages that the target's recurrent states take from its tokens are free here, for this model's states.
    spare = limits.least_state_pages // limits.tables_per_token * own.tables_per_token
    return replace(
        own,
        num_pages=own.num_pages + (limits.max_num_seqs - 1) * max(0, own.least_state_pages - spare),
        vocab_size=model.config.vocab_size,
        num_stages=1,
        max_logit_rows=limits.max_num_seqs,
        max_draft_nodes=0,
        max_loras=1,
        max_lora_rank=1,
        extra_vocab_size=0,
        num_host_pages=0,
        vision=None,
    )


def fit_to_memory(
    limits: Limits,
    options: EngineOptions,
    models: list[Model],
    drafter: DraftHead | None,
    cache_dtype: torch.dtype,
    num_sharing: int,
    num_shards: int = 1,
) -> Limits:
    """Shrinks the limits to fit. `models` is this shard and any draft model.

    `num_sharing` shards share the memory, of which `num_shards` are this rank's.
    """
    kernels = models[0].kernels
    limits = replace(limits, max_lora_rank=_largest_rank(options, models[0], kernels))
    limits = replace(limits, expansion_depth=drafter.max_depth) if drafter else limits
    each = list(zip(models, (limits, limits_for_drafting(limits, models[-1], cache_dtype)), strict=False))
    pools = [(PageLayout.of_stage(m, own.tables, cache_dtype).page_bytes, own) for m, own in each]
    if drafter:
        pools.append((PageLayout(drafter.caches, limits.tables[:1], kernels, cache_dtype).page_bytes, limits))
    token_bytes = -(-sum(size * own.tables_per_token for size, own in pools) // limits.page_size)
    token_pages = limits.cache_tokens // limits.page_size  # the rest of a pool is for recurrent states
    fixed_bytes = sum(size * (own.num_pages - token_pages * own.tables_per_token) for size, own in pools)
    host_bytes = (options.host_cache_tokens or 0) * token_bytes * num_sharing
    if host_bytes > available_memory():
        most = available_memory() // num_sharing // token_bytes
        raise OptionError(f"host_cache_tokens={options.host_cache_tokens} does not fit in memory; {most} tokens do")
    if kernels.device.type == "cuda":
        probes = [
            make_stage(
                m,
                CompileOnly(),
                replace(own, num_pages=1, num_host_pages=0),
                cache_dtype,
                drafter=drafter if m is models[0] else None,
            )
            for m, own in each
        ]
        if not options.cpu_experts:  # the CPU kernels would really run, on routes that were never written
            _compile(probes, options)
        spare, unclaimed = _spare_gpu_memory(probes, options.gpu_memory_utilization, num_sharing)
        if (tower := models[0].tower) and tower.held:
            spare -= limits.image_cache_tokens * tower.width * kernels.dtype.itemsize
        unclaimed += max(0, spare - fixed_bytes - limits.cache_tokens * token_bytes)
        limits = replace(limits, max_table_values=unclaimed // kernels.dtype.itemsize)
    else:
        spare = int(
            (available_memory() - host_bytes) * (1 if options.kv_cache_tokens else _CPU_CACHE_SHARE) / num_sharing
        )
    if options.kv_cache_memory_bytes:
        spare = min(spare, options.kv_cache_memory_bytes // num_shards)
    spare -= fixed_bytes
    tokens = max(0, min(spare // token_bytes, 2**31 - 1)) // limits.page_size * limits.page_size
    if tokens >= limits.cache_tokens:
        return limits
    if options.kv_cache_tokens:
        raise OptionError(f"kv_cache_tokens={options.kv_cache_tokens} does not fit in memory; {tokens} tokens do")
    limits = replace(limits, num_pages=tokens // limits.page_size * limits.tables_per_token + limits.fixed_pages)
    shortened = _shorten(limits, models[0].config)
    length = shortened.max_model_len if shortened else 0
    if options.max_model_len and options.max_model_len > length:
        raise OptionError(f"max_model_len={options.max_model_len} does not fit in memory; {length} tokens do")
    if not shortened and options.kv_cache_memory_bytes:
        raise OptionError(f"kv_cache_memory_bytes={options.kv_cache_memory_bytes} leaves no memory for one request")
    if not shortened:
        raise OptionError("the weights leave no memory for the KV cache; on a GPU, raise gpu_memory_utilization")
    return shortened


def _tables(model: Model, limits: Limits, dtype: torch.dtype, *, needs_full: bool = False) -> tuple[CacheKind, ...]:
    """Of all layers, and not only this stage's, as every rank gets the same plans."""
    specs, states = model.caches(range(len(model.layers))), model.states(range(len(model.layers)))
    tables = choose_tables(specs, limits.max_model_len, needs_full=needs_full)
    page_bytes = PageLayout(specs, tables, model.kernels, dtype).page_bytes
    return (*tables, state_table(states, page_bytes, 1 + limits.max_draft_nodes)) if states else tables


def _shorten(limits: Limits, config: Config) -> Limits | None:
    """Cuts `max_model_len` to the longest request that the KV cache holds. None if it holds no request."""

    def cut(length: int) -> Limits:
        return replace(limits, max_model_len=length, max_source_len=config.source_length(length))

    lengths = range(2, limits.max_model_len + 1)
    count = bisect.bisect(lengths, limits.num_pages, key=lambda length: cut(length).pages_for_sequence(length))
    return cut(lengths[count - 1]) if count else None


def _largest_rank(options: EngineOptions, model: Model, kernels: Kernels) -> int:
    targets = model.projections
    most = 2**31 - 1  # values in one adapter, whose offsets are int32
    if rank := options.max_lora_rank:
        if packed_size(targets, rank) > most:
            raise OptionError(f"max_lora_rank={rank} is too large for this model")
        return rank
    if kernels.device.type == "cuda":  # on a CPU, room for adapters costs nothing until it is used
        budget = torch.cuda.get_device_properties().total_memory * _CUDA_ADAPTER_SHARE
        most = min(most, int(budget / options.max_loras / kernels.dtype.itemsize))
    return next((rank for rank in (256, 128, 64, 32) if packed_size(targets, rank) <= most), 16)


def _compile(probes: list[Stage], options: EngineOptions) -> None:
    from headlong.kernels.cuda.launching import compile_only  # imports Triton, which a CPU build of torch lacks

    with compile_only():
        for probe in probes:
            with probe.model.one_layer_of_each_kind():
                probe.run_largest_step()
                probe.warm_up(drafts=options.speculate != "off" and probe.limits.max_draft_nodes > 0)


def _spare_gpu_memory(probes: list[Stage], utilization: float, num_sharing: int) -> tuple[int, int]:
    """The bytes that the KV cache may take, and those that are free beyond this shard's share."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for probe in probes:
        probe.run_largest_step()
    step_bytes = torch.cuda.max_memory_reserved() - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    allowed = min(free // num_sharing, int(total * utilization / num_sharing) - torch.cuda.memory_reserved())
    set_aside = (1 + len(probes)) * step_bytes + _CUDA_SLACK  # for each model's CUDA graphs, and one eager run
    return allowed - set_aside, free // num_sharing - allowed
