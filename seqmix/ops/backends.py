"""Which implementation serves a call, and the precision that the PyTorch ones work in."""

import contextlib
import importlib.util
import os
import warnings

import torch

BACKENDS = ("auto", "triton", "torch", "reference")

# The largest K or V that each op's kernels cover.
HEAD_LIMITS = {"path_attention": 256, "attention": 256, "delta_rule": 256, "linear_attention": 256}
# The convolution and the norm keep a whole head in one program's registers.
_FUSED_LIMIT = 4096

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_warned: set[str] = set()


def check_backend(backend: str) -> None:
    """Raise unless ``backend`` is one of the names that the ops accept."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")


def resolve_backend(backend: str, op: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """Name the backend that runs ``op``: ``"triton"``, ``"torch"`` or ``"reference"``.

    ``op`` is a key of ``HEAD_LIMITS``, ``dtype`` is that of q, k and v, and ``head_size`` is the larger of
    K and V. ``"auto"`` warns, once for each reason, when CUDA tensors have to take the slow path;
    ``"triton"`` raises instead.
    """
    check_backend(backend)
    if backend in ("torch", "reference"):
        return backend
    if backend == "auto" and device.type != "cuda":
        return "torch"
    obstacle = _kernel_obstacle(device, dtype, head_size, HEAD_LIMITS[op])
    if obstacle is None:
        return "triton"
    if backend == "triton":
        raise ValueError(f"backend='triton' cannot run this {op}: {obstacle}. Use backend='auto' or 'torch'.")
    # A warning cannot be traced, so compiled code falls back silently.
    if not torch.compiler.is_compiling() and obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(f"{op} is using the slower torch backend: {obstacle}", stacklevel=5)
    return "torch"


def resolve_backend_for(backend: str, op: str, k: torch.Tensor, v: torch.Tensor) -> str:
    """``resolve_backend`` for a call with these keys and values."""
    return resolve_backend(backend, op, k.device, k.dtype, max(k.shape[-1], v.shape[-1]))


def may_fuse(backend: str, x: torch.Tensor) -> bool:
    """Whether a layer's convolution or norm runs on a kernel. If not, its main op is the one to say why."""
    check_backend(backend)
    wanted = backend == "triton" or (backend == "auto" and x.is_cuda)
    return wanted and x.numel() > 0 and _kernel_obstacle(x.device, x.dtype, x.shape[-1], _FUSED_LIMIT) is None


def _kernel_obstacle(device: torch.device, dtype: torch.dtype, head_size: int, limit: int) -> str | None:
    """Why the kernels cannot serve this call, or None if they can."""
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"the kernels take bfloat16, float16 or float32, got {dtype}"
    if head_size > limit:
        return f"the kernels cover head sizes up to {limit}, got {head_size}"
    if not _HAS_TRITON:
        return "triton is not installed"
    if device.type == "cuda":
        if torch.version.hip is not None:
            return "the kernels need an NVIDIA GPU"
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:
            return f"the kernels need compute capability 8.0 or later, got {gpu.major}.{gpu.minor}"
    elif device.type != "cpu" or os.environ.get("TRITON_INTERPRET") != "1":
        return f"the kernels need CUDA tensors, or CPU tensors and TRITON_INTERPRET=1, got {device.type}"
    elif dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    return None


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of states and of all PyTorch arithmetic: float64 for float64 input, else float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Keep an enclosing autocast region from rounding products to 16 bits."""
    if device.type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make ``device`` the current one, which is where Triton launches."""
    elsewhere = device.type == "cuda" and device.index not in (None, torch.cuda.current_device())
    return torch.cuda.device(device) if elsewhere else contextlib.nullcontext()
