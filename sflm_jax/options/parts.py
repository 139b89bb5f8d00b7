"""Registries of the parts that a user can replace: method, sampler, backbone, schedule and task.

A part is a frozen dataclass, and each of its fields is a setting. The method registered as "mine"
gets the keys `method.mine.FIELD`.
"""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

from sflm_jax.errors import UserError
from sflm_jax.options import parsing

T = TypeVar("T")

INHERITED = "<inherited>"
"""In a config, the value of a subclass's option that follows its parent's."""

Unused = dict[str, str]
"""For each setting that has no effect, the reason."""


def option(default: Any, key: str) -> Any:
    """A field that is set by `key`, in place of GROUP.NAME.FIELD."""
    return dataclasses.field(default=default, metadata={"key": key})


@dataclasses.dataclass(frozen=True)
class Choice(Generic[T]):
    """A registered class with checked values for its options."""

    name: str
    cls: type[T]
    options: dict[str, Any]  # By field.
    values: dict[str, Any]  # By key, with the key that names the class.

    def make(self, **context: Any) -> T:
        return self.cls(**self.options, **context)


class Registry(dict[str, type[T]]):
    """The classes of one kind of part, by name."""

    def __init__(
        self, kind: str, key: str, base: type[T], default: str | None, context: Collection[str] = ()
    ) -> None:
        """`key` chooses a class. The fields in `context` are passed by the caller, not the user."""
        self.kind, self.key, self.base, self.default = kind, key, base, default
        self.group, self._context = key.partition(".")[0], context
        # Running a file or a notebook cell again replaces a class, whose subclasses remain.
        self._replaced: dict[type, str] = {}

    def register(self, name: str, cls: type[T]) -> None:
        """Lets configs and flags choose the class by this name."""
        if not (isinstance(cls, type) and issubclass(cls, self.base)):
            raise UserError(f"The {self.kind} {name!r} must be a subclass of {self.base.__name__}.")
        if not name or "." in name:
            raise UserError(f"{name!r} cannot name a {self.kind}. Use a name without dots.")
        for ancestor in reversed(cls.__mro__):
            if issubclass(ancestor, self.base) and "__dataclass_fields__" not in vars(ancestor):
                dataclasses.dataclass(frozen=True, kw_only=True)(ancestor)
        parents = [ancestor for ancestor in cls.__mro__[1:] if issubclass(ancestor, self.base)]
        for field in self._fields(cls).values():
            if not isinstance(field.default, bool | int | float | str | tuple | None):
                raise UserError(
                    f"{cls.__name__}.{field.name} is a setting, so it needs a default that is a "
                    "number, a string, a tuple or None."
                )
            if getattr(cls, field.name, field.default) != field.default:  # `__init__` would win.
                raise UserError(f"To change its default, annotate {cls.__name__}.{field.name}.")
            if any(hasattr(x, field.name) and field.name not in self._fields(x) for x in parents):
                raise UserError(f"{cls.__name__}.{field.name} hides its parent's. Rename it.")
            if isinstance(field.type, str):  # Under `from __future__ import annotations`.
                field.type = eval(field.type, vars(sys.modules[cls.__module__]))
        if name in self:
            self._replaced[self[name]] = name
        self[name] = cls

    def __missing__(self, name: str) -> type[T]:
        raise UserError(
            f"There is no {self.kind} {name!r}; choose from {', '.join(self)}. For a {self.kind} "
            "of your own, first import the module that registers it, or pass its file as --config."
        )

    def option_keys(self, name: str) -> dict[str, str]:
        """The key of each option of a class, by field."""
        fields = self._fields(self[name]).values()
        return {f.name: f.metadata.get("key", f"{self.group}.{name}.{f.name}") for f in fields}

    def defaults(self) -> dict[str, Any]:
        """Every key of every class."""
        values = {key: x for name in self for key, x in self.choose({}, name).values.items()}
        return values | dict.fromkeys(self._parent_keys(), INHERITED) | {self.key: self.default}

    def lineage(self, cls: type) -> dict[str, type]:
        """The registered classes among this one and its ancestors, nearest first, by name."""
        names = self._replaced | {known: name for name, known in reversed(self.items())}
        return {
            names[ancestor]: ancestor for ancestor in cls.__mro__ if names.get(ancestor) in self
        }

    def with_ancestors(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A saved model's values, also under the keys of the classes that its own derives from."""
        own = self.option_keys(values[self.key])
        return {
            key: values[own[field]]
            for name in self.lineage(self[values[self.key]])
            for field, key in self.option_keys(name).items()
            if field in own
        } | dict(values)

    def passed_on(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values, with each one also given to the subclasses that do not set their own."""
        given = {key: value for key, value in values.items() if not _is_inherited(value)}
        for key, parent_key in self._parent_keys().items():
            if parent_key in given:
                given.setdefault(key, given[parent_key])
        return given

    def choose(self, values: Mapping[str, Any], name: str) -> Choice[T]:
        """Options that are absent from `values` take the class's defaults."""
        keys = self.option_keys(name)
        options = {
            field: parsing.convert(spec.type, values.get(keys[field], spec.default), keys[field])
            for field, spec in self._fields(self[name]).items()
        }
        by_key = {keys[field]: value for field, value in options.items()}
        return Choice(name, self[name], options, {self.key: name} | by_key)

    def unused(self, values: Mapping[str, Any], name: str | None) -> Unused:
        """The options of the classes other than the chosen one. It checks their values too.

        An option that is off, and is so by default, needs no effect.
        """
        used = self.by_key(name, dict.fromkeys(self.option_keys(name), "")) if name else {}
        return {
            key: f"it is an option of {self.key}={other}, not of {name}"
            for other in reversed(self)
            for defaults in [self.choose({}, other).values]
            for key, value in self.choose(values, other).values.items()
            if key not in {self.key, *used} and (value or defaults[key])
        }

    def by_key(self, name: str, unused: Unused) -> Unused:
        """A class's unused fields by key, and by the keys that they inherit from."""
        keys = self.option_keys(name)
        found = {keys[field]: reason for field, reason in unused.items() if field in keys}
        for key, parent_key in reversed(self._parent_keys().items()):
            found |= {parent_key: found[key]} if key in found else {}
        return found

    def name_in(self, values: Mapping[str, Any]) -> Any:
        """The name that the values choose, or None."""
        hint = str if self.default else str | None
        return parsing.convert(hint, values.get(self.key, self.default), self.key)

    def are_related(self, one: str, other: str) -> bool:
        """Whether both classes derive from one registered class, and so can share weights."""
        return bool(self.lineage(self[one]).keys() & self.lineage(self[other]).keys())

    def _parent_keys(self) -> dict[str, str]:
        """For each inherited option's key, the same option's key in the parent. Parents first."""
        found = {}
        for name, cls in sorted(self.items(), key=lambda item: len(item[1].__mro__)):
            for parent, base in [x for x in self.lineage(cls).items() if x[0] != name][:1]:
                keys, own, theirs = self.option_keys(name), self._fields(cls), self._fields(base)
                for field, key in self.option_keys(parent).items():
                    if field in own and own[field] is theirs.get(field) and keys[field] != key:
                        found[keys[field]] = key
        return found

    def _fields(self, cls: Any) -> dict[str, dataclasses.Field]:
        return {f.name: f for f in dataclasses.fields(cls) if f.name not in self._context}


def refuse_unused(named: Collection[str], unused: Unused) -> None:
    """A setting that the user names takes effect or is refused."""
    for key in sorted(unused.keys() & {*named}):
        raise UserError(f"{key} would have no effect: {unused[key]}. Leave it out.")


def _is_inherited(value: Any) -> bool:
    return isinstance(value, str) and value == INHERITED
