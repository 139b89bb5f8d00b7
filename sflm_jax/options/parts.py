"""Registries of the parts that a user can replace: method, sampler, backbone, schedule and task.

A part is a frozen dataclass, and each of its fields is a setting. The method registered as "mine"
gets the keys `method.mine.FIELD`.
"""

import dataclasses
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

    def register(self, name: str, cls: type[T]) -> None:
        """Lets configs and flags choose the class by this name."""
        if not (isinstance(cls, type) and issubclass(cls, self.base)):
            raise UserError(f"The {self.kind} {name!r} must be a subclass of {self.base.__name__}.")
        if not name or "." in name:
            raise UserError(f"{name!r} cannot name a {self.kind}. Use a name without dots.")
        for ancestor in reversed(cls.__mro__):
            if issubclass(ancestor, self.base) and "__dataclass_fields__" not in vars(ancestor):
                dataclasses.dataclass(frozen=True, kw_only=True)(ancestor)
        for field in self._fields(cls).values():
            if not isinstance(field.default, bool | int | float | str | tuple | None):
                raise UserError(
                    f"{cls.__name__}.{field.name} is a setting, so it needs a default that is a "
                    "number, a string, a tuple or None."
                )
            if getattr(cls, field.name, field.default) != field.default:  # `__init__` would win.
                raise UserError(f"To change its default, annotate {cls.__name__}.{field.name}.")
        self[name] = cls

    def __missing__(self, name: str) -> type[T]:
        raise UserError(
            f"There is no {self.kind} {name!r}; choose from {', '.join(self)}. For a {self.kind} "
            "of your own, first import the module that registers it, or pass its file as --config."
        )

    def option_keys(self, name: str) -> dict[str, str]:
        """The key of each option of a class, by field."""
        # A subclass that changes an option's default keeps its key.
        fixed = {
            field.name: field.metadata["key"]
            for ancestor in self[name].__mro__
            for field in vars(ancestor).get("__dataclass_fields__", {}).values()
            if "key" in field.metadata
        }
        fields = self._fields(self[name])
        return {field: fixed.get(field, f"{self.group}.{name}.{field}") for field in fields}

    def defaults(self) -> dict[str, Any]:
        """Every key of every class. Where classes disagree on a default, it is left to each."""
        values: dict[str, Any] = {self.key: self.default}
        for name, cls in self.items():
            for field, key in self.option_keys(name).items():
                default = self._fields(cls)[field].default
                if values.setdefault(key, default) != default:
                    values[key] = INHERITED
        return values | dict.fromkeys(self._parent_keys(), INHERITED)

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
        return any(issubclass(self[one], c) and issubclass(self[other], c) for c in self.values())

    def _parent_keys(self) -> dict[str, str]:
        """For each inherited option's key, the same option's key in the parent. Parents first."""
        names, found = {cls: name for name, cls in self.items()}, {}
        for name, cls in sorted(self.items(), key=lambda item: len(item[1].__mro__)):
            if parent := next((names[c] for c in cls.__mro__[1:] if c in names), None):
                keys, own, theirs = self.option_keys(name), *map(self._fields, (cls, self[parent]))
                for field, key in self.option_keys(parent).items():
                    if keys[field] != key and own[field].default == theirs[field].default:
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
