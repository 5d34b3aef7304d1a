"""PyTorch's attention kernels and FlashAttention-3, for `--rivals`. Our adapter for PyTorch is timed as they are."""

import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any

from attnkit.core.problem import MAX_SPLIT_QUERIES
from attnkit.device.arrays import Array, is_array
from attnkit.device.formats import BFLOAT16
from attnkit.lab.timing import meters
from attnkit.lab.workloads.specs import Task
from attnkit.utils.errors import UnsupportedError
from attnkit.variants import tape
from attnkit.variants.lowering import Code
from attnkit.variants.table import DeviceCopies

DEVICES = dict.fromkeys(("cudnn", "flash2", "flash3", "efficient", "flex", "sdpa"), "gpu") | {"torch": "cpu"}
IN_8_BITS = {"flash3_fp8": "gpu"}  # timed only if it is named
ADAPTERS = {"adapter.cpu": "cpu", "adapter.gpu": "gpu"}
_BACKENDS = {"cudnn": "CUDNN", "flash2": "FLASH", "efficient": "EFFICIENT", "torch": "FLASH", "sdpa": ""}
_FLASH3_MODULES = "flash_attn_interface", "fa3_fwd_interface"
_PACKING = "cu_seqlens_q", "cu_seqlens_k"
_TORCH_NAMES = {"equal": "eq", "power": "pow", "rint": "round"}
_TORCH_NAMES |= {op: f"bitwise_{op}" for op in ("left_shift", "right_shift")}


def import_first() -> None:
    """Imports torch, if it is there. After Numba's threads start it would bind to their OpenMP, up to 20x slower."""
    with contextlib.suppress(ImportError):  # `prepare` reports it
        import torch  # noqa: F401


def versions() -> dict[str, str]:
    """The versions of PyTorch, transformers and cuDNN, if they have been imported."""
    if not (torch := sys.modules.get("torch")):
        return {}
    cudnn = torch.backends.cudnn.version()
    found = {name: str(sys.modules[name].__version__) for name in ("torch", "transformers") if sys.modules.get(name)}
    return found | ({"cudnn": str(cudnn)} if cudnn else {})


def prepare(name: str, task: Task, threads: int | None) -> Callable[..., Any]:
    """The rival's call on the task's own memory. It is run once here, so that a refusal shows now."""
    torch_on((problem := task.problem).device, threads)
    aligns_ends = name in ADAPTERS or name.startswith("flash3") or (name == "flash2" and problem.is_plain)
    if not aligns_ends and (problem.causal or not problem.is_plain) and problem.q_len != problem.kv_len:
        raise UnsupportedError("it aligns the queries differently when the lengths differ")
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs = [as_tensor(x).requires_grad_(task.d_out is not None) for x in task.inputs]
            parameters = _Parameters(task)
            if name in _BACKENDS:
                call = _fused(_BACKENDS[name], task, parameters, *inputs)
            elif name == "flex":
                call = _flex(task, parameters, *inputs)
            elif name in IN_8_BITS:
                call = _flash3_fp8(task, *inputs)
            else:
                call = (_flash3 if name == "flash3" else _adapter)(task, *inputs)
            if len(parameters.learned) < len(task.wrt):
                raise UnsupportedError("it is not timed with the gradients of parameters")
            if task.d_out is not None:
                call = _backward(call(), [*inputs, *parameters.learned], as_tensor(task.d_out))
            call()
    except UnsupportedError:
        raise
    except RuntimeError as error:
        raise UnsupportedError(f"PyTorch says: {str(error).splitlines()[0]}") from error
    return call


