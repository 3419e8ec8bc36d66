"""How long the debugger takes to appear and to answer Step, in JupyterLab and Chromium.

Run it with `python -m benchmarks.panels`. Times are wall times taken inside the page, up to the end of a painted frame.
"""

import statistics

from benchmarks.measure import print_table, use_one_thread
from tests.widgets import lab

ROUNDS, CLICKS = 3, 21

SETUP = """
import anywidget, opstep, opstep.widgets, traitlets
from tests.real_models import model_feed, model_path
from tests.widgets.models import chain_nodes, graph_of

def chain(length):
    return graph_of(chain_nodes([f"n{i}" for i in range(length)]), f"v{length - 1}"), [1, 2]

cases = {"10 ops": chain(10), "100,000 ops": chain(100_000)}
cases |= {name: (model_path(name), model_feed(name)) for name in ("minilm", "piper")}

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
"""

UNTIL_PAINTED = """async ([start, selector]) => {
    const read = () => document.querySelector(selector)?.textContent;
    const [before, began] = [read(), performance.now()];
    await new Promise((resolve) => {
        const observer = new MutationObserver(() => read() !== before && (observer.disconnect(), resolve()));
        observer.observe(document.body, {subtree: true, childList: true});
        if (start) document.querySelector(start).click();
        else jupyterapp.commands.execute('notebook:run-cell');
    });
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - began;
}"""


def until_drawn(notebook, code, selector):
    notebook.prepare(code)
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.page.wait_for_timeout(500)
    return notebook.page.evaluate(UNTIL_PAINTED, [None, selector])


def click_times(notebook, button, selector, clicks):
    times = []
    for _ in range(clicks):
        notebook.page.wait_for_timeout(150)
        times.append(notebook.page.evaluate(UNTIL_PAINTED, [button, selector]))
    return times


def main():
    use_one_thread()
    names = ["10 ops", "minilm", "piper", "100,000 ops"]
    opening, stepping, bare = {name: [] for name in names}, {name: [] for name in names}, []
    with lab.notebook() as notebook:
        notebook.start(SETUP)
        notebook.value("len(cases)")
        for _ in range(ROUNDS):
            until_drawn(notebook, "bare", ".bare")
            bare += click_times(notebook, ".bare", ".bare", CLICKS)
            for name in names:
                opening[name].append(until_drawn(notebook, f"opstep.debug(*cases[{name!r}])", ".os-node"))
                clicks = 10 if name == "10 ops" else CLICKS
                stepping[name] += click_times(notebook, "[data-command=step]", ".os-counter", clicks)

    def row(name):
        first, step = statistics.median(opening[name]), statistics.median(stepping[name])
        ratios = first / statistics.median(opening["10 ops"]), step / statistics.median(bare)
        return [name, f"{first / 1000:.2f}", f"{ratios[0]:.1f}", f"{step:.0f}", f"{ratios[1]:.1f}"]

    print_table(["model", "cell to graph, s", "× 10 ops", "Step, ms", "× bare widget"], map(row, names))


if __name__ == "__main__":
    main()
