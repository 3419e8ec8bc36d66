"""Watching NaN and infinities spread through a run: where each starts, where it ends, and what it does there.

Beside an infinity that overflow made goes its shadow, the number that it would have been. An op that makes finite
numbers of it is run in float64 on both. If the results differ, the op has hidden the overflow, not absorbed it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opstep.analysis.diagnose.health import FLOAT16_LIMIT, Health, pinned_health
from opstep.analysis.diagnose.meaning import meaning, operands_of
from opstep.analysis.diagnose.sums import largest_sum
from opstep.analysis.elements import Element, arrays, first_element, is_inf, is_nan, mapped, non_finite
from opstep.history.cache import ValueCache
from opstep.recording.record import Record
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, wrap

Test: TypeAlias = Callable[[HostArray], HostArray]
"""Marks some elements of an array, such as its NaN."""

_BUDGET = 256 << 20
"""In bytes, for the shadows and again for the damage."""

_DAMAGE_OVERHEAD = 1000
"""The bytes that one `Damage` takes beside its tensors, so that a long loop of small ones meets the budget too."""
_MAX_ORIGINS = 8
"""A value remembers only its earliest origins, which keeps the work for each step bounded."""
_HUGE = 1e16
"""From about here, a sum of squares can overflow float32."""
_RUINED_NORM = 0.1
"""A norm that overflows inside gives zeros. Rounding never moves it by this share of its greatest element."""
_PROBES = (1, 1e4, -1e4, 0)
"""What is tried in place of NaN. A small number comes first, since it may go on to set the size of a tensor."""
_NEARLY_INFINITE_FLOAT16, _NEARLY_INFINITE = 6e4, 1e30
"""What is tried in place of an infinity: close to the end of the range, with room for a little arithmetic."""


@dataclass(eq=False)
class Damage:
    """Finite results that a NaN or an overflow decided, and what they might have been."""

    step: Step
    slot: int
    actual: Tensor
    other: Tensor
    mask: HostArray | None
    """Where the two differ, or None if their shapes do."""

    @property
    def ref(self) -> Ref:
        return self.step.outputs[self.slot]


@dataclass(eq=False)
class Origin:
    """Where NaN or infinities first appear. An op in a loop has one for all its iterations."""

    kind: str
    """One of "overflow", "nan", "inf" and, for a constant or an edit, "given"."""
    op: Op
    position: int
    element: Element
    path: dict[str, Op] = field(default_factory=dict)
    end: Op | None = None
    """The first op that read them and wrote none."""
    needs_size: bool = False
    """That op's result would differ for any finite number, however large, and there is no shadow to say which."""
    damage: list[Damage] = field(default_factory=list)
    unchecked: bool = False
    """Some of what became of them could not be examined."""


@dataclass(frozen=True, slots=True)
class Taint:
    """Where the NaN and the infinities of one value may have come from."""

    nans: tuple[Origin, ...]
    infs: tuple[Origin, ...]


