"""The quick way to take the steps that need none of the executor's general cases, which nearly all steps are.

A step is plain if one task runs in file order with nothing edited, and its op is a kernel of ours that writes one new
variable. It leaves the state and the record that `executor.compute` and `executor.commit` would.
"""

from collections.abc import Iterator
from time import perf_counter
from typing import SupportsFloat

from opstep.runtime.execution.executor import call_op, failure, first_route
from opstep.runtime.execution.shape_results import key_of, remember
from opstep.runtime.execution.state import Setup, State, Step
from opstep.runtime.values.ref import INDEX_BITS, Ref
from opstep.runtime.values.tensor import Value


def plain_steps(state: State, setup: Setup) -> Iterator[tuple[Step, Value] | None]:
    """Take the next step, and give it with the value that it wrote. None means that it is not plain, and was not taken.

    The caller then takes that step itself. It must make no other change to the state.
    """
    frames, live, users_kernels = state.tasks[0], state.live, setup.kernels
    results = {} if setup.backend.shape_results is None else setup.backend.shape_results
    is_edited = state.weights or state.overrides or setup.precision is not None
    while not is_edited and not state.fifo and len(state.tasks) == 1 and not state.traffic.blocked:
        frame = frames[-1]
        plan, ops, local, ready, occurrence = frame.plan, frame.block.ops, frame.refs, frame.ready, frame.occurrence
        routes, weights, special, unread = plan.routes, plan.weights, plan.special, plan.unread
        # A loop's counters change with each iteration, so it would not pay to remember what is computed from them.
        remembers = setup.backend.shape_results is not None and not frame.iteration
        while ready and not plan.layouts:
            index = ready[0]
            op = ops[index]
            if index in special or len(op.outputs) != 1 or (written := op.outputs[0]) in unread or not written:
                break
            if users_kernels and (op.domain, op.type) in users_kernels:
                break
            refs: tuple[Ref, ...] = ()
            inputs = []
            try:
                for name in op.inputs:
                    ref = local.get(name) or weights.get(name) or state.find(frames, name)
                    refs += (ref,)
                    inputs.append(ref.pinned if ref.key < 0 else live[ref.key])
            except LookupError:  # The value has to be recalled, or there is none.
                break
            dialect, kernel, kind = routes[index] or first_route(plan, index, op, inputs)
            if kernel is None:
                break
            position, key, note = state.position, None, ""
            if kind is not None and remembers:
                start, key = perf_counter(), key_of(kind, inputs)
            if key is not None and (value := results.get(key)) is not None:
                seconds: SupportsFloat = perf_counter() - start
            else:
                try:
                    (value,), note, seconds = call_op(op, kernel, setup, inputs, occurrence, dialect)
                except Exception as error:
                    raise failure(op, position, refs, error) from error
                if key is not None and not note:
                    remember(results, key, value)
            local[written] = ref = Ref(written, position << INDEX_BITS, value)
            live[ref.key] = value
            del ready[0]
            state.position += 1
            state.pass_on(frame, index, op.inputs)
            yield Step(position, 0, 0, index, op, refs, (ref,), setup, kernel, occurrence, seconds, note), value
        yield None
    while True:
        yield None
