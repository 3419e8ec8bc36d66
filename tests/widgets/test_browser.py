"""Real clicks in JupyterLab. The tests share one server, one page and one kernel."""

import re

import pytest
from playwright.sync_api import expect

from tests.widgets import lab, models

IMPORTS = "import numpy as np, opstep.widgets; from tests.widgets import models, programs"


@pytest.fixture(scope="module")
def shared_notebook():
    lab.need_chromium()
    with lab.notebook() as notebook:
        notebook.start(IMPORTS)
        yield notebook


@pytest.fixture
def notebook(shared_notebook):
    shared_notebook.errors.clear()
    yield shared_notebook
    assert shared_notebook.page.locator(".os-failure:not(:empty)").all_inner_texts() == []
    assert shared_notebook.errors == []


def press(widget, name):
    widget.get_by_role("button", name=name, exact=True).click()


def node(widget, name):
    return widget.locator(f'.os-node[data-name="{name}"]')


def status(widget):
    return widget.get_by_role("status")


def values(widget):
    return widget.get_by_role("grid", name="Values").locator("td")


def test_step_an_op_an_edge_a_queue_entry_and_continue(notebook):
    widget = notebook.show("s = models.diamond(); s")
    press(widget, "Step")
    expect(node(widget, "left")).to_have_attribute("data-state", "next")
    expect(widget.locator(".os-sign")).to_have_text(["✓", "▶", "▷", "", "", ""])

    node(widget, "join").locator(".os-body").click()
    expect(widget.get_by_role("region", name="Op")).to_contain_text(re.compile("Mul.*Waits for.*left.*right"))

    widget.get_by_role("table", name="Ready queue").get_by_role("row").filter(has_text="right").click()
    expect(node(widget, "right")).to_have_attribute("data-state", "done")
    expect(node(widget, "left")).to_have_attribute("data-state", "next")
    expect(values(widget)).to_have_text(["-0", "-1", "-2", "-3", "-4", "-5"])

    press(widget, "Continue")
    expect(status(widget)).to_have_text("Finished.")
    expect(widget.locator('.os-node[data-state="done"]')).to_have_count(6)
    expect(values(widget)).to_have_text(["0", "3", "10", "12", "24", "40"])

    widget.locator('.os-edge[data-name="a"] .os-arrow').click()
    expect(values(widget)).to_have_text(["1", "3", "5", "4", "6", "8"])
    pixel = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
    least, greatest = (widget.locator("canvas").evaluate(pixel, place) for place in ([0, 0], [2, 1]))
    assert sum(least[:3]) < 200 < 500 < sum(greatest[:3])


def test_a_call_in_a_cell_updates_the_view(notebook):
    widget = notebook.show("s = models.diamond(); s")
    notebook.start("s.run_to('root');", cell=1)
    expect(node(widget, "root")).to_have_attribute("data-state", "next")


def wait_for_progress(widget):
    expect(status(widget)).to_contain_text("Running")
    timeline = widget.get_by_role("slider", name="Timeline")
    expect(timeline).not_to_have_attribute("aria-valuenow", timeline.get_attribute("aria-valuenow"))


@pytest.mark.parametrize(("start", "stop"), [("button", "button"), ("button", "interrupt"), ("cell", "interrupt")])
def test_a_long_run_is_stopped_and_goes_on(notebook, start, stop):
    widget = notebook.show("s = models.endless(); s")
    if start == "button":
        press(widget, "Continue")
    else:
        notebook.start("reason = s.cont().reason", cell=1)
    wait_for_progress(widget)
    if stop == "button":
        press(widget, "Pause")
    else:
        notebook.command("notebook:interrupt-kernel")
    expect(status(widget)).to_contain_text("Paused")
    assert notebook.value("s.stop.reason" if start == "button" else "reason") == "paused"
    position = notebook.value("s.position")
    press(widget, "Step")
    expect(widget.get_by_role("slider", name="Timeline")).to_have_attribute("aria-valuenow", str(position + 1))


