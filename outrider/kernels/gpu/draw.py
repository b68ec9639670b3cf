"""Drawing a token and its runners-up from each row of scores, with each row spread over the whole device.

A row is cut into at most 128 blocks, whose size depends only on the vocabulary. There are five launches:

1. `_survey` finds each block's best score.
2. `_narrow`, three times, finds where top-k and top-p cut the row off. Each score has a level: its distance below the
   best, as a 24-bit fraction of a distance that is known to reach the cutoff. Scores of one level count as ties. The
   first pass makes a coarse histogram of the levels, and each filter then takes one pass for a fine histogram of the
   bin in which it ends. A row leaves a pass at once if it has no filter left.
3. `_choose` adds the noise, lists each block's best tokens, and merges the lists.

Histograms hold integers, and floats are summed by block in one order, so a row has the same bits in any batch. No
program waits for another: the last one to finish its blocks of a row goes on to read what all of them wrote.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.interface import Draws

_MAX_BLOCKS = tl.constexpr(128)
_MIN_BLOCK = 1024
_PROGRAMS = 8192  # enough to fill a device. In a batch that has more blocks, a program takes several.

_BINS = tl.constexpr(4096)
_LEVELS = tl.constexpr(4096 * 4096)
_NEGLIGIBLE = tl.constexpr(128.0)  # this many temperatures below the best, no noise gives a score a share in float32

# A bin has the number of its scores in the high bits, and their probability in fixed point in the low bits.
_WHOLE_MASS = tl.constexpr(1 << 40)
_ONE_SCORE = tl.constexpr(1 << 41)
_MASS_BITS = tl.constexpr((1 << 41) - 1)
_COUNT_BITS = tl.constexpr((1 << 63) - (1 << 41))
_MAX_VOCAB = (1 << 22) - 1

# A row's scratch begins with float32 values, at these offsets.
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = (tl.constexpr(offset) for offset in range(4))
_FILTERS = tl.constexpr(4)  # how many of top-k and top-p apply
_LEVEL_SCALE = tl.constexpr(5)
_MASS_SCALE = tl.constexpr(6)
_BESTS, _WORSTS, _MASSES, _NOISY_MASSES = (tl.constexpr(128 * offset) for offset in range(1, 5))  # one for each block
# The rest is int64, and these offsets count int64s.
_ARRIVALS = tl.constexpr(320)  # a counter for each launch after the first
_CUTOFF = tl.constexpr(324)  # the last level that is kept
_SEARCHES = tl.constexpr(328)  # for each filter: its coarse bin, the sum of the bins before that, and the sum to reach
_COARSE = tl.constexpr(336)
_FINE = tl.constexpr(336 + 4096)
_LISTS = tl.constexpr(336 + 2 * 4096)  # [count, _MAX_BLOCKS] candidates

_NO_CANDIDATE = tl.constexpr((-0x7F800000 << 32) + 0x7FFFFFFF)  # token 0 with a score of -inf, as `_pack` has it


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _gumbel(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    """The same noise as noise.py."""
    word = _scramble(_scramble(tokens.to(tl.uint32) ^ key_low.to(tl.uint32)) + key_high.to(tl.uint32))
    uniform = tl.minimum(((word >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    rest = 1 - uniform  # log(rest) * uniform / (rest - 1) below is -log1p(-uniform), free of this rounding
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * uniform / tl.where(rest == 1, 1, rest - 1)))


@triton.jit
def _row_scratch(scratch: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scratch of this program's row, as int64 and as float32."""
    integers = scratch + tl.program_id(0).to(tl.int64) * (count * _MAX_BLOCKS + _LISTS)
    return integers, integers.to(tl.pointer_type(tl.float32))


@triton.jit
def _is_last_to_arrive(counter: tl.tensor) -> tl.tensor:
    """True in one program of the row, which can then read what all of them wrote before they called this.

    One thread counts for its program. The barriers extend its release and its acquire to the other threads.
    """
    tl.debug_barrier()
    earlier = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu")
    tl.debug_barrier()
    return earlier == tl.num_programs(1) - 1


