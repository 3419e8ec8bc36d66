"""How long the debugger takes to appear and to answer Step, in JupyterLab and Chromium.

Run it with `python -m benchmarks.panels`. Times are wall times taken inside the page, up to the end of a painted frame.
"""

import statistics
from collections import defaultdict

from benchmarks.measure import print_table, use_one_thread
from tests.widgets import lab

ROUNDS, CLICKS = 3, 9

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

UNTIL_PAINTED = """async ([start, selector]) => {
    const read = () => document.querySelector(selector)?.textContent;
    const [before, began] = [read(), performance.now()];
    await new Promise((resolve) => {
        const observer = new MutationObserver(() => read() !== before && (observer.disconnect(), resolve()));
        observer.observe(document.body, {subtree: true, childList: true, characterData: true});
        if (start) document.querySelector(start).click();
        else jupyterapp.commands.execute('notebook:run-cell');
    });
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - began;
}"""


def until_drawn(notebook, code):
    notebook.prepare(code, cell=0)
    notebook.command("notebook:clear-cell-output")
    notebook.value("__import__('gc').collect()")  # Freeing the last model is not this one's cost.
    return notebook.page.evaluate(UNTIL_PAINTED, [None, ".os-node"])


def click(notebook, button, selector):
    notebook.page.wait_for_timeout(120)
    return notebook.page.evaluate(UNTIL_PAINTED, [button, selector])


def measure(notebook):
    """Milliseconds by model and by what was timed. The bare widget is clicked in turn with Step."""
    notebook.start(SETUP, cell=1)
    notebook.page.locator(".bare").wait_for(state="attached")
    until_drawn(notebook, "session('10 ops')")
    times = defaultdict(lambda: defaultdict(list))
    for name in notebook.value("list(cases)") * ROUNDS:
        times[name]["open"].append(until_drawn(notebook, f"session({name!r})"))
        times[name]["load"].append(notebook.value("loading"))
        for _ in range(CLICKS):
            times[name]["step"].append(click(notebook, "[data-command=step]", ".os-counter"))
            times[name]["bare"].append(click(notebook, ".bare", ".bare"))
    return times


def main():
    use_one_thread()
    with lab.notebook(height=1100) as notebook:
        times = measure(notebook)

    def row(name):
        first, load, step, bare = (statistics.median(times[name][what]) for what in ("open", "load", "step", "bare"))
        opening = (
            f"{first / 1000:.2f}",
            f"{load / 1000:.2f}",
            f"{first / statistics.median(times['10 ops']['open']):.1f}×",
        )
        return [name, *opening, f"{step:.0f}", f"{bare:.0f}", f"{step / bare:.1f}×"]

    header = ["Model", "Cell to graph, s", "Of that in `debug`, s", "Against 10 ops", "Step, ms", "Bare, ms", "Ratio"]
    print_table(header, map(row, times))


if __name__ == "__main__":
    main()
