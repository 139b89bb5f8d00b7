"""What the code runs on: the platform, its memory, and the other hosts."""

import contextlib
import contextvars
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from sflm_jax.runtime.paths import PathLike, cache_root

_target: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)

# On a GPU, cuBLAS multiplies faster than XLA's own Triton kernels, and some of those fail to
# compile. Only an outermost function can take the option, and a TPU's compiler is spared it.
_OPTIONS = None if importlib.util.find_spec("libtpu") else {"xla_gpu_enable_triton_gemm": False}
jit = functools.partial(jax.jit, compiler_options=_OPTIONS)


def platform() -> str:
    """Which of cpu, gpu and tpu to choose dtypes, tile sizes and kernels for."""
    return _target.get() or jax.default_backend()


@contextlib.contextmanager
def targeting(name: str) -> Iterator[None]:
    """Makes those choices for another platform, to plan or lower for it without having it."""
    token = _target.set(name)
    jax.clear_caches()  # JAX's traces do not know of this setting.
    try:
        yield
    finally:
        _target.reset(token)
        jax.clear_caches()


def on_accelerator() -> bool:
    return platform() != "cpu"


def memory() -> int:
    """The bytes that one device can use."""
    if on_accelerator() and (stats := jax.local_devices()[0].memory_stats()):
        return stats["bytes_limit"]
    # Half, since the host's share (data, checkpoints on their way out) is in the same memory.
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total // 2 // jax.local_device_count()


@contextlib.contextmanager
def computing(mesh: Mesh, dtype: jnp.dtype) -> Iterator[None]:
    """Selects the mesh, and stops accelerators from rounding the products of a float32 model."""
    precision = "highest" if dtype == jnp.float32 else None
    with jax.set_mesh(mesh), jax.default_matmul_precision(precision):
        yield


def cache_compilations() -> None:
    """Keeps compiled programs on disk for the next start, unless JAX already has a place."""
    # Only the first host writes the cache. If it alone found a program there, it would skip the
    # autotuning that GPU hosts share, and the others would wait for ever.
    alone = not jax.distributed.is_initialized() or jax.process_count() == 1
    if alone and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@contextlib.contextmanager
def profiling(folder: PathLike) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host, and bury the device's events.
    with jax.profiler.trace(f"{folder}/tensorboard", profiler_options=options):
        yield
    print(f"The trace is in {folder}/tensorboard/plugins/profile", file=sys.stderr)


def is_leader() -> bool:
    """True in the one process that prints and writes logs and results."""
    return jax.process_index() == 0
