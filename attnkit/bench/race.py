"""Check the contenders on one workload, then time them in turn."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from attnkit import arrays
from attnkit.arguments import check_call
from attnkit.arrays import Array
from attnkit.bench import meters
from attnkit.bench.contenders import Contender
from attnkit.bench.results import Result
from attnkit.bench.workloads import Workload
from attnkit.errors import UnsupportedError
from attnkit.verify import accuracy
from attnkit.verify.accuracy import Expected, Verdict

_PILOT_FLOPS = {"cpu": 1e8, "gpu": 1e10}
_SAMPLE_ROWS = 32
_CHECK_ALL_UP_TO = 2**23  # scores

Sample = tuple[Any, Expected]  # an index into the result, and what must be there


def race(
    workload: Workload, contenders: list[Contender], rounds: int, time_limit: float, report: Callable[[str], None]
) -> list[Result]:
    device, inputs = workload.device, workload.inputs()
    problem, operands, *_ = check_call(*inputs, causal=workload.causal)
    flops = problem.flops(operands)
    report("reference")
    samples = _samples(workload, inputs)

    results, ready = [], []
    for contender in contenders:
        report(contender.name)
        result = Result(
            contender.name,
            contender.kind,
            device,
            workload.dtype.name,
            workload.shape,
            workload.causal,
            flops,
            problem.least_bytes(),
        )
        results.append(result)
        try:
            call = contender.prepare(problem, inputs)
            if contender.may_be_slow(problem) and (guess := _guess_seconds(contender, workload, inputs)) > time_limit:
                raise UnsupportedError(f"a call would take about {guess:.1f} s, past --time_limit {time_limit:g}")
            verdict = _judge(arrays.as_array("the result", call()), samples)
            meters.release_memory(device)
            if contender.kind != "rival":  # torch's allocations cannot be seen from here
                result.extra_bytes = meters.extra_bytes(call, device)
            estimate = meters.seconds_per_call(call, device)
        except (UnsupportedError, MemoryError) as error:
            result.skipped = str(error)
        else:
            result.error, result.allowed_error = verdict
            ready.append((result, call, estimate))

    for number in range(rounds):
        report(f"round {number + 1} of {rounds}")
        for result, call, estimate in ready:
            result.round_seconds.append(meters.one_round(call, device, estimate))
    meters.release_memory(device)
    return results


def _guess_seconds(contender: Contender, workload: Workload, inputs: list[Array]) -> float:
    """From a run on a corner of the inputs. It has no mask, which a slow rung may not exploit."""
    shape = workload.shape
    flops_per_pair = 2 * (shape.dim + shape.v_dim)
    side = int((_PILOT_FLOPS[workload.device] / flops_per_pair) ** 0.5)
    corner = [array[:1, :1, :side] for array in inputs]
    pilot = contender.prepare(check_call(*corner).problem, corner)
    pilot()  # compiles
    seconds = statistics.median(meters.seconds_per_call(pilot, workload.device) for _ in range(3))
    pairs = shape.batch * shape.heads * shape.q_len * shape.kv_len
    return seconds * pairs / (corner[0].shape[2] * corner[1].shape[2])


def _samples(workload: Workload, inputs: list[Array]) -> list[Sample]:
    """The whole result if that is quick, or else the first, middle and last rows of the first and last heads."""
    shape, (q, k, v) = workload.shape, inputs
    if shape.batch * shape.heads * shape.q_len * shape.kv_len <= _CHECK_ALL_UP_TO:
        return [(..., accuracy.expect(q, k, v, causal=workload.causal)[0])]
    samples = []
    for batch, head in ((0, 0), (shape.batch - 1, shape.heads - 1)):
        kv_head = head * shape.kv_heads // shape.heads
        keys, values = arrays.to_numpy(k[batch, kv_head]), arrays.to_numpy(v[batch, kv_head])
        for first in np.linspace(0, max(0, shape.q_len - _SAMPLE_ROWS), 3).astype(int).tolist():
            index = np.s_[batch, head, first : first + _SAMPLE_ROWS]
            options = {"causal": workload.causal, "q_offset": shape.kv_len - shape.q_len + first}
            samples.append((index, accuracy.expect(arrays.to_numpy(q[index]), keys, values, **options)[0]))
    return samples


def _judge(result: Array, samples: list[Sample]) -> Verdict:
    """The largest error of the samples that fail, or else of all. Every element must be finite."""
    verdicts = [expected.judge(result[index]) for index, expected in samples]
    if not arrays.library(arrays.device_of(result)).isfinite(result).all():
        return Verdict(np.nan, verdicts[0].allowed)
    return max(verdicts, key=lambda verdict: (not verdict.passed, verdict.error))