def plain_calls(
    inputs: list[tuple[Array, ...]], device: str, ours: bool = False
) -> tuple[Callable[..., Any], list[Any]]:
    """`scaled_dot_product_attention`, and each (q, k, v) as tensors. With a fourth, `d_out`, it goes backward too.

    It is PyTorch's function, or our adapter's.
    """
    torch, backward = torch_on(device), len(inputs[0]) == 4
    source = importlib.import_module("attnkit.interop.torch") if ours else torch.nn.functional
    attend, grad = source.scaled_dot_product_attention, torch.autograd.grad
    tensors = [
        (*(as_tensor(x).requires_grad_(backward) for x in each[:3]), *map(as_tensor, each[3:])) for each in inputs
    ]
    return (lambda q, k, v, d_out: grad(attend(q, k, v), (q, k, v), d_out)) if backward else attend, tensors


def torch_on(device: str, threads: int | None = None) -> Any:
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError(f"it needs your own install of PyTorch ({error})") from error
    if device == "gpu" and not torch.cuda.is_available():
        raise UnsupportedError("this build of PyTorch has no GPU support")
    torch.set_num_threads(meters.cpu_threads(threads))
    return torch


def as_tensor(array: Array) -> Any:
    import torch

    if array.dtype == BFLOAT16:  # NumPy cannot export it
        return torch.from_dlpack(array.view("int16")).view(torch.bfloat16)
    return torch.from_dlpack(array)


def _backward(out: Any, inputs: list[Any], usual: Any) -> Callable[..., Any]:
    import torch

    return lambda d_out=None: torch.autograd.grad(out, inputs, usual if d_out is None else as_tensor(d_out), True)[:3]


class _Parameters:
    """Makes tensors of a task's bias, mask and tables, and lists those whose gradients are wanted."""

    def __init__(self, task: Task) -> None:
        self._wanted = [task.operands.bias if key == "bias" else key.copies for key in task.wrt]
        self._gpu_id, self.learned = task.problem.gpu_id, list[Any]()

    def tensor(self, array: Array | DeviceCopies) -> Any:
        found = as_tensor(array.on(self._gpu_id) if isinstance(array, DeviceCopies) else array)
        if any(array is each for each in self._wanted):
            self.learned.append(found.requires_grad_())
        return found


def _adapter(task: Task, q: Any, k: Any, v: Any) -> Callable[..., Any]:
    from attnkit.interop.torch import attention

    options = {name: as_tensor(x) if is_array(x) else x for name, x in task.options.items()}
    return functools.partial(attention, q, k, v, **options)


def _fused(backend: str, task: Task, parameters: _Parameters, q: Any, k: Any, v: Any) -> Callable[..., Any]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.bias import causal_lower_right

    problem = task.problem
    if not backend and task.call.layout == "blhd":
        raise UnsupportedError("it is timed only in the bhld layout")
    per_pair = [x for x in (task.operands.bias, task.operands.mask) if x is not None]
    others = task.options.keys() - {"causal", "bias", "mask", "dropout", "seed", "deterministic", "layout"}
    if others or len(per_pair) > (0 if task.problem.causal else 1):
        raise UnsupportedError("it takes only dropout and one of causal, a bias and a mask")
    options = {
        "is_causal": task.problem.causal,
        "enable_gqa": task.problem.group > 1,
        "dropout_p": task.options.get("dropout", 0.0),
        "attn_mask": parameters.tensor(per_pair[0]) if per_pair else None,
    }
    if problem.causal and problem.q_len != problem.kv_len:
        options |= {"is_causal": False, "attn_mask": causal_lower_right(problem.q_len, problem.kv_len)}
    attend = torch.nn.functional.scaled_dot_product_attention
    if not backend:  # PyTorch chooses. Entering `sdpa_kernel` would take longer than a tiny call does.
        return functools.partial(attend, q, k, v, **options)
    if problem.device == "cpu" and problem.q_len == 1 and problem.dim != problem.v_dim and not per_pair:
        # Its fused kernel refuses these dims, and the other would copy k for each head. So the heads become queries.
        rows = q.reshape(problem.batch, problem.kv_heads, problem.group, problem.dim)
        return lambda: attend(rows, k, v).reshape(task.call.out_shape)
    chosen, is_blhd = getattr(SDPBackend, f"{backend}_ATTENTION"), task.call.layout == "blhd"
    if is_blhd:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def call() -> Any:
        with sdpa_kernel(chosen):
            out = attend(q, k, v, **options)
        return out.transpose(1, 2) if is_blhd else out

    return call


