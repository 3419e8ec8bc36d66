"""All that is known about a call while it is being recorded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opstep.runtime.dialects.aten.placement import unwrapped
from opstep.runtime.dialects.aten.recording.draft import Draft, Entry, Value, value_like
from opstep.runtime.dialects.aten.recording.memory import Memory
from opstep.runtime.dialects.aten.recording.origins import Origins
from opstep.runtime.dialects.aten.recording.owners import Key, Owners, key_of
from opstep.runtime.dialects.aten.recording.tensors import Copier, is_plain, require_plain, snapshot
from opstep.runtime.dialects.aten.recording.windows import storage_key
from opstep.runtime.dialects.aten.strides import row_major, same_bits, store
from opstep.runtime.dialects.aten.structure import named_parts
from opstep.runtime.values.tensor import Tensor

_CLEARING = ("zero_", "_foreach_zero_")
_NO_RESULTS = (
    "The call returned no tensor and computed no gradient, so the program has no outputs to check. "
    "Return the tensors that matter, alone or in a tuple, list, dict or dataclass."
)


class Stored(NamedTuple):
    """A feed or a weight."""

    value: Value
    data: Tensor
    name: str
    """For a weight: the name to use if none of the user's is found."""
    key: Key | None = None
    tensor: torch.Tensor | None = None
    """The user's own, of which `data` is a copy."""


