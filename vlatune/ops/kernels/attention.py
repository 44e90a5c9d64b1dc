"""Flash attention over a sequence's own tokens, over a shared KV cache, or over both."""

import triton
import triton.language as tl

from vlatune.ops.kernels.common import LINE_BYTES, prefetch, wait_for_inputs

MASKED_SCORE = tl.constexpr(-1e30)  # not -inf, which gives NaN if a block has no visible key
ELEMENTS_PER_LINE = tl.constexpr(LINE_BYTES.value // 2)  # 16-bit elements per cache line
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["tokens", "causal_tokens", "samples", "cached", "span", "outputs"])
def attention(
    query_ptr: tl.tensor,  # [sequences, tokens, HEADS, SIZE]
    own_key_ptr: tl.tensor,  # [sequences, tokens, KEY_HEADS, SIZE]
    own_value_ptr: tl.tensor,
    cache_key_ptr: tl.tensor,  # [sequences / samples, cached, KEY_HEADS, SIZE]
    cache_value_ptr: tl.tensor,
    lengths_ptr: tl.tensor,  # [sequences / samples]: the cache's lengths without padding
    out_ptr: tl.tensor,  # [splits, outputs, SIZE], with an output for each token and head
    log_sum_ptr: tl.tensor,  # [splits, outputs]; given only if the keys are split
    tokens: tl.tensor,  # tokens per sequence
    causal_tokens: tl.tensor,  # this many leading tokens cannot attend to later tokens
    samples: tl.tensor,  # sequences per row of the cache
    cached: tl.tensor,  # tokens per row of the cache, including padding
    span: tl.tensor,  # cached tokens per split
    outputs: tl.tensor,  # sequences · tokens · HEADS
    cache_batch_stride: tl.tensor,
    QUERY_STRIDE: tl.constexpr,  # each stride is from one token to the next
    OWN_STRIDE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,  # the head dimension
    BLOCK_SIZE: tl.constexpr,  # SIZE, rounded up to a power of two
    BLOCK_M: tl.constexpr,  # queries per program
    BLOCK_N: tl.constexpr,  # keys per iteration
    LAST_UNSEEN: tl.constexpr,  # earlier tokens cannot attend to the cache's last unpadded token
    OVERLAP: tl.constexpr,
) -> None:
    """Compute attention for one block of queries, one key head and one split of the keys.

    The query heads that share a key head are rows of the same tile, so each key is read once.

    A solver step has too few queries to keep a GPU busy, so its keys are split among several
    programs. The last split takes the sequence's own keys, and `combine` merges the results.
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
        cache_offset = sequence // samples * cache_batch_stride + key_head * SIZE
        if OVERLAP != "none" and tl.program_id(0) == 0:
            key = tl.minimum(cache_start + tl.arange(0, BLOCK_N), cached - 1)[:, None]
            line = tl.arange(0, (BLOCK_SIZE + ELEMENTS_PER_LINE - 1) // ELEMENTS_PER_LINE)
            prefetch_offset = cache_offset + key * CACHE_STRIDE + line[None, :] * ELEMENTS_PER_LINE
            prefetch(cache_key_ptr + prefetch_offset)
            prefetch(cache_value_ptr + prefetch_offset)
    wait_for_inputs(OVERLAP)

    query_offset = (sequence * tokens + token) * QUERY_STRIDE + head * SIZE
    queries = tl.load(query_ptr + query_offset[:, None] + d, is_query, 0.0)
    max_score = tl.full((BLOCK_M,), MASKED_SCORE, tl.float32)
    weight_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, BLOCK_SIZE), tl.float32)
    if cache_key_ptr is not None:
        visible_length = tl.full((BLOCK_M,), 0, tl.int32) + cache_stop
        if lengths_ptr is not None:
            length = tl.load(lengths_ptr + sequence // samples).to(tl.int32)
            visible_length = tl.minimum(visible_length, length)
            if LAST_UNSEEN:
                before_last = tl.minimum(visible_length, length - 1)
                visible_length = tl.where(token < length - 1, before_last, visible_length)
        max_score, weight_sum, accumulator = _attend(
            queries,
            cache_key_ptr + cache_offset,
            cache_value_ptr + cache_offset,
            cache_start,
            cache_stop,
            visible_length,
            (max_score, weight_sum, accumulator),
            CACHE_STRIDE,
            SIZE,
            BLOCK_N,
        )
    if own_key_ptr is not None:
        own_offset = sequence * tokens * OWN_STRIDE + key_head * SIZE
        max_score, weight_sum, accumulator = _attend(
            queries,
            own_key_ptr + own_offset,
            own_value_ptr + own_offset,
            0,
            tl.where(split == tl.num_programs(2) - 1, tokens, 0),
            tl.where(token < causal_tokens, token + 1, tokens),
            (max_score, weight_sum, accumulator),
            OWN_STRIDE,
            SIZE,
            BLOCK_N,
        )

    output = split * outputs + (sequence * tokens + token) * HEADS + head
    tl.store(
        out_ptr + output[:, None] * SIZE + d, accumulator * (1 / weight_sum)[:, None], is_query
    )
    if log_sum_ptr is not None:
        tl.store(log_sum_ptr + output, max_score + tl.log2(weight_sum), token < tokens)


@triton.jit
def _attend(
    queries: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    visible_length: tl.tensor,  # each query attends to the keys before this index
    softmax_state: tl.tuple,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Add the keys from `start` to `stop` to an online softmax, and return its new state.

    Per query, the state holds the highest score so far, the sum of the attention weights and the
    weighted sum of the values. Scores are in base 2.
    """
    max_score, weight_sum, accumulator = softmax_state
    d = tl.arange(0, queries.shape[1])[None, :]
    for block_start in range(start, stop, BLOCK_N):
        key = block_start + tl.arange(0, BLOCK_N)
        offset = key[:, None] * STRIDE + d
        in_bounds = (key < stop)[:, None] & (d < SIZE)
        keys = tl.load(key_ptr + offset, in_bounds, 0.0)
        values = tl.load(value_ptr + offset, in_bounds, 0.0)
        scores = tl.dot(queries, keys.T) * (LOG2_E * SIZE**-0.5)
        scores = tl.where(key[None, :] < visible_length[:, None], scores, MASKED_SCORE)
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        max_score = new_max_score
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None])
    return max_score, weight_sum, accumulator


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
    """Merge the splits of `attention`: average their outputs, weighted by their softmax sums."""
    output = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    d = tl.arange(0, BLOCK_SIZE)
    part = split * tl.num_programs(0) + output
    wait_for_inputs(OVERLAP)

    log_sums = tl.load(log_sum_ptr + part, split < splits, MASKED_SCORE)
    parts = tl.load(parts_ptr + part * SIZE + d[None, :], (split < splits) & (d < SIZE), 0.0)
    weights = tl.exp2(log_sums - tl.max(log_sums))
    tl.store(out_ptr + output * SIZE + d, tl.sum(parts * weights, 0) / tl.sum(weights), d < SIZE)