def _flash3(task: Task, q: Any, k: Any, v: Any, **descales: Any) -> Callable[..., Any]:
    """From the official package, or else from `fa3-fwd`, a build of its forward kernels. It takes the blhd layout."""
    if not (found := [name for name in _FLASH3_MODULES if importlib.util.find_spec(name)]):
        raise UnsupportedError(f"it needs your own install of FlashAttention-3 ({' or '.join(_FLASH3_MODULES)})")
    if task.options.keys() - {"causal", "softcap", "window", "deterministic", "layout", *_PACKING}:
        raise UnsupportedError("it is timed only with causal, softcap, a window and packed sequences")
    if task.d_out is not None and found[0] != _FLASH3_MODULES[0]:
        raise UnsupportedError("this build has no backward pass")
    flash3, problem, is_blhd = importlib.import_module(found[0]), task.problem, task.call.layout == "blhd"
    options = {"softmax_scale": problem.scale, "causal": problem.causal, "softcap": task.options.get("softcap", 0.0)}
    options["window_size"] = tuple(-1 if side is None else side for side in task.call.options.window)
    options |= descales
    if problem.packed:
        starts = [as_tensor(task.options[name]).int() for name in _PACKING]
        packing = *starts, *(int(each.diff().max()) for each in starts)
        q, k, v = [x if is_blhd else x.transpose(0, 1) for x in (q, k, v)]
        attend_packed = functools.partial(flash3.flash_attn_varlen_func, q, k, v, *packing, **options)
        return attend_packed if is_blhd else lambda: attend_packed().transpose(0, 1)
    q, k, v = [x if is_blhd else x.transpose(1, 2) for x in (q, k, v)]
    if problem.dim > problem.v_dim and k.data_ptr() == v.data_ptr():  # latent: `qv` meets v, and q the rest of k
        q, options["qv"], k = q[..., problem.v_dim :], q[..., : problem.v_dim], k[..., problem.v_dim :]
    should_split_keys = problem.few_queries or problem.q_len <= MAX_SPLIT_QUERIES < problem.kv_len
    attend = flash3.flash_attn_with_kvcache if should_split_keys else flash3.flash_attn_func
    return lambda: attend(q, k, v, **options) if is_blhd else attend(q, k, v, **options).transpose(1, 2)


def _flash3_fp8(task: Task, *inputs: Any) -> Callable[..., Any]:
    """Its inputs are quantized here, outside the timing, with a scale for each key head. It takes no finer ones."""
    import torch

    if task.d_out is not None or task.problem.packed or task.call.layout == "blhd" or task.problem.dtype.itemsize > 2:
        raise UnsupportedError("it is timed only going forward, on 16-bit arrays in the bhld layout")
    by_key_head = [x.float().reshape(len(x), task.problem.kv_heads, -1) for x in inputs]
    scales = [x.abs().amax(-1).clamp_min(1e-30) / torch.finfo(torch.float8_e4m3fn).max for x in by_key_head]
    codes = [
        (x / scale[..., None]).to(torch.float8_e4m3fn).view(given.shape)
        for x, scale, given in zip(by_key_head, scales, inputs, strict=True)
    ]
    return _flash3(task, *codes, **{f"{name}_descale": scale for name, scale in zip("qkv", scales, strict=True)})


