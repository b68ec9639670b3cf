"""Before attention: norming and rotating heads, storing keys and values, and listing each row's ancestors."""

import triton
import triton.language as tl

from outrider.kernels.gpu.float8 import store_in_cache


@triton.jit
def _load_heads(
    heads: tl.tensor,
    norm: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Load, norm and rotate the heads at a column of addresses."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = dims < SHAPE.head_dim
    x = tl.load(heads + dims, inside, 0).to(tl.float32)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SHAPE.head_dim + eps)
        x = x * inverse_rms * tl.load(norm + dims, inside, 0)
    if rotary is not None:
        is_low = dims < SHAPE.pair_distance
        pairs = tl.where(is_low, dims, dims - SHAPE.pair_distance)
        partners, is_paired = tl.where(is_low, dims + SHAPE.pair_distance, pairs), pairs < SHAPE.pairs
        partner = tl.load(heads + partners, is_paired, 0).to(tl.float32)
        if norm is not None:
            partner = partner * inverse_rms * tl.load(norm + partners, is_paired, 0)
        cosines = rotary + position.to(tl.int64) * 2 * SHAPE.pairs + pairs
        cosine, sine = tl.load(cosines, is_paired, 1), tl.load(cosines + SHAPE.pairs, is_paired, 0)
        x = x * cosine + tl.where(is_low, -partner, partner) * sine
    return x


@triton.jit
def _list_ancestors(
    mask: tl.tensor, words: tl.tensor, context: tl.tensor, ancestors: tl.tensor, branch_start: tl.tensor
) -> None:
    """List a row's entries from `context` on, in order of position.

    `branch_start` gets the first position that is not stored in the entry of the same number.
    """
    bits = tl.arange(0, 32)
    found = 0
    in_place = 0
    for word in range(words):
        sees = tl.load(mask + word) >> bits & 1
        ranks = found + tl.cumsum(sees, 0) - 1
        tl.store(ancestors + ranks, context + 32 * word + bits, sees == 1)
        in_place += tl.sum(sees * (ranks == 32 * word + bits))
        found += tl.sum(sees)
    tl.store(branch_start, context + in_place)


@triton.jit(do_not_specialize=["words"])
def rotate_and_store(
    qkv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    contexts: tl.tensor,
    masks: tl.tensor,
    queries: tl.tensor,
    sink_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ancestors: tl.tensor,
    branch_starts: tl.tensor,
    words: tl.tensor,
    eps: tl.tensor,
    SHAPE: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One KV head of one row, with its queries. A padding row has the slot -1, and a shared cache has no `keys`."""
    DIM: tl.constexpr = SHAPE.head_dim
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members, dims = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    position, slot = tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    qkv += row * SHAPE.inputs

    heads = kv_head * GROUP + members % GROUP
    places, inside = (row * SHAPE.heads + heads) * DIM + dims, (members < GROUP) & (dims < DIM)
    q = _load_heads(qkv + heads * DIM, q_norm, rotary, position, eps, SHAPE, BLOCK_DIM)
    tl.store(queries + places, q, inside)
    if sink_queries is not None:  # as if the row stood at the end of the first window
        q = _load_heads(
            qkv + heads * DIM, q_norm, rotary, tl.minimum(position, SHAPE.window - 1), eps, SHAPE, BLOCK_DIM
        )
        tl.store(sink_queries + places, q, inside)
    if keys is not None:
        key, stored = qkv + (SHAPE.heads + kv_head) * DIM, (slot * SHAPE.kv_heads + kv_head) * DIM + dims
        k = _load_heads(key, k_norm, rotary, position, eps, SHAPE, BLOCK_DIM)
        v = _load_heads(key + SHAPE.kv_heads * DIM, v_norm, None, position, eps, SHAPE, BLOCK_DIM)
        store_in_cache(keys + stored, k, (dims < DIM) & (slot >= 0), LARGEST)
        store_in_cache(values + stored, v, (dims < DIM) & (slot >= 0), LARGEST)
    if kv_head == 0:
        context = tl.load(contexts + row)
        _list_ancestors(masks + row * words, words, context, ancestors + row * 32 * words, branch_starts + row)
