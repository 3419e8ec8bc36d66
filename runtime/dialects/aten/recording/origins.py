"""Where each op comes from: the user's line, the module that is running and, in a backward pass, the forward op."""

import contextlib
import functools
import linecache
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from opstep.runtime.dialects.aten.recording.draft import Entry, Origin
from opstep.runtime.dialects.aten.recording.fx_origins import FxOrigins, is_generated
from opstep.runtime.ir.program import Source

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
    functools.__file__,
)
_BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__

_HAVE_A_FUSED_PATH = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
"""For inference these call one fused op, but not while a TorchFunctionMode is on, such as the recorder's."""


@functools.lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


class Origins:
    def __init__(self, outermost: FrameType) -> None:
        """`outermost` is the frame that calls the recorded function."""
        self.called: dict[int, torch.nn.Module] = {}
        """By id, the modules that were called from outside any other."""
        self._outermost = outermost
        self._thread = threading.get_ident()
        self._modules: list[tuple[torch.nn.Module, Any]] = []
        """Those that are running, each with the context that turned the TorchFunctionMode off for it, if one did."""
        self._sources: dict[tuple[str, int], Source] = {}
        self._known: dict[tuple[int, int, int], tuple[Origin, CodeType]] = {}
        """By the ids of the module and the code, and the instruction. Keeping the code keeps its id from reuse."""
        self._fx = FxOrigins()
        self._makers: dict[int, Entry | None] = {}
        """By the sequence number of an autograd node, the forward op that made the node."""
        self._next_number: int = torch._C._autograd._get_sequence_nr()
        self._previous: Entry | None = None

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave, always_call=True):
            try:
                yield
            finally:
                while self._modules:  # torch calls no hook after a KeyboardInterrupt.
                    self._pop_module()

    def frames(self) -> Iterator[FrameType]:
        """Those of the recorded call, from the innermost outwards."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            yield frame
            frame = frame.f_back

    def here(self) -> Origin:
        frame, inside_backward = self._users_frame()
        running = self._modules[-1][0] if self._modules else ()
        origin = Origin(None, running) if frame is None else self._origin_in(frame, running)
        node = torch._C._current_autograd_node()
        if node is None:
            return origin
        source, module = origin.source, origin.module
        if inside_backward and torch.is_grad_enabled():  # A checkpoint is running its forward pass again.
            return Origin(source, module, True)
        forward = self._makers.get(node._sequence_nr())
        if forward is None:
            return Origin(source, module, True)
        # A hook, or the `backward` of a custom function, has lines of its own.
        return Origin(source if inside_backward else forward.origin.source, forward.origin.module, True, forward)

    def link(self, entry: Entry, operands: Sequence[torch.Tensor | None]) -> None:
        """Note which autograd nodes belong to an op that has just run.

        Autograd numbers its nodes, and makes an op's node just before the op runs. A custom function's node comes just
        before its first op, which runs without gradients. Any other new node is about the op before, which wrote to a
        view.
        """
        number = torch._C._autograd._get_sequence_nr()
        if number > self._next_number:
            self._makers.update(dict.fromkeys(range(self._next_number, number), self._previous))
            if not torch.is_grad_enabled() or any(tensor is not None and tensor.requires_grad for tensor in operands):
                self._makers[number - 1] = entry
            self._next_number = number
        self._previous = entry

    def _users_frame(self) -> tuple[FrameType | None, bool]:
        """The innermost frame of the user's code, and whether it is nearer than any call of `backward`."""
        frame: FrameType | None = sys._getframe(3)  # Whoever asks is the recorder.
        nearer, outermost = True, self._outermost
        while frame is not None and frame is not outermost:
            code = frame.f_code
            if is_users(code.co_filename):
                return frame, nearer
            if code is _BACKWARD_CALL:
                nearer = False
            frame = frame.f_back
        return None, False

    def _origin_in(self, frame: FrameType, module: torch.nn.Module | tuple[str, ...]) -> Origin:
        code = frame.f_code
        key = id(module), id(code), frame.f_lasti
        known = self._known.get(key)
        if known is not None:
            return known[0]
        if is_generated(frame):
            source, path = self._fx.of(frame)
            return Origin(source, path or module)
        origin = Origin(self._line_of(frame), module)
        self._known[key] = origin, code
        return origin

    def _line_of(self, frame: FrameType) -> Source:
        key = frame.f_code.co_filename, frame.f_lineno
        if key not in self._sources:
            self._sources[key] = Source(*key, linecache.getline(*key, frame.f_globals).strip())
        return self._sources[key]

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if not self._modules:
            self.called[id(module)] = module
        may_fuse = isinstance(module, _HAVE_A_FUSED_PATH) and not module.training
        context = torch._C.DisableTorchFunction() if may_fuse else None
        self._modules.append((module, context))
        if context is not None:
            context.__enter__()

    def _leave(self, module: torch.nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._modules and self._modules[-1][0] is module:
            self._pop_module()

    def _pop_module(self) -> None:
        _, context = self._modules[-1]
        if context is not None:
            context.__exit__(None, None, None)
        self._modules.pop()
