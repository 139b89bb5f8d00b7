"""What the code runs on: the devices, their memory, and the other hosts."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh, use_abstract_mesh

from sflm_jax.runtime import platforms
from sflm_jax.runtime.paths import PathLike, cache_root


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit` with the platform's compiler options, which only an outermost call can take."""
    if fn is None:
        return functools.partial(jit, **options)
    nested = jax.jit(fn, **options)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_tracing():
            args, kwargs = jax.tree.map(_name_devices, (args, kwargs))
        if _is_tracing() or not (extra := platforms.current().compiler_options):
            return nested(*args, **kwargs)
        return jax.jit(fn, compiler_options=extra, **options)(*args, **kwargs)  # JAX caches it.

    call._cache_size = nested._cache_size  # type: ignore[attr-defined]
    return call


def _name_devices(x: Any) -> Any:
    """An outer `jit` that only closes over sharded weights would compile for one device."""
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    if concrete and len(x.sharding.device_set) > 1:
        return jax.lax.with_sharding_constraint(x, x.sharding)
    return x


def _is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad`, `vmap` or another transformation."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


def memory() -> int:
    """The bytes that one device can use."""
    if stats := jax.local_devices()[0].memory_stats():  # A CPU has none.
        return stats["bytes_limit"]
    # Half, since the host's share (data, checkpoints on their way out) is in the same memory.
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total // 2 // jax.local_device_count()


@contextlib.contextmanager
def computing(mesh: Mesh, dtype: jnp.dtype) -> Iterator[None]:
    """Selects the mesh, and stops accelerators from rounding the products of a float32 model."""
    precision = "highest" if dtype == jnp.float32 else None
    select = use_abstract_mesh(mesh.abstract_mesh) if _is_tracing() else jax.set_mesh(mesh)
    with select, jax.default_matmul_precision(precision):
        yield


def cache_compilations() -> None:
    """Keeps compiled programs on disk for the next start, unless JAX already has a cache folder."""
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
