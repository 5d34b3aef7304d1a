"""The tiles and pipeline depths of a backward pass on Hopper: the largest that registers and shared memory hold."""

from attnkit.core.problem import Problem
from attnkit.gpu import tiling
from attnkit.gpu.backward import Pass
from attnkit.utils.sizes import round_up

_SHARED_BYTES = 227 * 1024 - 832  # less barriers and the scheduler's slots
_ROW_TERM_BYTES, _DROPOUT_BYTES = 12, 8  # of a streamed query, in `StreamedTerms`
_MAX_STAGES = 4
# A consumer thread's registers that are left for accumulators, with two consumers or three.
_TILE_REGISTERS = {128: 192, 192: 128}
_ALL_TILE_REGISTERS = 208  # with nothing to spare
_MAX_OVERLAPPED_REGISTERS = 224


def choose(problem: Problem, gradients: Pass, gathers: bool) -> dict[str, int]:
    dim, v_dim = round_up(problem.dim, 32), round_up(problem.v_dim, 32)
    if gradients.atomic_dq:
        blocks = {"block_resident": 128, "block_streamed": 128 if dim <= 64 else 64}
        stages = {"resident_stages": 1, "qk_stages": 3, "ov_stages": 3}
        return {"dim": dim, "v_dim": v_dim, **blocks, **stages, "overlaps": True}
    row_bytes = {"qk_stages": 2 * round_up(dim, 64), "ov_stages": 2 * round_up(v_dim, 64)}
    # At dim 64 the pass for d_q is bound by exp, and has the registers for a third consumer.
    is_narrow = max(dim, v_dim) <= 64
    resident = 192 if gradients.makes_d_q and is_narrow and problem.has_plain_main_loop and not gathers else 128
    resident_stages = 2 if is_narrow else 1
    free_bytes = _SHARED_BYTES - resident_stages * resident * sum(row_bytes.values())
    # A tile that goes into a gradient is held for a whole step, so its pipeline needs a second stage.
    stages = {
        "qk_stages": 2 if gradients.makes_d_q or gradients.makes_d_k else 1,
        "ov_stages": 2 if gradients.makes_d_v else 1,
    }

    term_bytes = _ROW_TERM_BYTES + (_DROPOUT_BYTES if problem.has_dropout else 0)

    def streamed_row_bytes() -> int:
        row_term_stages = 0 if gradients.makes_d_q else 4 if max(stages.values()) > 2 else 3
        return sum(stages[name] * row_bytes[name] for name in stages) + row_term_stages * term_bytes

    # A thread has half a register for each column of its gradients and of the two fragments of scores.
    accumulators, bias = gradients.columns(dim, v_dim) // 2, problem.variant.bias if problem.variant else None
    has_slope = bool(problem.derivative and problem.derivative.slope)  # which needs registers of its own
    registers = _TILE_REGISTERS[resident]
    if gradients.makes_d_k and gradients.makes_d_v and accumulators >= 128 and not has_slope:
        registers = _ALL_TILE_REGISTERS  # or a product only 64 wide would keep shared memory busy all the time
    spare = 8 * (registers - accumulators) // (8 + (0 if bias is None else bias.itemsize))
    streamed = max(16, min(128, spare, free_bytes // streamed_row_bytes()) // 16 * 16)
    streamed = tiling.fitted(problem, streamed, of_keys=gradients.makes_d_q)
    for name in sorted(stages, key=stages.__getitem__) * 3:  # what memory is left deepens the pipelines in turn
        stages[name] += 1
        if stages[name] > _MAX_STAGES or streamed * streamed_row_bytes() > free_bytes:
            stages[name] -= 1
    # Overlapped steps keep the rounded factors of one beside the scores of the next.
    products = gradients.makes_d_q + gradients.makes_d_k + gradients.makes_d_v
    is_crowded = has_slope and accumulators + streamed + streamed // 4 * products > _MAX_OVERLAPPED_REGISTERS
    return {
        "dim": dim,
        "v_dim": v_dim,
        "block_resident": resident,
        "block_streamed": streamed,
        "resident_stages": resident_stages,
        **stages,
        "overlaps": min(stages.values()) > 1 and not is_crowded,
    }
