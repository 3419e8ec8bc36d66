"""What `opstep.record` costs beside the eager call, and how soon the debugger's first picture is ready.

Run it with `python -m benchmarks.record`. Times are CPU times on one thread. The picture's time has the recording,
opening the session, drawing every panel and Graphviz's layout in it, but no browser.
"""

import time

import psutil

from benchmarks.measure import medians, print_table, use_one_thread

ROUNDS = 3


def first_picture(program):
    """The CPU time that the layout's process took."""
    import opstep
    from opstep import widgets
    from opstep.widgets.graph import layout
    from tests.widgets.user import User

    def in_children():
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))

    layout._cached.cache_clear()  # noqa: SLF001
    before = in_children()
    assert User(widgets.Debugger(opstep.debug(program))).drawing()["nodes"]
    return in_children() - before


def row(name, function, args):
    import opstep

    program = opstep.record(function, *args)
    first_picture(program)  # This starts the layout's process.
    program = opstep.record(function, *args)
    start = time.process_time()
    picture = first_picture(program) + time.process_time() - start
    contenders = {
        "eager": lambda: function(*args),
        "record": lambda: opstep.record(function, *args),
        "replay": lambda: opstep.run(program),
    }
    eager, record, replay = medians(contenders, ROUNDS).values()
    ratios = [record / eager, (record + picture) / eager, replay / eager]
    return [name, f"{len(program.ops):,}", f"{eager:.2f} s", *(f"{ratio:.2f}×" for ratio in ratios)]


def main():
    use_one_thread()
    from tests.runtime.dialects.aten import workloads

    calls = {
        "distilgpt2, forward, 128 tokens": lambda: workloads.gpt2_forward(1, 128),
        "distilgpt2, forward, 16 tokens": lambda: workloads.gpt2_forward(1, 16),
        "distilgpt2, training step with AdamW, 128 tokens": lambda: workloads.gpt2_training(1, 128),
        "distilgpt2, `generate`, 32 tokens": lambda: workloads.gpt2_generation(8, 32),
        "ResNet-50, training step, 2 images": lambda: workloads.resnet_training(2, 224),
    }
    header = ["Call", "Ops", "Eager", "`record`", "To the first picture", "Replay"]
    print_table(header, (row(name, *make()[:2]) for name, make in calls.items()))


if __name__ == "__main__":
    main()
