"""Whatever is listed here is promised to keep working. Add to it deliberately, and never take away."""

import argparse
import dataclasses
import functools
import importlib
import inspect
import subprocess
import sys

import opstep
from opstep import cli
from opstep.analysis.checks.batch import BatchCheck
from opstep.analysis.checks.cache import CacheCheck
from opstep.analysis.checks.optimized import OptimizedCheck
from opstep.analysis.checks.runtime import RuntimeCheck
from opstep.analysis.compare.result import Comparison, Row
from opstep.analysis.diagnose.diagnosis import Diagnosis
from opstep.analysis.diagnose.explanation import Explanation
from opstep.analysis.diagnose.sweeping import Sweep
from opstep.analysis.extract.extraction import Extraction
from opstep.analysis.findings import Finding
from opstep.analysis.repair.mixed_precision import KeptOps
from opstep.analysis.repair.requantizing import QuantizedRepair, QuantizerRow
from opstep.analysis.repair.saving import SavedModel
from opstep.history.profile import ProfileRow
from opstep.runtime.building.symbol import Symbol
from opstep.runtime.ir.program import Block, Slots, Source, Variable

PINNED = """
Breakpoint: enabled
Breakpoint.remove()
Builder:
Builder.build()
Builder.channel(element, capacity=0, *, name=None)
Builder.close(channel, *, name=None)
Builder.cond(condition, then, otherwise=None, *, name=None)
Builder.constant(value, dtype=None)
Builder.feed(name, dtype, shape=None, *, layout='NCHW')
Builder.fetch(value, name=None, *, layout=None)
Builder.go(*, name=None)
Builder.name_scope(name)
Builder.op(op_type, /, *inputs, name=None, outputs=None, domain='', **attrs)
Builder.parameter(name, value, dtype=None)
Builder.recv(channel, *, name=None)
Builder.select(cases, *, default=False, name=None)
Builder.send(channel, value, *, name=None)
Builder.split(x, num=None, sections=None, axis=0, *, name=None)
Builder.while_loop(condition, body, initial=(), *, max_iterations=None, name=None)
Error:
Op: attrs blocks domain forward inputs module name outputs slots source type version
Profile:
Profile.save_trace(path)
Program: block feeds fetches name notes ops
Program.input_templates()
Program.op(name)
Program.save(path, *, embed_weights=True)
Scope: parent
Session: backend breakpoints call calls done notes outputs position program ready scope stop tokens watches
Session.back()
Session.break_at(name=None, type=None, when=None, *, module=None, hit=None, source=None)
Session.close()
Session.cont()
Session.explain(name, index=None)
Session.export(path)
Session.extract(op, folder)
Session.fork()
Session.pause()
Session.profile()
Session.restart(feed=None, *, carry=False)
Session.reverse_cont()
Session.run_to(op)
Session.save(path, *, embed_weights=True)
Session.seek(position)
Session.seek_call(call)
Session.seek_iteration(iteration, loop=None)
Session.seek_writer(name)
Session.set(name, value, *, index=None, check=True)
Session.set_op(op, attrs=None, *, function=None)
Session.step(op=None)
Session.step_out()
Session.step_over()
Session.undo()
Session.watch(condition, on=None, *, share=None, low=None, high=None)
Session.writes(name, summary=None)
Stop: call error message op reason
Tensor: dtype layout lod nbytes place shape size
Tensor.empty(dtype, shape)
Tensor.mutable_data(place='cpu', shape=None)
Tensor.numpy()
Tensor.reshape(*shape)
Tensor.stored()
Watch: enabled
Watch.remove()
append_backward(source, loss, wrt)
check_batch(source, feed, **debug_options)
check_cache(session, tolerance=None)
check_optimized(source, feed=None, *, session_options=None, tolerance=None, backend='onnxruntime')
check_runtime(source, feed, run, *, tolerance=None)
compare(session, reference, tolerance=None, *, outputs=None)
debug(source, feed=None, *, fetch=None, backend='numpy', precision=None, float32_ops=(), order='program', history_bytes=2147483648, seed=0)
diagnose(source, feed=None, **debug_options)
examples.newton()
examples.shapes(shape='circle')
generate(source, prompt, tokens=32, *, force=None, feed=None, **debug_options)
keep_float32(source, feed=None, *, feeds=None, tolerance=0.01, margin=4.0, precision='float16', executor=None, **debug_options)
kernel(op_type, *, domain='')
load(source)
load_op_library(path)
record(function, /, *args, **kwargs)
repair_quantized(source, reference, feeds, *, tolerance=None, metric=None, max_drop=0.01, executor=None)
restore(path, *, backend=None)
run(source, feed=None, *, fetch=None, backend='numpy')
sweep(source, feeds, *, executor=None, **debug_options)
"""


