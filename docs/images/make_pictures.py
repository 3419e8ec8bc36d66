"""Make the pictures in this folder: `python -m docs.images.make_pictures`. It needs Chromium, and downloads MiniLM."""

from pathlib import Path

from playwright.sync_api import expect

from tests.widgets import lab

IMPORTS = "import opstep\nfrom tests.real_models import model_path, tokens\n"
ATTENTION = """
s = opstep.debug(model_path("minilm"), tokens(24))
s.break_at(type="Softmax")
s
"""
COMPARISON = """
s = opstep.debug(model_path("minilm-int8"), tokens(24))
opstep.compare(s, opstep.debug(model_path("minilm"), tokens(24)))
s
"""


def opened(notebook, cell):
    debugger = notebook.show(IMPORTS + cell)
    debugger.get_by_role("button", name="Fill the window").click()
    return debugger


def save(notebook, path):
    expect(notebook.page.locator(".opstep [aria-busy]")).to_have_count(0)
    notebook.page.mouse.move(900, 15)
    notebook.page.screenshot(path=path, animations="disabled")


def attention(notebook):
    debugger = opened(notebook, ATTENTION)
    for layer in range(3):
        debugger.get_by_role("button", name="Continue").click()
        expect(debugger.get_by_role("status")).to_contain_text(f"layer.{layer}/attention/self/Softmax")
    debugger.get_by_role("button", name="Step", exact=True).click()
    debugger.get_by_role("tab", name="Scope").click()
    expect(debugger.get_by_role("table", name="Scope")).to_contain_text("Softmax_output_0")


def comparison(notebook):
    debugger = opened(notebook, COMPARISON)
    debugger.get_by_role("tab", name="Comparison").click()
    debugger.get_by_role("row").filter(has_text="suspect").first.click()
    debugger.get_by_role("button", name="Largest difference").click()
    expect(debugger.get_by_role("button", name="Next largest")).to_be_visible()


if __name__ == "__main__":
    with lab.notebook(scale=1.5) as notebook:
        for name, arrange in [("debugger", attention), ("comparison", comparison)]:
            arrange(notebook)
            save(notebook, Path(__file__).with_name(f"{name}.png"))