def test_a_breakpoint_the_timeline_and_an_edit(notebook):
    widget = notebook.show("s = models.diamond(); s")
    press(widget, "Breakpoint on root")
    expect(node(widget, "root")).to_have_attribute("data-breakpoint", "on")
    press(widget, "Continue")
    expect(status(widget)).to_have_text('Breakpoint before Abs "root".')
    widget.get_by_role("tab", name="Breakpoints").click()
    widget.get_by_label('Enable "root"').uncheck()
    expect(node(widget, "root")).to_have_attribute("data-breakpoint", "off")

    track, mouse = widget.get_by_role("slider", name="Timeline").bounding_box(), notebook.page.mouse
    mouse.move(track["x"] + track["width"] * 4 / 6, track["y"] + 14)
    mouse.down()
    mouse.move(track["x"] + track["width"] * 2 / 6, track["y"] + 14, steps=8)
    mouse.up()
    expect(node(widget, "right")).to_have_attribute("data-state", "next")
    expect(values(widget)).to_have_text(["1", "3", "5", "4", "6", "8"])

    def type_in_last_cell(text):
        values(widget).last.dblclick()
        widget.get_by_label("Value at [1, 2]").fill(text)
        notebook.page.keyboard.press("Enter")

    type_in_last_cell("many")
    expect(widget.locator(".os-refusal")).to_contain_text('"many" is not a value that float32 can hold')
    type_in_last_cell("100")
    expect(node(widget, "left").locator(".os-badge")).to_have_text("edited")
    expect(widget.get_by_label("Edit at step 2")).to_be_visible()
    press(widget, "Continue")
    expect(status(widget)).to_have_text("Finished.")
    assert notebook.value("s.outputs['y'].tolist()") == [[0, 3, 10], [12, 24, 500]]
    press(widget, "Undo")
    expect(values(widget).last).to_have_text("8")


def test_a_bad_feed_is_corrected(notebook):
    widget = notebook.show("s = models.diamond({'x': [1, 2]}); s")
    expect(widget.locator(".os-port[data-bad]")).to_contain_text("the rank is 1, not 2")
    widget.get_by_label("New value for x").fill("[[1, 1, 1], [2, 2, 2]]")
    press(widget, "Set")
    expect(widget.locator(".os-port[data-bad]")).to_have_count(0)
    press(widget, "Continue")
    expect(values(widget)).to_have_text(["2", "3", "4", "6", "8", "10"])


def test_a_loop_its_iterations_and_a_switch_of_backend(notebook):
    widget = notebook.show("s = models.doubling(); s.run_to('double'); s")
    widget.get_by_label("Iteration", exact=True).fill("3")
    notebook.page.keyboard.press("Enter")
    expect(status(widget)).to_contain_text("Iteration 3")
    press(widget, "Backend")
    widget.get_by_role("menuitemradio", name="onnxruntime", exact=True).click()
    press(widget, "Step")
    expect(values(widget)).to_have_text(["16", "48"])
    expect(widget.get_by_role("region", name="Op")).to_contain_text("on onnxruntime")
    press(widget, "Plot iterations")
    expect(widget.locator(".os-course")).to_contain_text("4 recorded")
    widget.locator(".os-course .os-plot").click(position={"x": 20, "y": 50})
    expect(values(widget)).to_have_text(["2", "6"])


def test_folding_panning_and_zooming(notebook):
    widget = notebook.show("opstep.widgets.Graph(models.layers())")
    folded = node(widget, "net/layer.1").bounding_box()
    press(widget, "Unfold net/layer.1")
    first = node(widget, "/net/layer.1/n0")
    expect(first).to_be_in_viewport()
    before, mouse = first.bounding_box(), notebook.page.mouse
    assert abs(before["y"] - folded["y"]) < 60
    mouse.move(before["x"] + 40, before["y"] + 20)
    mouse.down()
    mouse.move(before["x"] + 140, before["y"] + 20, steps=4)
    mouse.up()
    assert first.bounding_box()["x"] == pytest.approx(before["x"] + 100, abs=2)
    press(widget, "Zoom in")
    assert first.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=2)
    expect(first).to_have_attribute("data-selected", "false")
    press(widget, "Fold layer.1")
    expect(first).to_have_count(0)


def test_a_long_queue_draws_only_the_rows_in_view(notebook):
    widget = notebook.show("s = models.fan(10_000); s.step(); opstep.widgets.Queue(s)")
    queue = widget.get_by_role("table", name="Ready queue")
    queue.evaluate("list => list.scrollTo(0, list.scrollHeight)")
    expect(queue.get_by_text("n9999")).to_be_in_viewport()
    assert queue.get_by_role("row").count() < 40


