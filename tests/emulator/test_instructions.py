"""Instructions against NumPy, on values at the edges of their types."""

import ml_dtypes
import numpy as np
import pytest
from support.emulator import run_cuda
from support.params import needs_nvrtc

pytestmark = needs_nvrtc
T = np.arange(64)
LANE = T % 32


def bits(x):
    return np.array([format(each, "032b") for each in x.view(np.uint32)])


def assert_cases(cases, dtype, before="", **inputs):
    """Each case is an expression in CUDA with its value in each thread. One kernel has them all, to compile once."""
    names = "".join(f"const auto {name} = {name}_in[t];" for name in inputs)
    body = "\n".join([names, *(f"out[{64 * row} + t] = {text};" for row, text in enumerate(cases))])
    out = np.zeros((len(cases), 64), dtype)
    run_cuda(body, before=before, out=out, **{f"{name}_in": x for name, x in inputs.items()})
    for (text, wanted), found in zip(cases.items(), out, strict=True):
        np.testing.assert_array_equal(found, np.broadcast_to(wanted, 64).astype(dtype), err_msg=text)


def test_conversions_to_and_from_8_bits():
    x = (np.random.default_rng(0).standard_normal(64) * 2.0 ** np.linspace(-11, 9, 64)).astype(np.float32)
    x[:6] = 2.0**-10, 3 * 2.0**-10, 17, 19, -500, 2.0**-6  # ties, saturation, and the least normal number
    codes = x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    cases = {
        "ptx::cvt_e4m3_f32(x)": codes.view(np.uint8),
        "ptx::cvt_f32_e4m3(ptx::cvt_e4m3_f32(x))": codes.astype(np.float32),
        "ptx::cvt_pack_u8(0, 0, x, 0) >> 16": np.rint(x).clip(0, 255),
        "int(ptx::cvt_pack_s8(0, 0, 0, x)) >> 24": np.rint(x).clip(-128, 127),
        'ptx::max_nan(x, t % 2 ? 1 : nanf(""))': np.where(T % 2, np.maximum(x, 1), np.nan),
    }
    assert_cases(cases, np.float32, before='#include "ptx/fp8.cuh"\n', x=x)


def test_integers():
    a, b = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 64), np.int32)
    a[:4], b[:4] = [0, -1, 2**31 - 1, -(2**31)], [1, -(2**31), -1, 7]
    wide, unsigned, n = a.astype(np.int64), a.view(np.uint32), (T % 32).astype(np.int32)
    cases = {
        "(long long)a * b": wide * b,
        "__mulhi(a, b)": wide * b >> 32,
        "__umulhi(a, b)": unsigned.astype(np.uint64) * b.view(np.uint32) >> np.uint64(32),
        "a / b": np.trunc(wide / b),
        "a % b": np.fmod(wide, b),
        "unsigned(a) / unsigned(b)": unsigned // b.view(np.uint32),
        "a >> n": a >> n,
        "unsigned(a) >> n": unsigned >> n.view(np.uint32),
        "a >> 7": a >> 7,
        "(long long)a << 31": wide << 31,
        "(long long)a << n": wide << n,
        "min(a, b)": np.minimum(a, b),
        "max(unsigned(a), unsigned(b))": np.maximum(unsigned, b.view(np.uint32)),
        "short(a)": a.astype(np.int16),
        "__popc(a)": np.char.count(bits(a), "1"),
        "__clz(a)": 32 - np.char.str_len(np.char.lstrip(bits(a), "0")),
        "__brev(a)": [int(x[::-1], 2) for x in bits(a)],
        "__byte_perm(a, b, 0x0123)": unsigned.byteswap(),
        "__funnelshift_l(a, a, n)": [int(x[by:] + x[:by], 2) for x, by in zip(bits(a), n, strict=True)],
    }
    assert_cases(cases, np.int64, a=a, b=b, n=n)


def test_floats():
    a, b = (np.random.default_rng(0).standard_normal((2, 64)) * 10.0 ** (T % 9 - 4)).astype(np.float32)
    a[:8] = [0.5, 1.5, -2.5, np.nan, np.inf, 3e9, 1 + 2**-11, 1 + 3 * 2**-8]
    exact = a.astype(float) * b
    with np.errstate(all="ignore"):
        nearest = exact.astype(np.float32)
        cases = {
            "a / b": a / b,
            "fmaf(a, b, -__fmul_rn(a, b))": exact - nearest,
            "__fmul_rd(a, b)": np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest),
            "sqrtf(a)": np.sqrt(a),
            "fmaxf(a, b)": np.fmax(a, b),
            "rintf(a)": np.rint(a),
            "floorf(a)": np.floor(a),
            "int(a)": np.clip(np.trunc(np.nan_to_num(a)), -(2**31), 2**31 - 1),
            "!(a < b)": ~(a < b),
            'ROUNDED("f16")': a.astype(np.float16),
            'ROUNDED("bf16")': a.astype(ml_dtypes.bfloat16),
            "float(double(a) * b)": nearest,
        }
    before = """#define ROUNDED(type) [=] { unsigned short h; float f; \\
    asm("cvt.rn." type ".f32 %0, %1;" : "=h"(h) : "f"(a)); asm("cvt.f32." type " %0, %1;" : "=f"(f) : "h"(h)); \\
    return f; }()\n"""
    assert_cases(cases, np.float32, before, a=a, b=b)


