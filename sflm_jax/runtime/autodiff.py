"""Lets code with a hand-written derivative work under grad, jvp, vmap and their compositions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

Function = Callable[..., Any]


def hoist(fn: Function, *args: PyTree) -> tuple[Function, list[Array]]:
    """Gives (f, captured): f(captured, *args) == fn(*args). Custom rules cannot see closures."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, tree = traced.jaxpr, jax.tree.structure(shapes)

    def explicit(captured: list[Array], *args: PyTree) -> PyTree:
        return jax.tree.unflatten(
            tree, jax.core.eval_jaxpr(jaxpr, captured, *jax.tree.leaves(args))
        )

    # Inside `shard_map`, a value from outside has the outer mesh in its type until it is copied.
    return explicit, [jnp.copy(x) if isinstance(x, jax.core.Tracer) else x for x in traced.consts]


def varies(tangents: PyTree) -> bool:
    """For a `custom_jvp` rule with symbolic zeros: whether any of these is differentiated."""
    return not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))


def jvp(fn: Function, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    """`jax.jvp` that spends nothing on the inputs whose tangents are symbolic zeros."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if varies(x)}

    def restricted(moved: dict[int, Array]) -> PyTree:
        return fn(*jax.tree.unflatten(tree, [moved.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(restricted, ({i: leaves[i] for i in moving},), (moving,))


def with_fallback(fast: Function, plain: Function) -> Function:
    """Runs `fast` for the value and the gradient, and the equal `plain` for other derivatives.

    `fast` may be a `custom_vjp` or a fused kernel, neither of which has a forward mode.
    Both take arrays and return one, and close over no traced value.
    """

    def rule(inputs: tuple, tangents: tuple) -> tuple[Array, Array]:
        value, pullback = jax.vjp(fast, *jax.lax.stop_gradient(inputs))

        def push(known: Any, tangents: tuple) -> Array:
            return jax.jvp(plain, known[0], tangents)[1]

        def pull(known: Any, cotangent: Array) -> list[Array]:
            gradients = known[1](jax.lax.stop_gradient(cotangent))
            return [
                _given(x, lambda xs, ct, i=i: jax.vjp(plain, *xs)[1](ct)[i], known[0], cotangent)
                for i, x in enumerate(gradients)
            ]

        tangent = _bind(value, push, push, pull, (inputs, pullback), tangents)
        return _given(value, plain, *inputs), tangent

    fn = jax.custom_jvp(lambda *inputs: fast(*inputs))
    fn.defjvp(rule)
    return fn


def _given(value: Array, plain: Function, *args: PyTree) -> Array:
    """`value`, which was computed elsewhere, with the derivatives of plain(*args)."""
    return _bind(value, lambda x, _: x, lambda _, args: plain(*args), None, value, args)


def _bind(like: Array, run: Function, plain: Function, pull: Any, *args: PyTree) -> Array:
    """run(a, b), differentiated and batched as plain(a, b), and transposed in b by pull(a, .)."""
    leaves, tree = jax.tree.flatten(args)

    def flat(fn: Function) -> Function:
        return lambda *leaves: fn(*jax.tree.unflatten(tree, leaves))

    def transpose(cotangent: Any, *leaves: Any) -> list[Any]:
        known, linear = jax.tree.unflatten(tree, leaves)
        pairs = zip(linear, pull(known, ad.instantiate_zeros(cotangent)), strict=True)
        gradients = [d if ad.is_undefined_primal(x) else None for x, d in pairs]
        return [None] * (len(leaves) - len(linear)) + gradients

    aval = jax.typeof(like)
    return _op.bind(*leaves, aval=aval, run=flat(run), plain=flat(plain), transpose=transpose)


def _op_jvp(primals: Any, tangents: Any, *, plain: Function, **_: Any) -> Any:
    zeros = [SymbolicZero(x.aval) if isinstance(x, ad.Zero) else x for x in tangents]
    return jvp(plain, tuple(primals), tuple(zeros))


# JAX's own `custom_jvp` and `custom_vjp` cannot both be given to one function.
_op = Primitive("with_fallback")
_op.def_impl(lambda *args, run, **_: run(*args))
_op.def_abstract_eval(lambda *_, aval, **__: aval)
mlir.register_lowering(_op, mlir.lower_fun(_op.impl, multiple_results=False))
ad.primitive_jvps[_op] = _op_jvp
ad.primitive_transposes[_op] = lambda *args, transpose, **_: transpose(*args)
batching.fancy_primitive_batchers[_op] = lambda _, args, axes, plain, **__: (
    jax.vmap(plain, tuple(axes))(*args),
    0,
)
