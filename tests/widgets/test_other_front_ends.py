"""The debugger in marimo, and in JupyterLab under Firefox. Each starts a server and a browser of its own."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.widgets import lab
from tests.widgets.user import wait_until

pytestmark = pytest.mark.slow

MARIMO_NOTEBOOK = """
import marimo

app = marimo.App(width="full")


@app.cell
def _():
    from tests.widgets import programs

    run = programs.slow()
    run
    return (run,)
"""


@pytest.fixture
def marimo_address(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    (tmp_path / "debug.py").write_text(MARIMO_NOTEBOOK)
    (tmp_path / ".marimo.toml").write_text("[runtime]\nauto_instantiate = true\n")
    command = [sys.executable, "-m", "marimo", "edit", "debug.py", "--headless", "--no-token", "--skip-update-check"]
    private = {f"XDG_{name}_HOME": str(tmp_path) for name in ("CONFIG", "STATE")}
    environment = os.environ | private | {"PYTHONPATH": str(lab.ROOT)}
    process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], cwd=tmp_path, env=environment)
    try:
        wait_until(is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait(lab.PATIENCE)


def test_in_marimo_the_debugger_has_its_styles_steps_and_keeps_its_keys(marimo_address):
    lab.need_chromium()
    expect.set_options(timeout=lab.PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=lab.chromium(), args=lab.NO_NETWORK)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.goto(marimo_address)
        widget = page.locator(".opstep")
        expect(widget.locator(".os-node[data-state=next]")).to_have_attribute("data-name", "double")
        assert widget.evaluate("root => root.getRootNode() instanceof ShadowRoot")
        expect(widget.locator(".os-icon").first).to_have_css("width", "14px")
        widget.get_by_role("button", name="Step", exact=True).click()
        expect(widget.get_by_role("grid", name="Values").locator("td")).to_have_text(["2", "6"])
        expect(widget.get_by_label("Python for this slice")).to_have_text("run.scope['twice'][:]")
        page.keyboard.press("b")
        expect(widget.locator(".os-node[data-state=next]")).to_have_attribute("data-name", "double")
        page.keyboard.press("c")
        expect(widget.get_by_role("status")).to_have_text("Finished.")
        expect(widget.get_by_role("grid", name="Values").locator("td")).to_have_text(["32", "96"])
        expect(page.locator(".marimo-cell")).to_have_count(1)
        widget.get_by_role("button", name="Fill the window").click()
        assert widget.bounding_box() == {"x": 0, "y": 0, **page.viewport_size}
        browser.close()


def test_in_firefox_the_debugger_draws_steps_compares_and_fills_the_window():
    from selenium import webdriver
    from selenium.webdriver.support.wait import WebDriverWait

    def until(script):
        return WebDriverWait(driver, 2 * lab.PATIENCE).until(lambda _: driver.execute_script(f"return {script}"))

    def shows(selector, text):
        until(f"[...document.querySelectorAll({selector!r})].map((each) => each.textContent).join() === {text!r}")

    def click(selector):
        until(f"document.querySelector({selector!r})").click()

    firefox, geckodriver = shutil.which("firefox") or shutil.which("firefox-esr"), shutil.which("geckodriver")
    if not firefox or not geckodriver:
        pytest.skip("This needs Firefox and geckodriver on PATH.")
    options = webdriver.FirefoxOptions()
    options.binary_location = firefox
    options.add_argument("-headless")
    service = webdriver.FirefoxService(executable_path=geckodriver)
    code = (
        "import numpy as np, opstep; from tests.widgets import models; s = models.diamond(); "
        "s.set_op('right', function=lambda x: np.where(x == 5, x, -x)); "
        "opstep.compare(s, models.diamond()); s.seek(0); s"
    )
    with lab.notebook_address() as address, webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1366, 854)
        driver.get(address)
        until(f"window.jupyterapp && {lab.KERNEL}?.connectionStatus == 'connected' && {lab.KERNEL}.status == 'idle'")
        driver.execute_script(
            "jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(arguments[0]);"
            "jupyterapp.commands.execute('notebook:run-cell')",
            code,
        )
        until("document.querySelectorAll('.os-node').length === 6")
        click("[aria-label='Fill the window']")
        assert until("document.querySelector('.opstep').offsetWidth") == driver.execute_script("return innerWidth")
        click("[data-command=step]")
        shows(".os-counter", "1 / 6")
        webdriver.ActionChains(driver).send_keys("ss").perform()
        shows(".os-counter", "3 / 6")
        shows(".os-op .os-full-name", "right")
        click("[aria-label='Largest difference']")
        shows(".os-pane-title", "This run5,Reference-5,Difference10")
        click(".os-tab:nth-child(7)")
        until("document.querySelector('.os-error-area path')")
        assert until("document.querySelector('.os-tile canvas').offsetWidth") > 50
        click("[data-command=continue]")
        shows(".os-status-line", "Finished.")
        shows(".os-failure:not(:empty)", "")
        assert until("document.querySelectorAll('.jp-Cell').length") == 2