def test_the_queue_moves_up_and_down_and_its_rows_still_run_their_own_op(notebook):
    widget = notebook.show("s = models.fan(100); s.step(); s")
    names = widget.get_by_role("table", name="Ready queue").locator("bdi")
    for button, first in [("Step", 1), ("Step", 2), ("Back", 1)]:
        press(widget, button)
        expect(names).to_contain_text([f"n{first + i}" for i in range(6)])
    expect(widget.locator(".os-row[data-state=next] bdi")).to_have_text(["n1"])
    names.nth(2).click()
    expect(names).to_contain_text([f"n{i}" for i in range(1, 8) if i != 3])
    expect(names.filter(has_text=re.compile("^n3$"))).to_have_count(0)


def test_the_frame_with_the_new_count_shows_the_step_and_marks_the_inspector_as_waiting(notebook):
    widget = notebook.show("s = models.diamond(); s.step(); s")
    frame = widget.evaluate("""(root) => new Promise((resolve) => {
        const text = (selector) => root.querySelector(selector).textContent;
        const read = () => resolve([
            ...[".os-counter", ".os-status-line", ".os-row[data-state=next] bdi"].map(text),
            root.querySelector(".os-node[data-state=next]").dataset.name,
            [...root.querySelectorAll("[aria-busy]")].map((panel) => panel.dataset.panel),
        ]);
        const changes = {subtree: true, childList: true, characterData: true};
        new MutationObserver(read).observe(root.querySelector(".os-counter"), changes);
        root.querySelector("[data-command=step]").click();
    })""")
    assert frame == ["2 / 6", 'Next: Neg "right".', "right", "right", ["op", "tensor"]]
    expect(widget.locator(".os-op .os-full-name")).to_have_text("left")
    expect(values(widget)).to_have_text(["1", "3", "5", "4", "6", "8"])
    expect(widget.locator("[aria-busy], [data-stale]")).to_have_count(0)


def test_a_search_goes_to_the_op_and_a_breadcrumb_shows_its_module_alone(notebook):
    widget = notebook.show("opstep.widgets.Graph(models.layers())")
    widget.get_by_placeholder("Find an op").fill("layer.4 n31")
    notebook.page.keyboard.press("Enter")
    expect(node(widget, "/net/layer.4/n31")).to_have_attribute("data-selected", "true")
    expect(node(widget, "/net/layer.4/n31")).to_be_in_viewport()
    press(widget.get_by_role("navigation"), "› layer.4")
    expect(widget.locator(".os-node")).to_have_count(42)


def test_a_signal_is_a_line_and_what_is_not_finite_has_colours_of_its_own(notebook):
    widget = notebook.show("models.identity(np.float32([0, 5, 1, 2]))")
    widget.get_by_role("img", name="Line plot").hover(position={"x": 150, "y": 40})
    expect(widget.locator(".os-readout")).to_have_text("[1] 5")
    widget = notebook.show("models.identity(np.float32([[1, np.nan], [np.inf, -np.inf]]))")
    pixels = widget.locator("canvas").evaluate("canvas => [...canvas.getContext('2d').getImageData(0, 0, 2, 2).data]")
    assert pixels[4:] == [255, 0, 255, 255, 255, 140, 0, 255, 0, 220, 255, 255]
    press(widget, "First NaN")
    expect(widget.locator('td[aria-selected="true"]')).to_have_text("NaN")


def test_an_attention_mask_does_not_hide_the_scores(notebook):
    widget = notebook.show("models.identity(np.float32([[1, -3.4e38], [2, 3]]))")
    canvas, pixels = widget.locator("canvas"), "canvas => [...canvas.getContext('2d').getImageData(0, 0, 2, 2).data]"
    expect(widget.get_by_role("region", name="Tensor")).to_contain_text("≤ 1")
    assert canvas.evaluate(pixels)[8:12] != canvas.evaluate(pixels)[12:]
    widget.get_by_label("Clip outliers").uncheck()
    assert canvas.evaluate(pixels)[8:12] == canvas.evaluate(pixels)[12:]


def test_an_axis_is_made_tiles(notebook):
    widget = notebook.show("models.identity(np.ones((20, 4, 5), np.float32))")
    expect(widget.locator("canvas")).to_have_count(1)
    widget.get_by_label("Use of axis 0").select_option("tiles")
    expect(widget.locator("canvas")).to_have_count(20)


def test_panes_are_resized_by_hand_and_by_key(notebook):
    widget, mouse = notebook.show("models.diamond()"), notebook.page.mouse
    inspector, bar = widget.locator(".os-inspector"), widget.locator(".os-bar[aria-orientation=vertical]")
    bar.hover()
    before = inspector.bounding_box()
    mouse.down()
    mouse.move(before["x"] - 100, before["y"] + 50)
    mouse.up()
    assert inspector.bounding_box()["width"] == pytest.approx(before["width"] + 100, abs=2)
    bar.press("ArrowRight")
    assert before["width"] < inspector.bounding_box()["width"] < before["width"] + 90