class Spread:
    """Is shown each step of a run in turn, and gathers the origins."""

    def __init__(self) -> None:
        self.origins: dict[tuple[str, str], Origin] = {}
        self.taints: dict[int, Taint] = {}
        """By key, for each value that is not finite."""
        self._large: dict[int, float] = {}
        """By key, the peak of each value that float16 cannot hold."""
        self._shadows = ValueCache()
        self._damage_bytes = 0

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        if self._large or any(healths):
            self._see(record, healths)
        if self._may_overflow_inside(record):
            self._inside_norm(record)

    def _see(self, record: Record, healths: Sequence[Health | None]) -> None:
        """Note the step's large values, and follow it if it reads or writes one that is not finite."""
        step = record.step
        self._large.update((ref.key, found.peak) for ref, found in zip(step.outputs, healths, strict=True) if found)
        if (
            any(found and (found.nan or found.inf) for found in healths)
            or any(ref.key in self.taints for ref in step.inputs)
            or (step.setup.precision is not None and any(ref.key in self._large for ref in step.inputs))
        ):
            with np.errstate(all="ignore"):
                self._follow(record, healths)

    def _may_overflow_inside(self, record: Record) -> bool:
        """Whether the op is a norm whose sum of squares is beyond the type that its kernel may keep it in."""
        step = record.step
        if self._large and any(self._large.get(ref.key, 0) > _HUGE for ref in step.inputs):
            return meaning(step).normalizes
        # The NumPy kernels keep their sums in float32.
        if isinstance(step.setup.backend, NumpyBackend) or not step.outputs or step.outputs[0].dtype != np.float16:
            return False
        return meaning(step).normalizes and largest_sum(record) >= FLOAT16_LIMIT

    @np.errstate(all="ignore")
    def _inside_norm(self, record: Record) -> None:
        """A norm that is one op squares its input and divides by the result, so its infinity never shows."""
        data, actual = operands_of(record.step).input("data"), record.outputs[0]
        if data is None or data.key in self.taints or not isinstance(actual, Tensor):
            return
        if (exact := record.in_float64(record.operands)) is None:
            return
        true = np.asarray(exact[0])
        wrong = np.abs(actual.numpy().astype(np.float64) - true) > _RUINED_NORM * np.abs(true).max()
        if element := first_element(record.step.outputs[0], [wrong & ~non_finite(actual.numpy())]):
            self._compare(self._origin("overflow", record, element), record, 0, actual.numpy(), true)

    def _follow(self, record: Record, healths: Sequence[Health | None]) -> None:
        step, op = record.step, record.op
        nans, infs, truths = self._incoming(record)
        if any(found and found.inf for found in healths) or truths is not None:
            infs = _merged([*infs, *self._overflows(record, truths, infs)])
        for ref, value, found in zip(step.outputs, record.outputs, healths, strict=True):
            if found and found.nan and not nans:
                nans = self._born("nan", record, ref, value, is_nan)
            if found and found.inf and not infs:
                infs = self._born("inf", record, ref, value, is_inf)
            if found and (found.nan or found.inf):
                self.taints[ref.key] = Taint(nans if found.nan else (), infs if found.inf else ())
        semantics = meaning(step)
        # Asking whether a number is NaN, or how many there are, is no way of being misled by it.
        if semantics.tests_finite or semantics.measures or not any(ref.name for ref in step.outputs):
            return
        for origin in (*nans, *infs):
            origin.path.setdefault(op.name, op)
        if step.opener is not None:
            return
        if nans and not any(found and found.nan for found in healths):
            self._end(record, nans, is_nan)
        elif nans and (exact := [slot for slot, ref in enumerate(step.outputs) if _is_exact(ref)]):
            self._probe(record, nans[0], is_nan, exact)  # Such as the indices beside the values of a top-k.
        if infs and not any(found and (found.inf or found.nan) for found in healths):
            garbled = semantics.casts and step.outputs[0].dtype in INTS  # An infinity becomes an arbitrary integer.
            fresh = [origin for origin in infs if origin.end is None]
            self._end(record, infs, is_inf if garbled else None)
            if fresh and truths is None and not _saturates(record):
                for origin in fresh:
                    origin.needs_size = True

    def _incoming(self, record: Record) -> tuple[tuple[Origin, ...], tuple[Origin, ...], list[Value] | None]:
        """The origins of the inputs' NaN and infinities and, if any input has overflowed, the inputs without that."""
        nans: list[Origin] = []
        infs: list[Origin] = []
        truths, overflowed = list(record.unrounded), False
        for position, ref in enumerate(record.step.inputs):
            given, seen = record.unrounded[position], record.operands[position]
            if taint := self.taints.get(ref.key):
                nans += taint.nans
                infs += taint.infs
            elif ref.key < 0 and (found := pinned_health(ref)):
                if found.nan:
                    nans += self._born("given", record, ref, given, is_nan)
                if found.inf:
                    infs += self._born("given", record, ref, given, is_inf)
            if ref.key in self._shadows:
                truths[position], overflowed = self._shadows[ref.key], True
            if seen is not given and (ref.key in self._large or (ref.key < 0 and pinned_health(ref))):
                lost = [is_inf(a) & ~non_finite(b) for a, b in zip(arrays(seen), arrays(given), strict=True)]
                if element := first_element(ref, lost):
                    infs.append(self._origin("overflow", record, element))
                    overflowed = True
        return _merged(nans), _merged(infs), truths if overflowed else None

    def _overflows(self, record: Record, truths: list[Value] | None, infs: Sequence[Origin]) -> list[Origin]:
        """Give the step's infinities their shadows, and note what the shadows of its inputs would have changed."""
        if meaning(record.step).fills or all(is_nan(array).all() for array in _all(record.outputs)):
            return []
        plain = record.in_float64(record.operands)
        exact = plain if truths is None else record.in_float64(truths)
        blamed = next((origin for origin in infs if origin.kind == "overflow"), None)
        if plain is None or exact is None:
            if blamed is not None:
                blamed.unchecked = True
            return []
        born = []
        for slot, (ref, value) in enumerate(zip(record.step.outputs, record.outputs, strict=True)):
            actual, wide, true = arrays(value), arrays(plain[slot]), arrays(exact[slot])
            if not ref.name or [x.shape for x in actual] != [x.shape for x in wide]:
                continue
            if element := first_element(ref, [is_inf(a) & ~non_finite(w) for a, w in zip(actual, wide, strict=True)]):
                born.append(self._origin("overflow", record, element))
            same_shapes = [x.shape for x in actual] == [x.shape for x in true]
            if same_shapes and any((is_inf(a) & ~non_finite(t)).any() for a, t in zip(actual, true, strict=True)):
                self._keep_shadow(ref, value, true)
            if blamed is not None and truths is not None and isinstance(value, Tensor):
                self._compare(blamed, record, slot, wide[0], true[0])
        return born

    def _keep_shadow(self, ref: Ref, value: Value, true: list[HostArray]) -> None:
        def shadow(item: int, x: HostArray) -> HostArray:
            return np.where(is_inf(x), true[item], x.astype(true[item].dtype))

        self._shadows.shrink_to(_BUDGET)
        self._shadows.put(ref, mapped(value, shadow), repeatable=True)

    def _end(self, record: Record, origins: Sequence[Origin], probed: Test | None) -> None:
        """The op discards what it read, unless other numbers in their place give another result."""
        for origin in origins:
            origin.end = origin.end or record.op
        if probed is not None:
            self._probe(record, origins[0], probed, range(len(record.outputs)))

    def _probe(self, record: Record, origin: Origin, probed: Test, slots: Sequence[int]) -> None:
        """Run the op on other numbers in place of the probed ones, until one of these outputs comes out otherwise."""
        inputs = record.step.inputs
        if len(inputs) == 2 and inputs[0] is inputs[1]:  # x == x is a test for NaN.
            return
        has_run = False
        for operands in _probes(record, probed):
            if (others := record.again(operands)) is None:
                continue
            has_run = True
            pairs = [(slot, record.outputs[slot], others[slot]) for slot in slots]
            tensors = [(slot, a, b) for slot, a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor)]
            differing = [slot for slot, a, b in tensors if self._compare(origin, record, slot, a.numpy(), b.numpy())]
            if differing:
                return
        origin.unchecked = origin.unchecked or not has_run

    def _compare(self, origin: Origin, record: Record, slot: int, first: HostArray, second: HostArray) -> bool:
        """Note where two results of an op differ, in its output's own type."""
        actual = record.outputs[slot]
        assert isinstance(actual, Tensor)
        mask = None
        if first.shape == second.shape:
            differ = first.astype(actual.dtype) != second.astype(actual.dtype)
            mask = np.asarray(differ & ~non_finite(actual.numpy()) & ~is_nan(second))
            if not mask.any():
                return False
        self._damage_bytes += actual.nbytes + second.nbytes + _DAMAGE_OVERHEAD
        if self._damage_bytes > _BUDGET and origin.damage:
            origin.unchecked = True
        else:
            origin.damage.append(Damage(record.step, slot, actual, wrap(second), mask))
        return True

    def _born(self, kind: str, record: Record, ref: Ref, value: Value, test: Test) -> tuple[Origin, ...]:
        element = first_element(ref, [test(array) for array in arrays(value)])
        return () if element is None else (self._origin(kind, record, element),)

    def _origin(self, kind: str, record: Record, element: Element) -> Origin:
        key = kind, element.ref.name if kind == "given" else record.op.name
        return self.origins.setdefault(key, Origin(kind, record.op, record.step.position, element))


