"""How long the debugger takes to appear and to answer Step, in JupyterLab and Chromium.

Run it with `python -m benchmarks.panels`. Times are wall times taken inside the page, up to the end of a painted frame.
"""

import itertools
import statistics
from collections import defaultdict

from benchmarks.measure import print_table, use_one_thread
from tests.widgets import lab

ROUNDS, CLICKS = 7, 9

SETUP = """
import time, anywidget, opstep, opstep.widgets, traitlets
from tests.real_models import model_feed, model_path
from tests.widgets.models import chain_nodes, graph_of

def made(nodes):
    return graph_of(nodes, nodes[-1][3]), [1, 2]

def chain(length):
    return chain_nodes([f"n{i}" for i in range(length)])

def readers(source, count):
    return [(f"r{i}", "Neg", [source], f"w{i}") for i in range(count)]

cases = {
    "10 ops": made(chain(10)),
    "MiniLM": (model_path("minilm"), model_feed("minilm")),
    "Piper": (model_path("piper"), model_feed("piper")),
    "5,000 ops with no module names": made(chain(5000)),
    "One op with 5,000 consumers": made([*chain(1), *readers("v0", 5000), ("sum", "Sum", ["w0", "w4999"], "y")]),
    "10,000 ready ops": made(readers("x", 10_000)),
    "100,000 ops": made(chain(100_000)),
}

def session(name):
    global loading
    start = time.perf_counter()
    opened = opstep.debug(*cases[name])
    loading = 1000 * (time.perf_counter() - start)
    return opened

class Bare(anywidget.AnyWidget):
    _esm = '''export default {render({model, el}) {
        const button = el.appendChild(document.createElement("button"));
        button.className = "bare";
        button.onclick = () => model.send({});
        model.on("change:count", () => (button.textContent = model.get("count")));
    }}'''
    count = traitlets.Int().tag(sync=True)

bare = Bare()
bare.on_msg(lambda *_: setattr(bare, "count", bare.count + 1))
display(bare)
"""

UNTIL_PAINTED = """async ([start, selector, phase]) => {
    const read = () => document.querySelector(selector)?.textContent;
    const due = (await new Promise(requestAnimationFrame)) + ((7 + phase) * 1000) / 60;
    await new Promise((resolve) => setTimeout(resolve, due - performance.now()));
    const [before, began] = [read(), performance.now()];
    await new Promise((resolve) => {
        const observer = new MutationObserver(() => read() !== before && (observer.disconnect(), resolve()));
        observer.observe(document.body, {subtree: true, childList: true, characterData: true});
        if (start) document.querySelector(start).click();
        else jupyterapp.commands.execute('notebook:run-cell');
    });
    const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    await painted();
    const first = performance.now() - began;
    while (document.querySelector(".opstep [aria-busy]")) await painted();
    return [first, performance.now() - began];
}"""


def until_drawn(notebook, code, first=False):
    """For a `first` opening no layout is cached, though the process that makes them has started."""
    notebook.prepare(code, cell=0)
    notebook.command("notebook:clear-cell-output")
    if first:
        notebook.value("opstep.widgets.graph.layout._cached.cache_clear()")
    notebook.value("__import__('gc').collect()")  # Freeing the last model is not this one's cost.
    return notebook.page.evaluate(UNTIL_PAINTED, [None, ".os-node", 0])[0]


def click(notebook, button, selector, phase):
    """The time to the frame in which `selector` changes, and to that in which no panel is still waiting.

    The click comes after a pause, at the share `phase` of the way from one frame to the next.
    """
    return notebook.page.evaluate(UNTIL_PAINTED, [button, selector, phase])


def measure(notebook):
    """Milliseconds by model and by what was timed. The bare widget is clicked in turn with Step.

    An answer waits up to 17 ms for the next frame, which is as long as the rest takes. So both widgets get their
    clicks at the same moments, spread evenly over a frame.
    """
    notebook.start(SETUP, cell=1)
    notebook.page.locator(".bare").wait_for(state="attached")
    until_drawn(notebook, "session('10 ops')")
    times = defaultdict(lambda: defaultdict(list))
    for turn, name in itertools.product(range(ROUNDS), notebook.value("list(cases)")):
        times[name]["first"].append(until_drawn(notebook, f"session({name!r})", first=True))
        times[name]["again"].append(until_drawn(notebook, f"session({name!r})"))
        times[name]["load"].append(notebook.value("loading"))
        for number in range(CLICKS):
            phase = (number + turn / ROUNDS) / CLICKS
            step, tensor = click(notebook, "[data-command=step]", ".os-counter", phase)
            times[name]["step"].append(step)
            times[name]["tensor"].append(tensor)
            times[name]["bare"].append(click(notebook, ".bare", ".bare", phase)[0])
    return times


def main():
    use_one_thread()
    with lab.notebook(height=1100) as notebook:
        times = measure(notebook)
    medians = {name: {what: statistics.median(each) for what, each in kinds.items()} for name, kinds in times.items()}

    def opening(name):
        own, small = medians[name], medians["10 ops"]
        both = [(f"{own[what] / 1000:.2f}", f"{own[what] / small[what]:.1f}×") for what in ("first", "again")]
        return [name, *both[0], *both[1], f"{own['load'] / 1000:.2f}"]

    bare = statistics.median(time for kinds in times.values() for time in kinds["bare"])

    def stepping(name):
        step, tensor = medians[name]["step"], medians[name]["tensor"]
        return [name, f"{step:.0f}", f"{bare:.0f}", f"{step / bare:.2f}×", f"{tensor:.0f}"]

    header = ["Model", "First opening, s", "Against 10 ops", "Layout cached, s", "Against 10 ops", "In `debug`, s"]
    print_table(header, map(opening, medians))
    print_table(["Model", "Step, ms", "Bare, ms", "Ratio", "Until the inspector shows, ms"], map(stepping, medians))


if __name__ == "__main__":
    main()
