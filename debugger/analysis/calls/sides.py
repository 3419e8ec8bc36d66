"""What a session's calls can be held against: another session's, or a transformers model on the same tokens."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opstep.analysis.calls.sequence import TokenSequence, outputs_with
from opstep.analysis.compare.agreement import is_near_tie, judge
from opstep.analysis.compare.reference import Reference, from_run
from opstep.analysis.compare.torch_module import from_module
from opstep.analysis.findings import Finding
from opstep.control.carry import guess_carry
from opstep.generation.decoder import IDS, MASK, POSITIONS, Decoder, likeliest
from opstep.generation.following import Follower
from opstep.recording.calls import Outcome, RecordedCalls
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.tensor import Tensor, Value, host_copy, wrap
from opstep.session import Session, record_run, recorded_calls


class Side(ABC):
    def __init__(self, ours: RecordedCalls) -> None:
        self.ours = ours
        self.notes: list[Finding] = []

    @abstractmethod
    def dtypes(self) -> set[DType | None]:
        """Those that the reference computes in."""

    @abstractmethod
    def beside(self, outcomes: Iterator[Outcome], tolerance: float) -> Iterator[tuple[Outcome, Outcome]]:
        """Each of the session's calls with the reference's, for as long as the reference has one that ends."""

    @abstractmethod
    def carried(self, call: int) -> Mapping[str, Value]:
        """The reference's side of the inputs that a call of the session has from the one before."""

    @abstractmethod
    def reference(self, run: RecordedRun, tolerance: float, *, caches: bool) -> Reference:
        """For comparing one call op by op. With `caches`, what the call hands on must be among the outputs."""

    def is_inherited(self, run: RecordedRun, tolerance: float) -> bool:
        """Whether a call's outputs are known to be right once it is given the reference's carried inputs."""
        return False


class OtherSession(Side):
    """From where the tokens part, a fork of the reference is given the session's."""

    def __init__(self, ours: RecordedCalls, other: Session) -> None:
        super().__init__(ours)
        self._other, self._recorded = other, recorded_calls(other)
        self._follower: Follower | None = None
        self._past = 0
        """How many tokens the caches hold."""
        if ours.numbers.start != self._recorded.numbers.start:
            raise UsageError("One of the sessions was saved without its earlier calls, so theirs cannot be paired.")

    def dtypes(self) -> set[DType | None]:
        return dtypes_of(self._other)

    def beside(self, outcomes: Iterator[Outcome], tolerance: float) -> Iterator[tuple[Outcome, Outcome]]:
        recorded, before = self._recorded.outcomes(), None
        for ours in outcomes:
            if self._follower is None and before is not None and self._must_follow(*before, tolerance):
                self._follower = Follower(self._other, ours.call - 1)
                self._other = self._follower.session
            theirs = next(recorded, None) if self._follower is None else self._followed(self._follower, ours)
            if theirs is None or theirs.outputs is None:
                what = "has no such call" if theirs is None else "fails in this call"
                message = f"The reference {what}, so nothing from here on was compared."
                self.notes.append(Finding("warning", "reference", None, message, call=ours.call))
                return
            yield (before := (ours, theirs))
            if IDS in ours.inputs and self.ours.carry(self.ours.numbers[-1]):
                self._past += np.asarray(ours.inputs[IDS]).size

    def carried(self, call: int) -> Mapping[str, Value]:
        inputs = recorded_calls(self._other).inputs(call)
        return {name: inputs[name] for name in self.ours.carry(call) if name in inputs}

    def reference(self, run: RecordedRun, tolerance: float, *, caches: bool) -> Reference:
        other = record_run(self._other, call=run.call)
        if other.failure:
            raise UsageError(f"The reference has no outputs, because its run fails. {other.failure.message}")
        return from_run(run, other)

    def _must_follow(self, ours: Outcome, theirs: Outcome, tolerance: float) -> bool:
        """Whether the reference's next call is not on the session's token, or is missing. Both calls have agreed."""
        call, sides = ours.call, (self.ours, self._recorded)
        if IDS not in ours.inputs or IDS not in theirs.inputs or ours.outputs is None or theirs.outputs is None:
            return False
        generated = all(side.token(call) is not None for side in sides)
        if call + 1 not in self._recorded.numbers:
            return generated
        ids = [np.asarray(side.given(call + 1)[IDS]).ravel() for side in sides]
        if np.array_equal(ids[0], ids[1]) or not ids[0].size == ids[1].size > 0:
            return False
        own, other = ours.outputs[Decoder(sides[0].program).logits], theirs.outputs[Decoder(sides[1].program).logits]
        tokens = [int(each[-1]) for each in ids]
        greedy = tokens == [likeliest(own), likeliest(other)]
        if greedy or generated:
            self.notes.append(parting(call, tokens, greedy and is_near_tie(own, other, tolerance)))
        return greedy or generated

    def _followed(self, follower: Follower, ours: Outcome) -> Outcome:
        """The reference keeps its own mask and positions for as long as it has recorded any."""
        if ours.call in self._recorded.numbers:
            inputs: dict[str, Any] = self._recorded.given(ours.call)
        else:
            inputs = follower.decoder.inputs(np.asarray(ours.inputs[IDS]).ravel().tolist(), self._past)
        if isinstance(own := ours.inputs[IDS], Tensor):
            inputs[IDS] = own.numpy().astype(np.asarray(inputs[IDS]).dtype).reshape(np.shape(inputs[IDS]))
        follower.call(inputs)
        outputs = follower.session.outputs if follower.session.done else None
        return Outcome(ours.call, {}, outputs and {name: wrap(array) for name, array in outputs.items()})


