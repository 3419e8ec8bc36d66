"""Make debugger.png: `python -m docs.images.make_debugger`. It needs Chromium, and downloads MiniLM."""

from pathlib import Path

from playwright.sync_api import expect

from tests.widgets import lab

CELL = """
import opstep
from tests.real_models import model_path, tokens

s = opstep.debug(model_path("minilm"), tokens(24))
s.break_at(type="Softmax")
s
"""

with lab.notebook(width=1320, height=960, scale=1.5) as notebook:
    debugger = notebook.show(CELL)
    for layer in range(3):
        debugger.get_by_role("button", name="Continue").click()
        expect(debugger.get_by_role("status")).to_contain_text(f"layer.{layer}/attention/self/Softmax")
    debugger.get_by_role("button", name="Step", exact=True).click()
    debugger.get_by_role("tab", name="Scope").click()
    expect(debugger.get_by_role("table", name="Scope")).to_contain_text("Softmax_output_0")
    notebook.page.mouse.move(0, 0)
    debugger.screenshot(path=Path(__file__).with_name("debugger.png"), animations="disabled")