@pytest.mark.parametrize(("dtype", "suffix"), [(np.float32, "f"), (np.float64, "")])
def test_the_maths_library(dtype, suffix):
    names, x = ("exp", "log", "tanh", "sin", "cos", "log1p"), np.geomspace(1e-3, 80, 64).astype(dtype)
    out = np.zeros((len(names), 64), dtype)
    run_cuda("".join(f"out[{64 * n} + t] = {name}{suffix}(x[t]);" for n, name in enumerate(names)), x=x, out=out)
    wanted = [getattr(np, name)(x.astype(float)) for name in names]
    np.testing.assert_allclose(out, wanted, rtol=4 * np.finfo(dtype).eps, equal_nan=False)


def test_exchanges_within_a_warp():
    cases = {
        "__shfl_xor_sync(~0u, t, 5)": T ^ 5,
        "__shfl_sync(~0u, t, 3, 8)": T // 8 * 8 + 3,
        "__shfl_up_sync(~0u, t, 2)": np.where(LANE >= 2, T - 2, T),
        "__shfl_down_sync(~0u, t, 2, 16)": np.where(T % 16 < 14, T + 2, T),
        "t % 2 ? __shfl_sync(0xAAAAAAAA, t, 1) : -1": np.where(T % 2, T - LANE + 1, -1),
        "__ballot_sync(~0u, t % 4 == 0)": 0x11111111,
        "__any_sync(~0u, t == 40)": T >= 32,
        "__all_sync(~0u, t != 40)": T < 32,
        "__reduce_add_sync(~0u, t)": np.where(T < 32, T[:32].sum(), T[32:].sum()),
        "__match_any_sync(~0u, t / 8)": 255 << LANE // 8 * 8,
        "__syncthreads_count(t % 3 == 0)": 22,
        "__syncthreads_or(t == 63)": 1,
    }
    assert_cases(cases, np.int64)


def test_divergent_loops_switches_and_calls():
    before = """struct Pair { int low; long long high; };
    __noinline__ Pair split(int n) { return {n % 5, n * 10000000000LL}; }
    __constant__ int PRIMES[] = {2, 3, 5, 7};
    int collatz(int n) { int steps = 0; for (; n > 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2; return steps; }
    int choose(int n) { switch (n % 7) { case 0: return n * n; case 1: return collatz(n); case 2: return -n;
      case 3: return n / 3; case 5: return n << 4; default: return 9; } }\n"""

    def collatz(n):
        return 0 if n <= 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    steps = np.array([*map(collatz, T)])
    cases = {
        "collatz(t)": steps,
        "__shfl_xor_sync(~0u, collatz(t), 1)": steps[T ^ 1],
        "choose(t)": np.choose(T % 7, [T * T, steps, -T, T // 3, 9, T << 4, 9]),
        "split(t).low + split(t + 1).high": T % 5 + (T + 1) * 10**10,
        "PRIMES[t % 4]": np.array([2, 3, 5, 7])[T % 4],
    }
    assert_cases(cases, np.int64, before)


def test_atomics_across_blocks():
    x, total = np.zeros(4, np.int32), np.zeros(1, np.float32)
    body = """atomicAdd(x, t); atomicMax(x + 1, t * blockIdx.x); atomicAdd(total, 0.5f);
    if (atomicCAS(x + 2, 0, 1) == 0) atomicAdd(x + 3, 1);"""
    run_cuda(body, blocks=3, x=x, total=total)
    assert (x.tolist(), total[0]) == ([3 * T.sum(), 126, 1, 1], 96)


def test_printf(capsys):
    body = r'if (t < 2) printf("%d %5.2f %s %llx 100%%\n", -t, x[t], "text", 1LL << 40);'
    run_cuda(body, x=np.array([0.5, 2], np.float32))
    assert capsys.readouterr().out == "0  0.50 text 10000000000 100%\n-1  2.00 text 10000000000 100%\n"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("half", np.float16), ("__nv_bfloat16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("order", ["row", "col"])
def test_wmma_from_the_toolkits_headers(name, dtype, order):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, 16))
    c = np.arange(256, dtype=np.float32).reshape(16, 16)
    wanted = a @ b + c if order == "row" else (a.T @ b.T).T + c
    body = f"""using namespace nvcuda::wmma;
    __shared__ __align__(32) unsigned short tile[16][24];
    for (int i = t; i < 256; i += 32) tile[i / 16][i % 16] = b[i];
    __syncthreads();
    fragment<matrix_a, 16, 16, 16, {name}, {order}_major> left;
    fragment<matrix_b, 16, 16, 16, {name}, {order}_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    load_matrix_sync(left, ({name}*)a, 16);
    load_matrix_sync(right, ({name}*)tile, 24);
    load_matrix_sync(sum, c, 16, mem_{order}_major);
    mma_sync(sum, left, right, sum);
    store_matrix_sync(c, sum, 16, mem_{order}_major);"""
    before = "#include <cuda_bf16.h>\n#include <mma.h>\n"
    counts = run_cuda(body, before=before, threads=32, a=a.astype(dtype).view("u2"), b=b.astype(dtype).view("u2"), c=c)
    np.testing.assert_array_equal(c, wanted)
    assert (counts.total.tensor_instructions, counts.total.flops) == (1, 2 * 16**3)
