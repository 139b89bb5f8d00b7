"""What a sampler is: a first state, a step, and a last step to tokens."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
from jaxtyping import Array, Float

from sflm_jax import vocab
from sflm_jax.methods.base import Method, Noisy, Step, Tokens
from sflm_jax.nets import Net
from sflm_jax.options.parts import Registry, Unused


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """Takes the method's own steps. A subclass's fields become `sample.NAME.FIELD`."""

    needs: ClassVar[type[Method]] = Method  # It runs on this method and its subclasses.
    # These options are traced, so a new value compiles nothing. Inside the scan, 0 becomes None.
    traced: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def suits(cls, method: Method) -> bool:
        """By name, since running a method's file again makes another class."""
        return cls.needs.__name__ in (ancestor.__name__ for ancestor in type(method).__mro__)

    def times(self, method: Any, steps: int, length: int) -> Float[Array, " calls+1"]:
        return method.sampling_times(steps, length)

    def start(self, method: Any, net: Net, step: Step) -> Noisy:
        return method.start(net, step)

    def step(self, method: Any, net: Net, noisy: Noisy, step: Step) -> Noisy:
        """From `step.alpha` to `step.next_alpha`. The scan then puts the prompt back."""
        return method.step(net, noisy, step)

    def finish(self, method: Any, net: Net, noisy: Noisy, step: Step) -> Tokens:
        return method.finish(net, noisy, step)

    def decided(self, method: Any, net: Net, noisy: Noisy) -> Tokens | int:
        """The tokens that no later step changes. A sampler that revises tokens returns FREE."""
        return method.decided(net, noisy)

    def unused(self, decoding: vocab.Decoding) -> Unused:
        """The sampling keys that have no effect."""
        return {}

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        values = (getattr(self, name) for name in self.traced)
        static = tuple(item for item in vars(self).items() if item[0] not in self.traced)
        return [None if isinstance(x, int | float) and x == 0 else x for x in values], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], values: list[Any]) -> Self:
        return cls(**dict(static), **dict(zip(cls.traced, values, strict=True)))


SAMPLERS = Registry("sampler", "sample.name", Sampler, None)
