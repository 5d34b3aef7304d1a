"""The host halves of the two kernels that use cpu/walk.py: the JVP and the statistics."""

import ctypes
from typing import Any

import numpy as np
from msgspec.structs import replace

from attnkit.core.problem import MAX_LENGTH, Operands, Problem, StatsOperands, Tangents
from attnkit.cpu import jvp, parallel, stats
from attnkit.cpu.codegen import hooks
from attnkit.cpu.common import interrupts
from attnkit.cpu.common.panels import SPARE_ROWS, panel_vectors
from attnkit.cpu.common.record import JVP_JOB, STATS_JOB, address
from attnkit.cpu.host import fields, job, scratch
from attnkit.cpu.intrinsics.vector import HOST
from attnkit.utils.sizes import ceil_div, round_up

_JVP_BLOCK_KV = 96


class _Sizes:
    """The tiling, and the bytes of each kind of buffer in a thread's scratch."""

    def __init__(self, problem: Problem, tiling: job.Tiling) -> None:
        vector, itemsize = HOST.vector_bytes, problem.acc_dtype.itemsize
        keys, panels = min(tiling.block_kv, problem.kv_len), ceil_div(min(tiling.block_q, problem.q_len), tiling.lanes)
        self.tiling, self.pitch = tiling, fields.row_pitch(max(problem.dim, problem.v_dim), itemsize)
        self.plane = (keys + SPARE_ROWS) * vector
        self.variant_plane = self.plane if problem.variant else 0
        self.block = round_up(max(keys + SPARE_ROWS, tiling.lanes) * self.pitch * itemsize, vector)
        self.panels = panels * panel_vectors.py_func(problem.dim, problem.v_dim) * vector

    def fields(self, problem: Problem, operands: Operands, buffer: scratch.Buffer) -> dict[str, Any]:
        table = job.cached_table(problem, operands, problem.heads, self.tiling.lanes)
        values = fields.forward(problem, operands, table, buffer) | self.tiling._asdict()
        indices = None if operands.indices is None else np.require(operands.indices, np.int32, ["C", "A"])
        values["keep_alive"] += table, indices
        queries, keys = problem.index_block or (MAX_LENGTH, MAX_LENGTH)
        values.update(
            pitch=self.pitch, indices=fields.broadcast_tensor(indices), index_queries=queries, index_keys=keys
        )
        values.update(index_count=problem.index_count or 1, heads_per_index=problem.heads // (problem.index_heads or 1))
        return values

    def cost(self, problem: Problem, over_forward: int) -> int:
        rows = problem.batch * problem.heads * round_up(problem.q_len, self.tiling.lanes)
        return over_forward * rows * problem.kv_len * interrupts.pair_cost(problem)


def run_jvp(problem: Problem, operands: Operands, tangents: Tangents, max_threads: int) -> None:
    twice_as_wide = replace(problem, dim=2 * problem.dim, v_dim=2 * problem.v_dim)
    sizes = _Sizes(problem, job.plan(twice_as_wide, None, _JVP_BLOCK_KV, max_threads))
    layout = scratch.lay_out(
        **dict.fromkeys(("scores", "t_scores"), sizes.plane),
        **dict.fromkeys(("bias", "mask"), sizes.variant_plane),
        planes=2 * sizes.variant_plane,
        **dict.fromkeys(("keys", "t_keys", "values", "t_values"), sizes.block),
        **dict.fromkeys(("panels", "t_panels"), sizes.panels),
    )
    buffer = scratch.take(sizes.tiling.threads * layout["scratch_per_thread"])
    values, derivative = sizes.fields(problem, operands, buffer) | layout, problem.derivative
    find = hooks.find_derivatives(derivative, problem.acc_dtype).address if derivative and derivative.slope else 0
    values.update(find_derivatives=find, plane_bytes=sizes.plane, t_lse=address(tangents.lse), tangent_job=0)

    of_tangents = {name: fields.tensor(getattr(tangents, name)) for name in ("q", "k", "v", "out")}
    its_buffers = {f"{part}_at": layout[f"t_{part}_at"] for part in ("keys", "values", "panels")}
    t_record = JVP_JOB.fill({**values, **of_tangents, **its_buffers, "lse": 0})
    record = JVP_JOB.fill({**values, "tangent_job": ctypes.addressof(t_record)})
    parallel.run(jvp.worker(problem.acc_dtype), ctypes.addressof(record), sizes.tiling.threads, sizes.cost(problem, 3))
    scratch.give_back(buffer)


def run_stats(problem: Problem, operands: Operands, results: StatsOperands, max_threads: int) -> None:
    sizes, one = _Sizes(problem, job.plan(problem, None, None, max_threads)), 2.0**problem.mass_bits
    limbs = np.zeros((*results.key_mass.shape, problem.acc_dtype.itemsize // 4), np.int64)
    layout = scratch.lay_out(
        scores=sizes.plane,
        **dict.fromkeys(("bias", "mask"), sizes.variant_plane),
        keys=sizes.block,
        values=0,
        limbs=round_up(sizes.tiling.block_kv * limbs[0, 0, 0].nbytes, HOST.vector_bytes),
        panels=sizes.panels,
    )
    buffer = scratch.take(sizes.tiling.threads * layout["scratch_per_thread"])
    results.key_mass.fill(0)  # the kernel marks NaN here
    values = sizes.fields(problem, replace(operands, out=operands.v), buffer) | layout
    values.update(max_scores=address(results.row_max), entropy=address(results.entropy))
    values.update(key_mass=address(results.key_mass), limbs=address(limbs), limb_count=limbs.shape[-1], one=one)
    record, threads = STATS_JOB.fill(values), sizes.tiling.threads
    parallel.run(stats.worker(problem.acc_dtype), ctypes.addressof(record), threads, sizes.cost(problem, 2))
    scratch.give_back(buffer)
    results.key_mass[...] += sum(limbs[..., limb] / one ** (limb + 1) for limb in range(limbs.shape[-1]))