def _is_exact(ref: Ref) -> bool:
    return ref.dtype is not None and ref.dtype not in FLOATS


def _probes(record: Record, probed: Test) -> Iterator[list[Value]]:
    """The op's operands, again and again, each time with other numbers in place of the probed ones."""
    fillers: list[Callable[[HostArray], Any]] = [partial(np.full_like, fill_value=number) for number in _PROBES]
    semantics = meaning(record.step)
    if semantics.decides or semantics.quantizes:
        # Equal numbers tie, and a tie goes to the first as a row of NaN does. A threshold may be of any size.
        fillers += [_rising, lambda like: -_rising(like)]
        fillers += [partial(np.full_like, fill_value=end) for end in (np.inf, -np.inf)]
    if semantics.decides and semantics.elementwise:
        # Only the other operand's own number makes two operands equal.
        others = (array[~probed(array)] for array in _all(record.operands))
        fillers += [partial(np.full_like, fill_value=other[0]) for other in others if other.size]
    for filler in fillers:

        def replaced(item: int, array: HostArray, filler: Callable[[HostArray], Any] = filler) -> HostArray:
            return np.where(mask, filler(array), array) if (mask := probed(array)).any() else array

        yield [mapped(value, replaced) for value in record.operands]


def _rising(like: HostArray) -> HostArray:
    """Numbers that rise along every axis, and stay small enough for any float type to tell the first two apart."""
    return np.asarray(np.log1p(np.indices(like.shape).sum(0))).astype(like.dtype)


def _saturates(record: Record) -> bool:
    """Whether the op gives the same for very large numbers as for infinities, as Softmax does and division does not."""

    def finite(item: int, x: HostArray) -> HostArray:
        large = _NEARLY_INFINITE_FLOAT16 if x.dtype == np.float16 else _NEARLY_INFINITE
        return np.where(mask, np.sign(x) * x.dtype.type(large), x) if (mask := is_inf(x)).any() else x

    others = record.again([mapped(value, finite) for value in record.operands])
    return others is None or all(map(np.array_equal, _all(record.outputs), _all(others)))


def _merged(origins: Iterable[Origin]) -> tuple[Origin, ...]:
    return tuple(sorted(dict.fromkeys(origins), key=lambda origin: origin.position)[:_MAX_ORIGINS])


def _all(values: Iterable[Value]) -> list[HostArray]:
    return [array for value in values for array in arrays(value)]