# What public calls return. Their members are promised; their class names and modules are not.
RETURNED = [BatchCheck, Block, CacheCheck, Comparison, Diagnosis, Explanation, Extraction, Finding, KeptOps]
RETURNED += [
    OptimizedCheck,
    ProfileRow,
    QuantizedRepair,
    QuantizerRow,
    Row,
    RuntimeCheck,
    SavedModel,
    Slots,
    Source,
    Sweep,
    Symbol,
    Variable,
]
PINNED_RESULTS = """
BatchCheck: call culprit error findings interrupted ok session summary suspects tolerance
BatchCheck.to_dict()
Block: inputs name ops outputs variables weights
Block.walk()
CacheCheck: call culprit error findings interrupted ok session summary suspects tolerance
CacheCheck.to_dict()
Comparison: call culprit error findings interrupted ok rows session summary suspects tolerance
Comparison.to_dict()
Diagnosis: call culprit findings interrupted ok session summary suspects
Diagnosis.to_dict()
Explanation: call findings interrupted origin path session summary suspects
Explanation.to_dict()
Extraction: call fault findings folder interrupted ops reproduced session summary suspects
Extraction.to_dict()
Finding: advice call index item kind message op path position severity variable
KeptOps: call error findings held_out_error interrupted ok ops session summary suspects tolerance
KeptOps.save(path)
KeptOps.to_dict()
OptimizedCheck: call culprit error findings interrupted ok ops optimizer optimizers rows session summary suspects tolerance
OptimizedCheck.to_dict()
ProfileRow: bytes name seconds steps type
QuantizedRepair: call drop error exclude findings held_out_error interrupted ok rows session size summary suspects tolerance
QuantizedRepair.save(path)
QuantizedRepair.to_dict()
QuantizerRow: cause change effect op position
Row: effect error inherited introduced matched_by nearer op ops position reference variable verdict
RuntimeCheck: builds call culprit error findings interrupted ok session summary suspects tolerance
RuntimeCheck.extract(folder)
RuntimeCheck.to_dict()
SavedModel: error findings interrupted ok path size summary
SavedModel.to_dict()
Slots: inputs outputs
Source: code file line
Sweep: call count failures findings interrupted ok session summary suspects
Sweep.to_dict()
Symbol: dtype name shape
Symbol.named(name)
Variable: capacity dtype items kind layout lod_level name optional shape
Variable.admits(shape)
"""

PINNED_COMMANDS = """
lab MODEL --feed --fetch --backend --no-browser --port
run MODEL --feed --fetch --backend
diagnose MODEL --feed --fetch --backend --precision --float32-op --json
compare MODEL --feed --fetch --backend REFERENCE --precision --reference-backend --reference-precision --reference-feed --tolerance --outputs --json
sweep MODEL --feed --fetch --backend FEEDS --precision --float32-op --json
check-batch MODEL --feed --fetch --backend --precision --float32-op --json
check-optimized MODEL --feed --backend --level --config --tolerance --json
check-runtime MODEL COMMAND --feed --tolerance --extract --json
to-float16 MODEL FEEDS --feed -o/--output --json --tolerance --margin --backend
repair-quantized MODEL REFERENCE FEEDS --feed -o/--output --json --tolerance
"""


def results():
    for kind in RETURNED:
        yield from describe(kind.__name__, kind)


def commands():
    for name in cli._COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"opstep.cli.{name.replace('-', '_')}").add_arguments(parser)
        yield " ".join([name, *("/".join(action.option_strings) or action.dest.upper() for action in parser._actions)])


def surface():
    for name in opstep.__all__:
        yield from describe(name, getattr(opstep, name))


def is_method(member):
    return inspect.isroutine(member) and not isinstance(member, functools.cached_property)


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        own = [member for base in thing.__mro__ if base.__module__.startswith("opstep") for member in vars(base)]
        members = sorted({member for member in (*fields, *own) if not member.startswith("_")})
        methods = [member for member in members if is_method(getattr(thing, member, None))]
        yield f"{name}: {' '.join(member for member in members if member not in methods)}".strip()
        for method in methods:
            yield from describe(f"{name}.{method}", getattr(thing, method))
    else:
        signature = inspect.signature(thing)
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        yield name + str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def test_the_public_surface_is_pinned():
    assert list(surface()) == PINNED.strip().splitlines()


def test_what_the_calls_return_is_pinned():
    assert list(results()) == PINNED_RESULTS.strip().splitlines()
    profile = opstep.debug(*opstep.examples.newton()).profile()
    assert [name for name in vars(profile) if not name.startswith("_")] == ["ops", "modules", "seconds"]


def test_the_command_line_is_pinned():
    assert list(commands()) == PINNED_COMMANDS.strip().splitlines()


def test_the_panels_are_pinned():
    from opstep import widgets

    names = "Breakpoints Channels Debugger FeedFetch Findings Graph Inspector Profile Queue Scope Toolbar"
    assert widgets.__all__ == names.split()
    assert all(
        list(inspect.signature(getattr(widgets, name).__init__).parameters) == ["self", "session", "tokenizer"]
        for name in widgets.__all__
    )


def test_importing_opstep_leaves_the_heavy_packages_alone():
    heavy = "{'ipywidgets', 'anywidget', 'torch', 'onnxruntime', 'opstep.widgets'}"
    script = f"import sys, opstep; opstep.debug(*opstep.examples.shapes()).cont(); print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