@triton.jit
def _level(distances: tl.tensor, level_scale: tl.tensor) -> tl.tensor:
    """It is _LEVELS for whatever is out of range."""
    scaled = distances * level_scale
    return tl.where(scaled < _LEVELS, scaled, _LEVELS).to(tl.int32)


@triton.jit(
    do_not_specialize=["stride", "count", "settings_stride", "slots_stride"],
    do_not_specialize_on_alignment=["scores", "settings", "slots"],
)
def _survey(
    scores: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Summarise one block. A row's first program also prepares the scratch for the later launches."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    integers, floats = _row_scratch(scratch, count)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(scores + row * stride + tokens, tokens < VOCAB, -math.inf)

    settings += tl.load(slots + row * slots_stride).to(tl.int64) * settings_stride
    temperature, top_k, top_p = tl.load(settings + _TEMPERATURE), tl.load(settings + _TOP_K), tl.load(settings + _TOP_P)
    has_top_k = (top_k >= 1) & (top_k < VOCAB)
    filters = tl.where(temperature > 0, has_top_k.to(tl.int32) + (top_p < 1).to(tl.int32), 0)

    best = tl.max(tl.where(x == x, x, math.inf))
    tl.store(floats + _BESTS + block, best)
    if filters > 0:
        tl.store(floats + _WORSTS + block, tl.min(tl.where(x > -math.inf, x, math.inf)))
        tl.store(floats + _MASSES + block, tl.sum(tl.where(x > -math.inf, tl.exp((x - best) / temperature), 0)))
    if block == 0:
        tl.store(floats + _TEMPERATURE, temperature)
        tl.store(floats + _TOP_K, tl.where(has_top_k, top_k, 0))
        tl.store(floats + _TOP_P, top_p)
        tl.store(floats + _MIN_P, tl.load(settings + _MIN_P))
        tl.store(floats + _FILTERS, filters.to(tl.float32))
        tl.store(integers + _ARRIVALS + tl.arange(0, 4), 0)
        if filters > 0:
            tl.store(integers + _COARSE + tl.arange(0, _BINS), 0)


@triton.jit
def _scales(
    floats: tl.tensor, best: tl.tensor, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factors that turn a distance below the best into a level, and a weight into a fixed-point probability.

    The less far the levels reach, the finer they are, and the fewer scores need an atomic addition.
    """
    temperature, top_k = tl.load(floats + _TEMPERATURE), tl.load(floats + _TOP_K)
    blocks = tl.arange(0, LANES)
    bests = tl.load(floats + _BESTS + blocks, blocks < BLOCKS, -math.inf)
    total = tl.sum(tl.load(floats + _MASSES + blocks, blocks < BLOCKS, 0) * tl.exp((bests - best) / temperature))
    worst = tl.min(tl.load(floats + _WORSTS + blocks, blocks < BLOCKS, math.inf))
    reach = tl.minimum(best - worst, temperature * _NEGLIGIBLE)
    if top_k > 0:
        # The k-th best of the blocks' bests is no better than the k-th best of the row.
        ranks = tl.zeros([LANES], tl.int32)
        for first in range(0, BLOCKS, 32):  # all pairs at once would take too many registers
            others = first + tl.arange(0, 32)
            rivals = tl.load(floats + _BESTS + others, others < BLOCKS, -math.inf)
            ranks += tl.sum((rivals[None, :] >= bests[:, None]).to(tl.int32), 1)
        reach = tl.minimum(reach, best - tl.max(tl.where(ranks >= top_k, bests, -math.inf)))
    else:
        # The scores beyond this have, all together, less than half of the probability that top-p drops.
        reach = tl.minimum(reach, temperature * tl.log(2 / ((1 - tl.load(floats + _TOP_P)) * total) * VOCAB))
    return 1 / tl.maximum(reach, 1e-30) * (_LEVELS - 16), 1 / total * _WHOLE_MASS  # 16 levels allow for rounding


@triton.jit
def _find_bin(
    histogram: tl.tensor, start: tl.tensor, goal: tl.tensor, is_top_k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first bin at which the sum from `start` reaches `goal`, or _BINS; and the sums without and with that bin."""
    field, lanes = tl.where(is_top_k, _COUNT_BITS, _MASS_BITS), tl.arange(0, 64)
    # Finding the group of 64 bins first takes fewer registers than one running sum over all of them.
    groups = tl.sum(tl.load(histogram + 64 * lanes[:, None] + lanes[None, :], cache_modifier=".cg"), 1)
    is_short = (start + tl.cumsum(groups, 0)) & field < goal
    first = 64 * tl.sum(is_short.to(tl.int32))
    start += tl.sum(tl.where(is_short, groups, 0))

    bins = tl.load(histogram + first + lanes, first + lanes < _BINS, 0, cache_modifier=".cg")
    is_short = (start + tl.cumsum(bins, 0)) & field < goal
    found = tl.sum(is_short.to(tl.int32))
    before, through = tl.sum(tl.where(lanes < found, bins, 0)), tl.sum(tl.where(lanes <= found, bins, 0))
    return tl.minimum(first + found, _BINS), start + before, start + through


@triton.jit
def _advance_search(integers: tl.tensor, floats: tl.tensor, stage: tl.tensor, filters: tl.tensor) -> None:
    """Read the histogram that `stage` made. A fine one ends a filter's search, and the next filter's then begins."""
    top_k, mass = tl.load(floats + _TOP_K).to(tl.int64), tl.full([], _WHOLE_MASS, tl.int64)
    if stage > 0:
        ended = integers + _SEARCHES + 3 * (stage - 1)
        is_top_k = (stage == 1) & (top_k > 0)
        fine_bin, _, kept = _find_bin(integers + _FINE, tl.load(ended + 1), tl.load(ended + 2), is_top_k)
        tl.store(integers + _CUTOFF, tl.load(ended) * _BINS + fine_bin)  # a goal that is out of reach keeps everything
        mass = kept & _MASS_BITS
    if stage < filters:
        is_top_k = (stage == 0) & (top_k > 0)
        share = tl.ceil(tl.load(floats + _TOP_P).to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
        goal = tl.where(is_top_k, top_k * _ONE_SCORE, tl.maximum(share, 1))
        coarse_bin, before, _ = _find_bin(integers + _COARSE, tl.zeros([], tl.int64), goal, is_top_k)
        begun = integers + _SEARCHES + 3 * stage
        tl.store(begun, coarse_bin)
        tl.store(begun + 1, before)
        tl.store(begun + 2, goal)
        tl.debug_barrier()  # every thread has read the fine histogram before any clears it
        tl.store(integers + _FINE + tl.arange(0, _BINS), 0)


@triton.jit(do_not_specialize=["stride", "count", "stage"], do_not_specialize_on_alignment=["scores"])
def _narrow(
    scores: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    stage: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Stage 0 makes the coarse histogram, and stages 1 and 2 the fine ones of the row's first and second filter."""
    integers, floats = _row_scratch(scratch, count)
    filters = tl.load(floats + _FILTERS).to(tl.int32)
    if filters < tl.maximum(stage, 1):
        return
    best = tl.max(tl.load(floats + _BESTS + tl.arange(0, LANES), tl.arange(0, LANES) < BLOCKS, -math.inf))
    if tl.abs(best) == math.inf:
        return

    # The histogram covers the levels from `low` up to `high`.
    if stage == 0:
        level_scale, mass_scale = _scales(floats, best, VOCAB, BLOCKS, LANES)
        histogram, low, high = integers + _COARSE, tl.full([], 0, tl.int32), tl.full([], _LEVELS, tl.int32)
        if tl.program_id(1) == 0:
            tl.store(floats + _LEVEL_SCALE, level_scale)
            tl.store(floats + _MASS_SCALE, mass_scale)
    else:
        level_scale, mass_scale = tl.load(floats + _LEVEL_SCALE), tl.load(floats + _MASS_SCALE)
        histogram, low = integers + _FINE, tl.load(integers + _SEARCHES + 3 * (stage - 1)).to(tl.int32) * _BINS
        high = tl.minimum(low + _BINS, _LEVELS)

    scores += tl.program_id(0).to(tl.int64) * stride
    temperature = tl.load(floats + _TEMPERATURE)
    for block in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        if _level(best - tl.load(floats + _BESTS + block), level_scale) < high:
            tokens = block * BLOCK + tl.arange(0, BLOCK)
            distances = best - tl.load(scores + tokens, tokens < VOCAB, -math.inf)
            levels = _level(distances, level_scale)
            entries = (tl.exp(-distances / temperature) * mass_scale).to(tl.int64) + _ONE_SCORE
            bins = tl.where(stage == 0, levels // _BINS, levels - low)
            tl.atomic_add(histogram + bins, entries, (levels >= low) & (levels < high), sem="relaxed")
    if _is_last_to_arrive(integers + _ARRIVALS + stage):
        _advance_search(integers, floats, stage, filters)


@triton.jit
def _pack(x: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Candidates: integers that are greater for a higher score, and between equal scores for the lower token."""
    bits = x.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 32) + (0x7FFFFFFF - tokens)


@triton.jit
def _unpack(candidate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    order = (candidate >> 32).to(tl.int32)
    magnitude = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -magnitude, magnitude), 0x7FFFFFFF - candidate.to(tl.int32)


@triton.jit
def _list_best(candidates: tl.tensor, column: tl.tensor, count: tl.tensor) -> None:
    """Store the best `count` in order. A list that is shorter ends with _NO_CANDIDATE."""
    rank = 0
    while rank < count:
        top = tl.maximum(tl.max(candidates), _NO_CANDIDATE)
        tl.store(column + rank * _MAX_BLOCKS, top)
        candidates = tl.where(candidates == top, _NO_CANDIDATE, candidates)
        rank = tl.where(top == _NO_CANDIDATE, count, rank + 1)


@triton.jit
def _is_kept(distances: tl.tensor, rule: tl.tensor) -> tl.tensor:
    temperature, level_scale, cutoff, min_p_gap = rule
    return (_level(distances, level_scale) <= cutoff) & (distances / temperature <= min_p_gap)


@triton.jit(do_not_specialize=["stride", "count"], do_not_specialize_on_alignment=["scores", "keys"])
def _choose(
    scores: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    keys: tl.tensor,
    drawn: tl.tensor,
    confidences: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    integers, floats = _row_scratch(scratch, count)
    scores, drawn, confidences = scores + row * stride, drawn + row * count, confidences + row * count
    best = tl.max(tl.load(floats + _BESTS + blocks, blocks < BLOCKS, -math.inf))
    if tl.abs(best) == math.inf:
        for rank in range(tl.program_id(1), count, tl.num_programs(1)):
            tl.store(drawn + rank, 0)
            tl.store(confidences + rank, math.nan)
        return

    temperature, is_filtered = tl.load(floats + _TEMPERATURE), tl.load(floats + _FILTERS) > 0
    key_low, key_high = tl.load(keys + 2 * row), tl.load(keys + 2 * row + 1)
    is_sampled, min_p = temperature > 0, tl.load(floats + _MIN_P)
    rule = (
        tl.where(is_sampled, temperature, 1.0),
        tl.load(floats + _LEVEL_SCALE, is_filtered, 0),
        tl.load(integers + _CUTOFF, is_filtered, _LEVELS).to(tl.int32),
        tl.where(is_sampled & (min_p > 0), -tl.log(min_p), math.inf),
    )
    origin = tl.where(is_sampled, 0.0, best)  # exp(x - origin) cannot overflow, since the noise is below 23

    for block in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        if _is_kept(best - tl.load(floats + _BESTS + block), rule):
            tokens = block * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(scores + tokens, tokens < VOCAB, -math.inf)
            if is_sampled:
                noisy = (x - best) / temperature + _gumbel(tokens, key_low, key_high)
                x = tl.where(_is_kept(best - x, rule), noisy, -math.inf)
            tl.store(floats + _NOISY_MASSES + block, tl.sum(tl.exp(x - origin)))
            _list_best(_pack(x, tokens), integers + _LISTS + block, count)
        else:
            tl.store(floats + _NOISY_MASSES + block, 0.0)
            tl.store(integers + _LISTS + block, _NO_CANDIDATE)

    if _is_last_to_arrive(integers + _ARRIVALS + 3):
        total = tl.sum(tl.load(floats + _NOISY_MASSES + blocks, blocks < BLOCKS, 0, cache_modifier=".cg"))
        places = blocks  # of each block's best candidate that has not been taken
        for rank in range(count):
            heads = tl.load(integers + _LISTS + places, blocks < BLOCKS, _NO_CANDIDATE, cache_modifier=".cg")
            top = tl.max(heads)
            places += tl.where((heads == top) & (top != _NO_CANDIDATE), _MAX_BLOCKS, 0)
            score, token = _unpack(top)
            tl.store(drawn + rank, token)
            tl.store(confidences + rank, tl.exp(score - origin) / total)


def _check(scores: Tensor, settings: Tensor, slots: Tensor, keys: Tensor, count: int) -> None:
    def refuse(expected: str, tensor: Tensor) -> ValueError:
        return ValueError(f"expected {expected}, got {tensor.dtype} {list(tensor.shape)}, strides {tensor.stride()}")

    if scores.dtype is not torch.float32 or scores.ndim != 2 or scores.stride(1) != 1:
        raise refuse("contiguous rows of float32 scores", scores)
    rows, vocab = scores.shape
    if not 0 < vocab <= _MAX_VOCAB:
        raise refuse(f"between 1 and {_MAX_VOCAB} scores in a row", scores)
    if settings.dtype is not torch.float32 or settings.ndim != 2 or settings.shape[1] < 4 or settings.stride(1) != 1:
        raise refuse("contiguous rows of at least 4 float32 settings", settings)
    if slots.dtype is not torch.int32 or slots.shape != (rows,):
        raise refuse(f"{rows} int32 slots", slots)
    if keys.dtype is not torch.int32 or keys.shape != (rows, 2) or not keys.is_contiguous():
        raise refuse(f"contiguous int32 keys of shape [{rows}, 2]", keys)
    if count < 1:
        raise ValueError(f"expected a count of at least 1, got {count}")


def draw(scores: Tensor, settings: Tensor, slots: Tensor, keys: Tensor, count: int, filters: int = 2) -> Draws:
    """Draw from each row of `scores` [rows, vocab]. The host reads no value, so a CUDA graph can replay this.

    Row i follows `settings[slots[i]]`, which begins with the temperature, top-k, top-p and min-p. `keys[i]` has the low
    and the high word of its noise key. A row takes 67 KiB of scratch, and 1 KiB more for each of its `count` tokens.
    A caller that knows that no row has more than so many `filters`, of top-k and top-p, saves launches.
    """
    _check(scores, settings, slots, keys, count)
    rows, vocab = scores.shape
    draws = Draws(slots.new_empty((rows, count)), scores.new_empty((rows, count)))
    if not rows:
        return draws
    block = max(_MIN_BLOCK, 1 << (math.ceil(vocab / _MAX_BLOCKS.value) - 1).bit_length())
    blocks = math.ceil(vocab / block)
    sizes = vocab, block, blocks, 1 << (blocks - 1).bit_length()
    grid = rows, min(blocks, math.ceil(_PROGRAMS / rows))
    scratch = scores.new_empty((rows, _LISTS.value + count * _MAX_BLOCKS.value), dtype=torch.int64)
    shared = scores, scores.stride(0), scratch, count

    _survey[rows, blocks](*shared, settings, settings.stride(0), slots, slots.stride(0), vocab, block)
    for stage in range(1 + filters if filters else 0):
        _narrow[grid](*shared, stage, *sizes)
    warps = 4 if block == _MIN_BLOCK else 8  # with more scores for each thread, it would spill
    _choose[grid](*shared, keys, draws.tokens, draws.confidences, *sizes, num_warps=warps)
    return draws