def test_the_panels_follow_the_theme(notebook):
    def lightness(part, name):
        colour = part.evaluate("(element, name) => getComputedStyle(element)[name]", name)
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765

    widget, page = notebook.show("models.diamond()"), notebook.page
    for theme, dark in [("JupyterLab Dark", True), ("JupyterLab Light", False)]:
        notebook.command("apputils:change-theme", theme=theme)
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        papers = lightness(widget, "backgroundColor"), lightness(widget.locator(".os-card").first, "fill")
        assert [paper < 0.5 for paper in papers] == [dark, dark] and (lightness(widget, "color") > 0.5) == dark


def test_hostile_names_stay_text(notebook):
    setup = "s = models.hostile(); s.break_at(s.program.ops[2]); s.watch('nan', on='*'); s.seek(4); s"
    widget, page, markup = notebook.show(setup), notebook.page, models.HOSTILE[1]

    def check():
        assert widget.locator("img").count() == 0 and page.evaluate("window.hacked") is None
        assert widget.evaluate("root => root.scrollWidth <= root.clientWidth && root.scrollHeight <= root.clientHeight")

    for tab in ("Ready queue", "Breakpoints", "Profile", "Scope"):
        widget.get_by_role("tab", name=tab).click()
        expect(widget.get_by_role("tabpanel", name=tab)).to_contain_text(markup[:20])
        check()
    widget.get_by_placeholder("Find an op").fill("注意力[0]*")
    expect(widget.locator(".os-search .os-menu")).to_contain_text(models.HOSTILE[3])
    check()
    widget.get_by_role("tab", name="Feed/fetch").click()
    expect(widget.get_by_role("tabpanel", name="Feed/fetch")).to_contain_text(models.HOSTILE[-1][:200])
    notebook.value("s.restart().reason")
    press(widget, "Step")
    for name in models.HOSTILE:
        expect(status(widget)).to_contain_text(f"{markup}/{name[:40]}")
        press(widget, "Step")
        expect(widget.locator(".os-op .os-full-name")).to_have_js_property("textContent", f"{markup}/{name}")
        expect(widget.locator(".os-tensor .os-heading bdi")).to_have_js_property("textContent", name)
        check()


def test_each_panel_works_alone(notebook):
    code = "s = models.diamond(); display(*(getattr(opstep.widgets, name)(s) for name in opstep.widgets.__all__))"
    notebook.show(code)
    page = notebook.page
    expect(page.locator(".opstep")).to_have_count(11)
    press(page.locator('.opstep[data-kind="toolbar"]'), "Step")
    expect(page.get_by_role("status")).to_have_text(['Next: Add "left".'] * 11)


def test_a_view_is_the_same_after_a_reload_and_still_works(notebook):
    widget = notebook.show("s = models.diamond(); s.seek(3); s")
    widget.get_by_role("tab", name="Scope").click()
    node(widget, "left").locator(".os-body").click()
    expect(values(widget).last).to_have_text("8")
    notebook.save_and_reload()
    widget.wait_for()
    expect(widget.get_by_role("tab", name="Scope")).to_have_attribute("aria-selected", "true")
    expect(values(widget).last).to_have_text("8")
    press(widget, "Step")
    expect(node(widget, "join")).to_have_attribute("data-state", "done")


def test_an_output_that_gave_up_on_its_widget_is_drawn_when_that_comes(notebook):
    """The wait that runs out on a busy page after a reload is here made to run out by holding the widget back."""
    notebook.value("__import__('ipywidgets').Widget.close_all()")
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.save_and_reload()
    view = {"application/vnd.jupyter.widget-view+json": {"model_id": "late", "version_major": 2, "version_minor": 0}}
    notebook.start(f"display({view}, raw=True)")
    expect(notebook.page.locator(".jupyter-widgets")).to_contain_text("model not found")
    notebook.start(
        "class Late(opstep.widgets.Toolbar):\n"
        "    def open(self): self._model_id = 'late'; super().open()\n"
        "late = Late(models.diamond())",
        cell=1,
    )
    press(notebook.page.locator(".opstep"), "Step")
    expect(notebook.page.locator(".os-counter")).to_have_text("1 / 6")