def _flex(task: Task, parameters: _Parameters, q: Any, k: Any, v: Any) -> Callable[..., Any]:
    """FlexAttention on the trace of the same options. Its block mask is built here, outside the timing."""
    import torch
    from torch._functorch import config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    problem, variant = task.problem, task.problem.variant
    taken = {"causal", "deterministic", "window", "softcap", "alibi_slopes", "score_mod", "mask_mod", "bias"}
    is_block_sparse = problem.index_block == (128, 128) and not (variant or problem.causal or problem.ragged)
    if not is_block_sparse and (variant is None or task.options.keys() - taken):
        raise UnsupportedError(
            "it is timed only on functions, windows, softcap, ALiBi and a bias, or blocks of 128 x 128"
        )
    score, visible = (variant.hooks.score, variant.hooks.visible) if variant else (None, None)
    score_mod = score and _torch_function(score, "score, b, h, q_pos, kv_pos", task, parameters)
    block_mask = _listed_blocks(task) if is_block_sparse else None
    if visible or problem.causal:
        mask_mod = _torch_function(visible, "b, h, q_pos, kv_pos", task, parameters, problem.causal)
        used = {instruction.op for instruction in visible.instructions} if visible else set()
        batch, heads = problem.batch if "b" in used else None, problem.heads if "h" in used else None
        block_mask = create_block_mask(mask_mod, batch, heads, problem.q_len, problem.kv_len, device="cuda")
    torch.compiler.reset()  # or after a few variants it would stop compiling them
    config.donated_buffer = False  # or its backward pass could run only once
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, score_mod=score_mod, block_mask=block_mask, enable_gqa=problem.group > 1)


def _listed_blocks(task: Task) -> Any:
    """`indices` as a BlockMask at its fastest: with full blocks only, in order."""
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    problem, entries = task.problem, as_tensor(task.operands.indices).long().cuda()
    entries = entries.repeat_interleave(problem.heads // problem.index_heads, 1)
    blocks = -(-problem.kv_len // 128)
    listed = entries.new_zeros((*entries.shape[:3], blocks + 1)).scatter_(-1, entries % (blocks + 1), 1)[..., :blocks]
    counts, order = listed.sum(-1).int(), listed.argsort(dim=-1, descending=True, stable=True).int()
    lengths = problem.q_len, problem.kv_len
    return BlockMask.from_kv_blocks(torch.zeros_like(counts), order.clone(), counts, order, seq_lengths=lengths)


def _torch_function(
    code: Code | None, signature: str, task: Task, parameters: _Parameters, causal: bool = False
) -> Any:
    """A traced function, written out as a user would write it for PyTorch, with its numbers as constants."""
    import torch

    names: dict[str, Any] = {"torch": torch}
    by_word = tape.by_word(task.operands.arguments)
    lines, result = [f"def function({signature}):"], "True"
    for i, (op, kind, operands, detail) in enumerate(code.instructions if code else ()):
        x = [f"t{operand}" for operand in operands]
        if op in ("constant", "number"):
            names[f"number{i}"] = detail if op == "constant" else by_word[detail]
            value = f"torch.full_like(q_pos, number{i}, dtype=torch.{kind})"
        elif op == "load":
            names[f"array{i}"] = parameters.tensor(by_word[detail])
            value = f"array{i}[{x[0]}]"
        elif op == "bias":
            names["bias"] = bias = parameters.tensor(task.operands.bias)
            axes = zip(("b", "h", "q_pos", "kv_pos"), bias.shape, strict=True)
            value = f"bias[{', '.join(name if size > 1 else '0' for name, size in axes)}].to(torch.{kind})"
        elif op == "cast":
            value = f"{x[0]}.to(torch.{kind})"
        else:
            value = f"torch.{_TORCH_NAMES.get(op, op)}({', '.join(x)})" if x else op
        lines.append(f"    t{i} = {value}")
    if code:
        result = f"t{code.results[0]}"
    if causal:
        result = f"{result} & (kv_pos <= q_pos)" if code else "kv_pos <= q_pos"
    exec("\n".join([*lines, f"    return {result}"]), names)
    return names["function"]