class TransformersModel(Side):
    """It makes one pass over all of the session's tokens. A call is repeated on the start of that pass's cache."""

    def __init__(self, ours: RecordedCalls, model: Any) -> None:
        super().__init__(ours)
        self._model, self._sequence = model, TokenSequence(ours)
        self._logits_name = self._sequence.decoder.logits
        carry, prompt = self._sequence.decoder.carry, self._sequence.prompt
        if any(np.any(np.asarray(prompt[name])) for name in carry.values()):
            raise UsageError("The first call does not start from empty caches, so a model cannot be given its tokens.")
        self._logits, self._kept = self._one_pass()
        self._caches = sorted(carry.items(), key=_by_layer) if len(carry) == len(self._kept) else []
        """The session's output and input for each tensor of the model's cache, if they come in the same number."""

    @staticmethod
    def fits(reference: Any, ours: RecordedCalls) -> bool:
        if not hasattr(reference, "prepare_inputs_for_generation") or IDS not in ours.given(ours.numbers.start):
            return False
        return bool(guess_carry(ours.program))

    def dtypes(self) -> set[DType | None]:
        return {host_copy(weight.flatten()[:1]).dtype for weight in self._model.parameters()}

    def beside(self, outcomes: Iterator[Outcome], tolerance: float) -> Iterator[tuple[Outcome, Outcome]]:
        for ours in outcomes:
            own = ours.outputs[self._logits_name] if ours.outputs else None
            rows = wrap(self._sequence.rows(self._logits, ours.call, own))
            yield ours, Outcome(ours.call, {}, {self._logits_name: rows})
            if own is not None and not self.notes and (tokens := [likeliest(own), likeliest(rows)])[0] != tokens[1]:
                self.notes.append(parting(ours.call, tokens, is_near_tie(own, rows, tolerance)))

    def carried(self, call: int) -> Mapping[str, Value]:
        past = self._sequence.span(call).start
        return {name: wrap(kept[..., :past, :]) for (_, name), kept in zip(self._caches, self._kept, strict=False)}

    def is_inherited(self, run: RecordedRun, tolerance: float) -> bool:
        outputs = outputs_with(run, {name: np.asarray(value) for name, value in self.carried(run.call).items()})
        own = outputs and outputs[self._logits_name]
        return bool(outputs) and judge("", own, self._sequence.rows(self._logits, run.call, own), tolerance).ok

    def reference(self, run: RecordedRun, tolerance: float, *, caches: bool) -> Reference:
        """The model is given the mask and the positions that the call should have, so a wrong one shows as a feed."""
        steering, kept = self._sequence.steering(run.call), self.carried(run.call)
        given = {column.variable.name: column.value for column in run.feed.columns}
        alike = {n: name for n, (name, value) in enumerate(kept.items()) if judge("", given[name], value, tolerance).ok}
        length = self._sequence.span(run.call).start
        last_only = (logits := run.outputs.get(self._logits_name)) and logits.shape and logits.shape[-2] == 1

        def call(feed: Mapping[str, Any]) -> dict[str, Any]:
            own = (self._tensor(tensor[..., :length, :]) for tensor in self._kept if length)
            past = [feed[alike[n]] if n in alike else tensor for n, tensor in enumerate(own)]
            options = {"logits_to_keep": 1} if last_only and steering[IDS].shape[-1] > 1 else {}
            _, present = self._forward(feed, past, **options)
            written = zip(self._caches, present, strict=False) if caches else ()
            return {output: tensor for (output, _), tensor in written}

        return from_module(run, self._model, {name: wrap(value) for name, value in steering.items()}, call)

    def _one_pass(self) -> tuple[HostArray, list[HostArray]]:
        import torch

        feed = {name: self._tensor(value) for name, value in self._sequence.up_to(self.ours.numbers[-1]).items()}
        training = [module for module in self._model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                logits, present = self._forward(feed, [])
        except Exception as error:
            raise UsageError(f"The transformers model fails on the session's tokens: {error}") from error
        finally:
            for module in training:
                module.training = True
        return host_copy(logits), [host_copy(tensor) for tensor in present]

    def _forward(self, feed: Mapping[str, Any], past: list[Any], **options: Any) -> tuple[Any, list[Any]]:
        """The logits and the new cache. A cache is given as the keys and the values of each layer in turn."""
        from transformers import DynamicCache

        cache: Any = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=False)):
            cache.update(keys, values, layer)
        arguments = {name: feed[name].long() for name in (IDS, MASK, POSITIONS[0]) if name in feed}
        # Older versions of transformers call the argument past_key_values.
        name = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        logits = self._model(**arguments, **{name: cache}, use_cache=True, **options).logits
        return logits, [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    def _tensor(self, value: Any) -> Any:
        import torch

        array, like = np.array(value), next(self._model.parameters())
        if array.dtype.kind in "iub":
            return torch.from_numpy(array).to(like.device)
        return torch.from_numpy(array.astype(np.float64)).to(like)


def dtypes_of(session: Session) -> set[DType | None]:
    run = record_run(session, call=recorded_calls(session).numbers.start)
    return {ref.dtype for step in run.steps for ref in step.outputs}


def parting(call: int, tokens: list[int], is_tie: bool) -> Finding:
    chosen = f"The tokens part here: the session has {tokens[0]}, and the reference {tokens[1]}."
    why = "That is a near tie and no fault, since their logits agree." if is_tie else "Their logits agree."
    message = f"{chosen} {why} Both were given the session's tokens from here on."
    return Finding("note", "tie" if is_tie else "tokens", None, message, call=call)


def _by_layer(cache: tuple[str, str]) -> tuple[list[int], str]:
    """Within a layer, "key" sorts before "value"."""
    return [int(digits) for digits in re.findall(r"\d+", cache[0])], cache[0]