def test_diagnose_and_a_click_on_a_finding(notebook):
    widget = notebook.show("s = programs.broken(); s")
    expect(widget.get_by_role("tab", name="Channels")).to_be_hidden()
    widget.get_by_role("tab", name="Findings").click()
    press(widget, "Diagnose")
    widget.get_by_role("list", name="Findings").get_by_role("listitem").click()
    expect(widget.locator('td[aria-selected="true"]')).to_have_text("NaN")


def test_a_deadlock_and_a_hostile_channel_name(notebook):
    widget = notebook.show("s = programs.stuck(models.HOSTILE[1]); s")
    press(widget, "Continue")
    expect(widget.locator(".os-deadlock")).to_contain_text("Deadlock")
    table = widget.get_by_role("table", name="Tasks and channels")
    table.get_by_role("row").filter(has_text=f'waits to send on "{models.HOSTILE[1]}"').click()
    expect(widget.get_by_role("region", name="Tensor")).to_contain_text("It holds 2 of 2")
    assert widget.locator("img").count() == 0


def test_an_image_is_hovered_copied_pinned_and_subtracted(notebook):
    widget = notebook.show("run = programs.laid_out(); run.step(); run")
    canvas = widget.locator("canvas")
    corner = "canvas => [...canvas.getContext('2d').getImageData(63, 0, 1, 1).data]"
    assert canvas.evaluate(corner) == [255, 0, 0, 255]
    canvas.hover(position={"x": canvas.bounding_box()["width"] - 2, "y": 2})
    expect(widget.locator(".os-readout")).to_have_text("[0, :, 0, 63] 1, 0, 0")
    notebook.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(widget, "Copy")
    expect(widget.get_by_text("Copied")).to_be_visible()
    assert notebook.page.evaluate("navigator.clipboard.readText()") == "run.scope['x'][0, :, :, :]"
    press(widget, "Pin")
    press(widget, "Diff")
    expect(widget.locator(".os-remarks")).to_contain_text("All elements are equal")


def test_the_graph_exports_hostile_names_as_svg_png_and_dot(notebook):
    widget = notebook.show("s = models.hostile(); opstep.widgets.Graph(s)")
    files = {}
    for kind in ("SVG", "PNG", "DOT"):
        press(widget, "View")
        with notebook.page.expect_download() as download:
            press(widget, kind)
        files[download.value.suggested_filename] = download.value.path().read_bytes()
    assert "注意力[0]*" in files["graph.svg"].decode() and "注意力[0]*" in files["graph.dot"].decode()
    width = int(re.search(rb'width="(\d+)"', files["graph.svg"])[1])
    assert files["graph.png"][1:4] == b"PNG" and int.from_bytes(files["graph.png"][16:20]) == 2 * width
    assert notebook.page.evaluate("window.hacked") is None


def test_the_graph_shows_findings_and_colours_and_unfolds_in_place(notebook):
    widget = notebook.show(
        "from tests.widgets.graph_models import bad_root; s = bad_root(); s.cont(); s.explain('v119', 1); "
        "opstep.widgets.Graph(s)"
    )
    press(widget, "Fold everything")
    expect(node(widget, "net/layer.1")).to_have_attribute("data-finding", "fault")
    expect(node(widget, "aside")).to_have_attribute("data-lit", "false")
    press(widget, "View")
    widget.get_by_label("Colour by").select_option("memory")
    expect(widget.get_by_role("group", name="Legend")).to_contain_text("320 B")

    def at_rest(part):
        widget.locator(".os-sliding").evaluate("pan => Promise.allSettled(pan.getAnimations().map(a => a.finished))")
        return part.bounding_box()

    before = at_rest(node(widget, "net/layer.1").locator(".os-card"))
    node(widget, "net/layer.1").locator(".os-body").click()
    expect(node(widget, "/net/layer.1/n4")).to_have_attribute("data-finding", "fault")
    after = at_rest(widget.locator(".os-cluster").last)
    assert after["y"] == pytest.approx(before["y"], abs=2)
    assert after["x"] + after["width"] / 2 == pytest.approx(before["x"] + before["width"] / 2, abs=2)