class Trace:
    def __init__(self, origins: Origins) -> None:
        self.origins = origins
        self.owners = Owners()
        self.draft = Draft(origins.here)
        self.memory = Memory(self.draft, self._add_weight)
        self.feeds: list[Stored] = []
        self.weights: list[Stored] = []
        self.results: list[tuple[str, Value]] = []
        self.gradients: dict[Key, Value] = {}
        self.new_values: dict[Key, Value] = {}
        """What the call left in the feeds and the weights that it changed."""
        self.notes: dict[str, None] = {}
        self._copier = Copier()
        self._lent: dict[int, list[tuple[torch.Tensor, Tensor]]] = {}
        """By storage, the tensors whose memory NumPy can write to, each with a copy of what it last held."""

    def add_feed(self, name: str, tensor: torch.Tensor) -> None:
        if any(feed.tensor is tensor for feed in self.feeds):
            return
        self.feeds.append(Stored(value_like(tensor), self._copier.snapshot(tensor), name, key_of(tensor), tensor))
        self.owners.leaves[self.owners.lasting_key(tensor)] = tensor
        self.memory.given(tensor, self._with_strides(self.feeds[-1].value, tensor))

    def add_constant(self, tensor: torch.Tensor, name: str = "constant") -> Value:
        """A weight with the numbers that the tensor has now."""
        self.weights.append(Stored(value_like(tensor), self._copier.snapshot(tensor), name))
        return self._with_strides(self.weights[-1].value, tensor)

    def read(self, tensor: torch.Tensor) -> Value:
        """The value that the tensor holds now."""
        if self._lent:
            self._notice_foreign_writes(tensor)
        return self.memory.read(tensor)

    def read_all(self, tensors: Sequence[torch.Tensor | None]) -> list[Value | None]:
        """The values of an op's inputs. If one of them is not plain, none is read, and NotRecordable is raised."""
        if not self._lent:
            values = [*map(self.memory.unchanged, tensors)]
            if None not in values:  # As for most ops.
                return values
        require_plain(tensors)
        return [None if tensor is None else self.read(tensor) for tensor in tensors]

    def written(self, tensor: torch.Tensor, value: Value) -> None:
        self.memory.written(tensor, value)
        if self._lent and (key := storage_key(tensor)) in self._lent:
            self._lent[key] = [(lent, snapshot(lent)) for lent, _ in self._lent[key]]

    def add_guard(self, tensor: torch.Tensor, expected: Any) -> Value:
        """Python has read the tensor."""
        value = self.read(tensor)
        self.draft.check("guard", value, expected)
        return value

    def lend(self, tensor: torch.Tensor) -> None:
        """From now on, code that torch does not see may write to the tensor."""
        self._lent.setdefault(storage_key(tensor), []).append((tensor.detach(), snapshot(tensor)))

    def note_here(self, text: str) -> None:
        """Add a note, with the present line in place of "{where}"."""
        source = self.origins.here().source
        self.notes[text.replace("{where}", f" at {source.file}:{source.line}" if source else "")] = None

    def collect_gradients(self) -> None:
        for module in self.origins.called.values():
            self.owners.add_tensors_of(module)  # A lazy module makes its parameters during the call.
        for key, leaf in self.owners.leaves.items():
            if (gradient := self._computed_gradient(leaf)) is not None:
                self.gradients[key] = self.read(gradient)

    def add_results(self, result: Any, numbers: Mapping[int, tuple[float, Value]]) -> None:
        """The function has returned. `numbers` are the floats that `.item()` gave it, by their id."""
        for name, part in named_parts(result):
            if is_plain(part):
                self.results.append((name, self.read(part)))
            elif id(part) in numbers:
                self.results.append((name, numbers[id(part)][1]))
        # A gradient counts as it was left, say by clipping, unless it was cleared for the next step.
        cleared = {value for entry in self.draft.entries if entry.type in _CLEARING for value in entry.outputs}
        for key in self.gradients:
            gradient = self._computed_gradient(self.owners.leaves[key])
            if gradient is not None and (value := self.read(gradient)) not in cleared:
                self.gradients[key] = value
        for stored in (*self.feeds, *self.weights):
            if stored.key is not None:
                successor = self.owners.successor(stored.key)
                tensor = stored.tensor if successor is None else successor
                if is_plain(tensor) and self.memory.has_changed(tensor):
                    self.new_values[stored.key] = self.read(tensor)
        if not self.results and not self.gradients and not self.new_values:
            self.notes[_NO_RESULTS] = None

    def end_with(self, failed: Entry, position: int) -> None:
        """The function has raised in this op, after `position` others. The op's output is the result."""
        del self.draft.entries[position:]
        self.draft.entries.append(failed)
        self.results = [("output", value) for value in failed.outputs[:1] if value is not None]
        written = {value for entry in self.draft.entries for value in entry.outputs}
        self.gradients = {key: value for key, value in self.gradients.items() if value in written}

    def undo_changes(self) -> None:
        for _, data, _, _, tensor in (*self.feeds, *self.weights):
            if tensor is not None and tensor.shape == data.shape and self.memory.has_changed(tensor):
                with torch.inference_mode(tensor.is_inference()):
                    store(tensor.data, unwrapped(data, str(tensor.device)))

    def _computed_gradient(self, leaf: torch.Tensor) -> torch.Tensor | None:
        gradient = leaf.grad if leaf.is_leaf or leaf.retains_grad else None
        return gradient if gradient is not None and is_plain(gradient) and self.memory.has_changed(gradient) else None

    def _add_weight(self, tensor: torch.Tensor) -> Value:
        self.owners.identify(tensor, self.origins.frames())
        copy = self._copier.snapshot(tensor)
        self.weights.append(Stored(value_like(tensor), copy, "constant", key_of(tensor), tensor))
        return self._with_strides(self.weights[-1].value, tensor)

    def _with_strides(self, stored: Value, tensor: torch.Tensor) -> Value:
        if tensor.stride() == row_major(tensor.shape) or tensor.numel() <= 1:
            return stored
        return self.draft.derive("as_recorded", {"self": stored}, {"stride": tensor.stride()}, stored.another())

    def _notice_foreign_writes(self, tensor: torch.Tensor) -> None:
        copies = self._lent.get(storage_key(tensor), ())
        for lent in [lent for lent, copy in copies if not same_bits(lent, unwrapped(copy, str(lent.device)))]:
            self.note_here("A tensor that is read{where} was changed through NumPy, so it is stored as a constant.")
            self.written(lent, self.add_constant(lent))
