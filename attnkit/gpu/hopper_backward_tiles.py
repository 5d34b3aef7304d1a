"""The tiles and pipeline depths of a backward pass on Hopper: the largest that registers and shared memory hold."""

from attnkit.core.problem import Problem
from attnkit.gpu import tiling
from attnkit.gpu.backward import Pass
from attnkit.utils.sizes import round_up

_SHARED_BYTES = 227 * 1024 - 768  # less barriers and the scheduler's slots
_ROW_TERM_BYTES, _DROPOUT_BYTES = 12, 8  # of a streamed query, in `StreamedTerms`
_MAX_STAGES = 4
# A consumer thread's registers that are left for accumulators, with two consumers or three.
_TILE_REGISTERS = {128: 192, 192: 128}
_ALL_TILE_REGISTERS = 208  # with nothing to spare
_MAX_OVERLAPPED_REGISTERS = 224


def can_prefetch_bias(problem: Problem) -> bool:
    return bool(problem.variant and problem.variant.bias is not None and problem.variant.bias.itemsize == 2)


def choose(problem: Problem, gradients: Pass, gathers: bool) -> dict[str, int]:
    dim, v_dim = round_up(problem.dim, 32), round_up(problem.v_dim, 32)
    if gradients.atomic_dq:
        blocks = {"block_resident": 128, "block_streamed": 128 if dim <= 64 else 64}
        stages = {"resident_stages": 1, "qk_stages": 3, "ov_stages": 3}
        return {"dim": dim, "v_dim": v_dim, **blocks, **stages, "overlaps": True, "prefetches_bias": False}
    row_bytes = {"qk_stages": 2 * round_up(dim, 64), "ov_stages": 2 * round_up(v_dim, 64)}
    resident = 192 if _has_three_consumers(problem, gradients) and not gathers else 128
    resident_stages = 2 if max(dim, v_dim) <= 64 else 1
    free_bytes = _SHARED_BYTES - resident_stages * resident * gradients.resident_row_bytes(dim, v_dim)
    # A tile that goes into a gradient is held for a whole step, so its pipeline needs a second stage.
    stages = {"qk_stages": 2 if gradients.makes_d_qk else 1, "ov_stages": 2 if gradients.makes_d_v else 1}

    # Each warp has a buffer for its bias, with padded rows. Wider heads have no room for those.
    prefetches_bias = can_prefetch_bias(problem) and max(dim, v_dim) <= 128
    bias_bytes = prefetches_bias * resident * (2 if gradients.makes_d_q else 3)  # for each streamed row
    free_bytes -= prefetches_bias * gradients.makes_d_q * resident * 16
    term_bytes = _ROW_TERM_BYTES + (_DROPOUT_BYTES if problem.has_dropout else 0)

    def streamed_row_bytes() -> int:
        row_term_stages = 0 if gradients.makes_d_q else 4 if max(stages.values()) > 2 else 3
        return sum(stages[name] * row_bytes[name] for name in stages) + row_term_stages * term_bytes + bias_bytes

    accumulators = gradients.columns(dim, v_dim) // 2
    most = min(_streamed_rows_in_registers(problem, gradients, resident, accumulators), 128)
    streamed = max(16, min(most, free_bytes // streamed_row_bytes()) // 16 * 16)
    streamed = tiling.fitted(problem, streamed, of_keys=gradients.makes_d_q)
    for name in sorted(stages, key=stages.__getitem__) * 3:  # what memory is left deepens the pipelines in turn
        stages[name] += 1
        if stages[name] > _MAX_STAGES or streamed * streamed_row_bytes() > free_bytes:
            stages[name] -= 1
    # Overlapped steps keep the rounded factors of one beside the scores of the next. A pass for d_v alone loses by it.
    products = gradients.makes_d_qk + gradients.makes_d_v
    is_crowded = _has_slope(problem) and accumulators + streamed + streamed // 4 * products > _MAX_OVERLAPPED_REGISTERS
    return {
        "dim": dim,
        "v_dim": v_dim,
        "block_resident": resident,
        "block_streamed": streamed,
        "resident_stages": resident_stages,
        **stages,
        "overlaps": min(stages.values()) > 1 and gradients.makes_d_qk and not is_crowded,
        "prefetches_bias": prefetches_bias,
    }


def _has_slope(problem: Problem) -> bool:
    """Whether the variant has a derivative, which needs registers of its own."""
    return bool(problem.derivative and problem.derivative.slope)


def _has_three_consumers(problem: Problem, gradients: Pass) -> bool:
    """On narrow heads the elementwise work is the limit, so a third helps where there are the registers for it."""
    widest = max(problem.dim, problem.v_dim)
    if problem.has_plain_main_loop:
        return gradients.makes_d_q and widest <= 64
    has_more = _has_slope(problem) or problem.has_dropout or problem.index_block
    return widest <= 32 and can_prefetch_bias(problem) and not has_more


def _streamed_rows_in_registers(problem: Problem, gradients: Pass, resident: int, accumulators: int) -> int:
    """A thread has half a register for each column of its gradients and of the two fragments of scores."""
    registers, bias = _TILE_REGISTERS[resident], problem.variant.bias if problem.variant else None
    if resident == 192 and bias is not None:
        return 64
    if not gradients.makes_d_qk and problem.has_plain_main_loop:  # it has one fragment, and its rounded copy
        return 4 * (_ALL_TILE_REGISTERS - accumulators) // 3
    if gradients.makes_d_k and gradients.makes_d_v:
        if problem.has_dropout:
            registers -= 32 if accumulators <= 64 else 0  # for the words of the hash
        elif accumulators >= 128 and not _has_slope(problem):
            registers = _ALL_TILE_REGISTERS  # or a product only 64 wide would keep shared memory busy all the time
    return 8 * (registers - accumulators) // (8 + (0 if bias is None else bias.itemsize))