def test_keys_step_the_focused_debugger_and_leave_the_notebook_alone(notebook):
    notebook.show("s, other = models.diamond(), models.diamond(); display(s, other)")
    page, cells = notebook.page, notebook.page.locator(".jp-Cell")
    first, second = (page.locator(".opstep").nth(index) for index in (0, 1))
    press(first, "Step")
    for key, counter in [("s", 2), ("n", 3), ("b", 2), ("c", 6), ("b", 5), ("Shift+C", 0)]:
        page.keyboard.press(key)
        expect(first.locator(".os-counter")).to_have_text(f"{counter} / 6")
        expect(first.get_by_role("button", name="Pause")).to_be_disabled()
    first.get_by_placeholder("Find an op").press_sequentially("abs")
    expect(first.get_by_placeholder("Find an op")).to_have_value("abs")
    press(second, "Step")
    for key in "axdds":  # In the notebook, the first four add, cut and delete cells.
        page.keyboard.press(key)
    expect(second.locator(".os-counter")).to_have_text("2 / 6")
    assert notebook.value("[s.position, other.position]") == [0, 2]
    expect(cells).to_have_count(2)


def test_a_rerun_stops_the_run_that_was_on_the_page(notebook):
    widget = notebook.show("s = first = models.endless(); s")
    press(widget, "Continue")
    wait_for_progress(widget)
    notebook.show("s = models.diamond(); s")
    assert notebook.value("first.stop.reason") == "paused"


def test_at_900_px_nothing_sticks_out_and_every_control_has_a_name(notebook):
    page, size = notebook.page, notebook.page.viewport_size
    page.set_viewport_size({**size, "width": 900})
    try:
        widget = notebook.show("s = models.diamond(); s.break_at('root'); s.seek(3); s")
        for tab in widget.get_by_role("tab").all():
            expect(tab).to_be_in_viewport(ratio=0.99)
            tab.click()
            expect(tab).to_have_attribute("aria-selected", "true")
            roles = "button|textbox|searchbox|combobox|checkbox|spinbutton|slider|tab|table|grid|img"
            assert re.findall(rf"- (?:{roles})(?! \")\b.*", widget.aria_snapshot()) == []
        widget = notebook.show("s = models.deep(); s.step(); s")
        expect(widget.locator(".os-crumb")).to_have_count(6)
        last, search = widget.locator(".os-crumb").last.bounding_box(), widget.get_by_label("Find an op").bounding_box()
        assert last["x"] + last["width"] <= search["x"]
        panes = widget.locator(".os-toolbar, .os-inspector, .os-tab-strip, .os-crumbs")
        assert not any(panes.evaluate_all("all => all.map((pane) => pane.scrollWidth > pane.clientWidth)"))
    finally:
        page.set_viewport_size(size)


def burst(element, key, times):
    """Key presses that all come before the first is answered."""
    element.evaluate(
        """(element, [key, times]) => {
            for (let i = 0; i < times; i++) element.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
        }""",
        [key, times],
    )


def chosen_cell(widget):
    return widget.locator('td[aria-selected="true"]')


def test_no_arrow_press_is_lost_and_tab_keeps_what_was_typed(notebook):
    widget = notebook.show("s = models.identity(np.arange(400, dtype=np.float32).reshape(20, 20)); s")
    keyboard, grid = notebook.page.keyboard, widget.get_by_role("grid", name="Values")
    widget.locator("canvas").click(position={"x": 2, "y": 2})
    keyboard.press("ArrowDown")
    expect(chosen_cell(widget)).to_have_text("20")
    burst(grid, "ArrowRight", 12)
    expect(chosen_cell(widget)).to_have_text("32")
    keyboard.press("Enter")
    keyboard.type("-7")
    keyboard.press("Tab")
    expect(chosen_cell(widget)).to_have_text("33")
    assert notebook.value("float(s.scope['x'][1, 12])") == -7
    widget = notebook.show("s = models.chain(30); s")
    burst(widget.get_by_role("slider", name="Timeline"), "ArrowRight", 9)
    expect(widget.locator(".os-counter")).to_have_text("9 / 32")


def test_number_fields_apply_their_arrows_and_never_keep_a_refused_number(notebook):
    def enter(field, text):
        field.fill(text)
        field.press("Enter")

    widget = notebook.show("s = models.doubling(); s.run_to('keep'); s")
    iteration, axis = widget.get_by_label("Iteration", exact=True), widget.get_by_label("Index on axis 0")
    enter(axis, "7")
    expect(axis).to_have_value("1")
    expect(chosen_cell(widget)).to_have_text("6")
    iteration.press("ArrowUp")
    iteration.press("ArrowUp")
    expect(status(widget)).to_contain_text("Iteration 2")
    enter(iteration, "99")
    expect(widget.locator(".os-refusal")).to_contain_text("has 5 iterations")
    expect(iteration).to_have_value("2")
    press(widget, "Continue")
    expect(status(widget)).to_have_text("Finished.")
    enter(widget.get_by_label("Find an op"), "double")
    run = widget.get_by_label("Run of this op to look at")
    expect(run).to_be_visible()
    expect(values(widget)).to_have_text(["32", "96"])
    run.press("ArrowDown")
    expect(values(widget)).to_have_text(["16", "48"])
    enter(run, "50")
    expect(run).to_have_value("3")

    widget = notebook.show("programs.listed()")
    enter(widget.get_by_label("Item", exact=True), "9")
    expect(widget.get_by_label("Item", exact=True)).to_have_value("2")
    expect(values(widget)).to_have_text(["5", "6"])


