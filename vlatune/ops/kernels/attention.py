"""Flash attention over a sequence's own tokens, a shared KV cache, or both."""

import triton
import triton.language as tl

from vlatune.ops.kernels.common import LINE_BYTES, prefetch, wait_for_inputs

BLOCKED = tl.constexpr(-1e30)  # finite, so that a block with no visible key gives no NaN
ELEMENTS_PER_LINE = tl.constexpr(LINE_BYTES.value // 2)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["tokens", "causal_tokens", "samples", "cached", "span", "outputs"])
def attention(
    query_ptr: tl.tensor,  # [sequences, tokens, HEADS, SIZE]
    own_key_ptr: tl.tensor,  # [sequences, tokens, KEY_HEADS, SIZE]
    own_value_ptr: tl.tensor,
    cache_key_ptr: tl.tensor,  # [sequences / samples, cached, KEY_HEADS, SIZE]
    cache_value_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [splits, outputs, SIZE], with an output for each token and head
    log_sum_ptr: tl.tensor,  # [splits, outputs]; given only if the keys are split
    tokens: tl.tensor,
    causal_tokens: tl.tensor,  # so many first tokens see no later ones
    samples: tl.tensor,
    cached: tl.tensor,
    span: tl.tensor,  # the cached tokens in one split
    outputs: tl.tensor,
    cache_batch_stride: tl.tensor,
    QUERY_STRIDE: tl.constexpr,  # each stride is from one token to the next
    OWN_STRIDE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The query heads that share a key head are rows of one tile, so each key is read once.

    A solver step has too few queries to fill a card. Its keys are then split among programs, the
    last of which takes the sequence's own, and `combine` joins their results.
    """
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    row_blocks = tl.cdiv(tokens * GROUP, BLOCK_M)
    sequence = (tl.program_id(0) // row_blocks).to(tl.int64)
    row = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    token = row // GROUP
    key_head = tl.program_id(1)
    head = key_head * GROUP + row % GROUP
    split = tl.program_id(2)
    d = tl.arange(0, BLOCK_SIZE)[None, :]
    is_query = (token < tokens)[:, None] & (d < SIZE)

    if cache_key_ptr is not None:
        cache_start = split * span
        cache_stop = tl.minimum(cache_start + span, cached)
        cache_at = sequence // samples * cache_batch_stride + key_head * SIZE
        if OVERLAP != "none" and tl.program_id(0) == 0:
            key = tl.minimum(cache_start + tl.arange(0, BLOCK_N), cached - 1)[:, None]
            line = tl.arange(0, (BLOCK_SIZE + ELEMENTS_PER_LINE - 1) // ELEMENTS_PER_LINE)
            ahead = cache_at + key * CACHE_STRIDE + line[None, :] * ELEMENTS_PER_LINE
            prefetch(cache_key_ptr + ahead)
            prefetch(cache_value_ptr + ahead)
    wait_for_inputs(OVERLAP)

    query_at = (sequence * tokens + token) * QUERY_STRIDE + head * SIZE
    queries = tl.load(query_ptr + query_at[:, None] + d, is_query, 0.0)
    peak = tl.full((BLOCK_M,), BLOCKED, tl.float32)
    weight_sum = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_SIZE), tl.float32)
    if cache_key_ptr is not None:
        visible = tl.full((BLOCK_M,), 0, tl.int32) + cache_stop
        if lengths_ptr is not None:
            visible = tl.minimum(visible, tl.load(lengths_ptr + sequence // samples).to(tl.int32))
        peak, weight_sum, total = _attend(
            queries,
            cache_key_ptr + cache_at,
            cache_value_ptr + cache_at,
            cache_start,
            cache_stop,
            visible,
            (peak, weight_sum, total),
            CACHE_STRIDE,
            SIZE,
            BLOCK_N,
        )
    if own_key_ptr is not None:
        own_at = sequence * tokens * OWN_STRIDE + key_head * SIZE
        peak, weight_sum, total = _attend(
            queries,
            own_key_ptr + own_at,
            own_value_ptr + own_at,
            0,
            tl.where(split == tl.num_programs(2) - 1, tokens, 0),
            tl.where(token < causal_tokens, token + 1, tokens),
            (peak, weight_sum, total),
            OWN_STRIDE,
            SIZE,
            BLOCK_N,
        )

    output = split * outputs + (sequence * tokens + token) * HEADS + head
    tl.store(out_ptr + output[:, None] * SIZE + d, total * (1 / weight_sum)[:, None], is_query)
    if log_sum_ptr is not None:
        tl.store(log_sum_ptr + output, peak + tl.log2(weight_sum), token < tokens)


@triton.jit
def _attend(
    queries: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    visible: tl.tensor,  # each query sees the keys before this one
    running: tl.tuple,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Add the keys from `start` to `stop` to a running softmax, whose scores are in base 2."""
    peak, weight_sum, total = running
    d = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, stop, BLOCK_N):
        key = first + tl.arange(0, BLOCK_N)
        at = key[:, None] * STRIDE + d
        exists = (key < stop)[:, None] & (d < SIZE)
        keys = tl.load(key_ptr + at, exists, 0.0)
        values = tl.load(value_ptr + at, exists, 0.0)
        scores = tl.dot(queries, keys.T) * (LOG2_E * SIZE**-0.5)
        scores = tl.where(key[None, :] < visible[:, None], scores, BLOCKED)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
    return peak, weight_sum, total


@triton.jit(do_not_specialize=["splits"])
def combine(
    parts_ptr: tl.tensor,  # [splits, outputs, SIZE]
    log_sum_ptr: tl.tensor,  # [splits, outputs]
    out_ptr: tl.tensor,  # [outputs, SIZE]
    splits: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Average the splits' results, each weighted by its share of the softmax."""
    output = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    d = tl.arange(0, BLOCK_SIZE)
    part = split * tl.num_programs(0) + output
    wait_for_inputs(OVERLAP)

    log_sums = tl.load(log_sum_ptr + part, split < splits, BLOCKED)
    parts = tl.load(parts_ptr + part * SIZE + d[None, :], (split < splits) & (d < SIZE), 0.0)
    weights = tl.exp2(log_sums - tl.max(log_sums))
    tl.store(out_ptr + output * SIZE + d, tl.sum(parts * weights, 0) / tl.sum(weights), d < SIZE)
