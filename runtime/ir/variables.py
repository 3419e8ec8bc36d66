"""A block's variables. Most have nothing declared about them, and no object is kept for those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from opstep.runtime.ir.program import Variable


class Variables(Mapping[str, Variable]):
    def __init__(self, declared: dict[str, Variable | None]) -> None:
        self._declared = declared

    def __getitem__(self, name: str) -> Variable:
        return self._declared[name] or Variable(name)

    def __contains__(self, name: object) -> bool:
        return name in self._declared

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __repr__(self) -> str:
        return repr(dict(self))


def declarations(variables: Mapping[str, Variable]) -> Mapping[str, Variable | None]:
    """The same names, perhaps with None for those that have nothing declared. It is quick to walk and to copy."""
    return variables._declared if isinstance(variables, Variables) else variables