def test_a_peak_and_a_ring_lead_to_their_own_element(notebook):
    widget = notebook.show("x = np.zeros(100_000, np.float32); x[40_007] = 9; models.identity(x)")
    plot = widget.get_by_role("img", name="Line plot")
    plot.hover(position={"x": plot.bounding_box()["width"] * 0.4 + 2, "y": 10})
    expect(widget.locator(".os-readout")).to_have_text("[40007] 9")
    widget = notebook.show("x = np.zeros((1100, 900), np.float32); x[701, 333] = np.nan; models.identity(x)")
    widget.locator(".os-ring").click(position={"x": 2, "y": 3})
    expect(chosen_cell(widget)).to_have_attribute("data-index", "701,333")


def test_tiles_take_scales_of_their_own_and_an_image_keeps_its_aspect(notebook):
    widget = notebook.show("models.identity(np.float32([[[0, 1]] * 2, [[0, 1000]] * 2]))")
    brightest = "canvas => [...canvas.getContext('2d').getImageData(1, 0, 1, 1).data]"
    first, second = widget.locator("canvas").all()
    assert first.evaluate(brightest) != second.evaluate(brightest)
    widget.get_by_label("Scale each tile").check()
    assert first.evaluate(brightest) == second.evaluate(brightest)
    for height, width in [(200, 40), (16, 400)]:
        widget = notebook.show(f"models.identity(np.ones((1, 1, {height}, {width}), np.float32))")
        box = widget.locator("canvas").bounding_box()
        assert box["width"] / box["height"] == pytest.approx(width / height, rel=0.05)


def test_lists_keep_their_rows_when_sorted_and_cards_keep_what_was_typed(notebook):
    widget = notebook.show("s = models.chain(300); s.cont(); opstep.widgets.Profile(s)")
    table = widget.get_by_role("table", name="Profile")
    table.evaluate("list => list.scrollTo(0, 4000)")
    expect(table.locator(".os-rows")).not_to_have_css("top", "0px")
    widget.get_by_label("Order").select_option("bytes")
    expect(table.locator(".os-rows")).to_have_css("top", "0px")
    expect(table.locator(".os-rows .os-row").first).to_be_in_viewport()

    widget = notebook.show("s = opstep.debug(models.parse(models.THREE_FEEDS), dict(a=1, b=2, c=3)); s")
    for name, text in zip("abc", ["[1, 2]", "[10, 20]", "[100, 200]"], strict=True):
        widget.get_by_label(f"New value for {name}").fill(text)
    for left in (2, 1, 0):
        widget.get_by_role("button", name="Set", exact=True).first.click()
        expect(widget.locator(".os-port[data-bad]")).to_have_count(left)
    assert notebook.value("[s.cont().reason, s.outputs['y'].tolist()]") == ["done", [111, 222]]


def test_on_a_laptop_a_finding_and_its_element_are_in_sight_and_the_window_can_be_filled(notebook):
    code = "x = np.ones((60, 60), np.float32); x[59, 59] = -1; s = programs.rooted(x); opstep.diagnose(s); s"
    widget = notebook.show(code)
    card = widget.get_by_role("list", name="Findings").get_by_role("listitem").first
    card.click()
    widget.evaluate("root => root.scrollIntoView()")
    expect(chosen_cell(widget)).to_have_text("NaN")
    for part in (widget, card, chosen_cell(widget), widget.locator("canvas")):
        expect(part).to_be_in_viewport(ratio=0.98)
    press(widget, "Fill the window")
    assert widget.bounding_box() == {"x": 0, "y": 0, **notebook.page.viewport_size}
    notebook.page.keyboard.press("Escape")
    assert widget.bounding_box()["x"] > 0


def test_a_comparison_is_three_pictures_with_one_scale_and_one_cursor_and_a_plot(notebook):
    widget = notebook.show(
        "s = models.diamond(); s.set_op('right', function=lambda x: np.where(x == 5, x, -x)); "
        "opstep.compare(s, models.diamond()); s.seek(0); s"
    )
    widget.get_by_role("tab", name="Comparison").click()
    plot = widget.get_by_role("img", name="Error along the run")
    plot.click(position={"x": plot.bounding_box()["width"] / 2, "y": 30})
    expect(widget.locator(".os-counter")).to_have_text("3 / 6")
    press(widget, "Largest difference")
    expect(widget.locator(".os-pane-title")).to_have_text(["This run5", "Reference-5", "Difference10"])
    expect(widget.locator(".os-marker:visible")).to_have_count(3)
    corner = "canvas => String(canvas.getContext('2d').getImageData(2, 1, 1, 1).data)"
    ours, reference, difference = widget.locator("canvas").all()
    before = ours.evaluate(corner)
    assert len({before, reference.evaluate(corner), difference.evaluate(corner)}) == 3
    widget.get_by_label("Magnify the difference").check()
    assert ours.evaluate(corner) != before
    reference.hover(position={"x": reference.bounding_box()["width"] - 3, "y": reference.bounding_box()["height"] - 3})
    expect(widget.locator(".os-readout")).to_have_text("[1, 2] 5 − -5 = 10")
    press(widget, "Sort by step")
    expect(widget.get_by_role("table", name="Comparison").locator("bdi").last).to_have_text("root")


def test_copy_gives_the_name_that_the_session_has_at_the_click(notebook):
    widget = notebook.show("s = models.diamond(); s.step(); s")
    notebook.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    notebook.value("str(globals().update(kept=s, s=models.chain(2)))")
    press(widget, "Copy")
    expect(widget.get_by_text("Copied")).to_be_visible()
    assert notebook.page.evaluate("navigator.clipboard.readText()") == "kept.scope['x'][:, :]"


def test_no_key_gets_out_and_a_file_is_saved_from_a_link_in_the_document(notebook):
    """VS Code acts on every key that propagates, and ignores a link that is not in the document."""
    widget, page = notebook.show("s = models.diamond(); s.step(); s"), notebook.page
    page.evaluate("""() => {
        window.escaped = [];
        for (const type of ["keydown", "keyup"]) window.addEventListener(type, (event) => escaped.push(event.key));
        window.addEventListener("click", ({target}) => target.download && (window.saved = target.download));
    }""")
    widget.get_by_label("Find an op").fill("left")
    page.keyboard.press("Enter")
    page.keyboard.press("b")
    expect(widget.locator(".os-counter")).to_have_text("0 / 6")
    press(widget, "Continue")
    for part in (".os-grid", ".os-canvas", ".os-track", ".os-bar"):
        for key in ("ArrowDown", "ArrowLeft", "a", "Escape", "Control+z"):
            widget.locator(part).first.press(key)
    press(widget, "View")
    with page.expect_download():
        press(widget, "DOT")
    assert page.evaluate("[escaped, window.saved]") == [[], "graph.dot"]
    expect(page.locator(".jp-Cell")).to_have_count(2)


def test_the_panels_work_where_messages_from_threads_are_lost(notebook):
    """As in Colab. The end of a long run comes from a thread."""
    widget = notebook.show("s = programs.slow(); deaf = programs.deaf_to_threads(opstep.widgets.Debugger(s)); deaf")
    expect(node(widget, "double")).to_have_attribute("data-state", "next")
    press(widget, "Continue")
    expect(status(widget)).to_have_text("Finished.")
    expect(values(widget)).to_have_text(["32", "96"])
    assert notebook.value("deaf.lost") > 0


def test_a_restart_is_told_and_a_reopened_notebook_shows_the_last_state(notebook):
    widget, page = notebook.show("s = models.diamond(); s"), notebook.page
    still = page.locator(".opstep-still")
    press(widget, "Continue")
    expect(still).to_contain_text("Step 6. Finished.")
    expect(still).to_be_hidden()
    notebook.restart_kernel()
    expect(widget.locator(".os-silence")).to_contain_text("Run the cell again")
    notebook.save_and_reload()
    expect(page.locator(".jupyter-widgets")).to_contain_text("model not found")
    expect(still).to_contain_text("Step 6. Finished.")
    expect(still.get_by_role("img")).to_be_visible()
    expect(page.get_by_text("model not found")).to_be_hidden()
    notebook.start(IMPORTS)
