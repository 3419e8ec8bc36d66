"""A private JupyterLab, driven through the system's Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
PATIENCE = 60
_NO_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]
_KERNEL = "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel"


def chromium():
    names = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
    return next(filter(None, map(shutil.which, names)), None)


class Notebook:
    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: "blob:" in (error.stack or "") and self.errors.append(error.stack))
        page.set_default_timeout(PATIENCE * 1000)
        expect.set_options(timeout=PATIENCE * 500)

    def wait_for_kernel(self):
        self.page.wait_for_function(
            f"window.jupyterapp && {_KERNEL}?.connectionStatus == 'connected' && {_KERNEL}.status == 'idle'"
        )

    def prepare(self, code, cell=0):
        self.page.evaluate(
            """([code, cell]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = cell;
                notebook.activeCell.model.sharedModel.setSource(code);
            }""",
            [code, cell],
        )

    def start(self, code, cell=0):
        """Put code in a cell and run it, without waiting for the end."""
        self.prepare(code, cell)
        self.command("notebook:run-cell")

    def show(self, code):
        """Run code in the first cell, and give the widget that it displays once that is drawn."""
        self.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
        self.start(code)
        drawn = self.page.locator(".opstep .os-status-line:not(:empty), [data-mime-type$='jupyter.error']")
        drawn.or_(self.page.get_by_text("Traceback (most recent call last)")).first.wait_for()
        assert self.page.locator(".opstep").count(), self.page.locator(".jp-OutputArea").first.inner_text()
        return self.page.locator(".opstep").first

    def value(self, expression):
        """A Python expression's value in the kernel, by way of JSON."""
        reply = self.page.evaluate(
            f"""async (value) => {{
                const request = {{code: '', silent: true, user_expressions: {{value}}}};
                return (await {_KERNEL}.requestExecute(request).done).content.user_expressions.value;
            }}""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments])


@contextmanager
def notebook(width=1280, height=1000, scale=1):
    """A notebook of two empty cells with an idle kernel, which can import `tests`."""
    with tempfile.TemporaryDirectory() as folder, _server(Path(folder)) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=_NO_NETWORK)
        opened = Notebook(browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale))
        opened.page.goto(url)
        opened.wait_for_kernel()
        opened.page.evaluate("jupyterapp.shell.collapseLeft()")
        yield opened
        browser.close()


@contextmanager
def _server(folder):
    cell = {"cell_type": "code", "source": "", "metadata": {}, "outputs": [], "execution_count": None}
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [{**cell, "id": name} for name in ("first", "second")]
    content = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    (folder / "debug.ipynb").write_text(json.dumps(content))
    settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"fetchNews": "false"}')
    token = secrets.token_hex(16)
    private = {f"JUPYTER_{name.upper()}_DIR": str(folder / name) for name in ("config", "data", "runtime")}
    environment = os.environ | private | {"IPYTHONDIR": str(folder / "ipython"), "PYTHONPATH": str(ROOT)}
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    log = folder / "server.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "jupyterlab", *flags]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 2 * PATIENCE
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        port = json.loads(next((folder / "runtime").glob("jpserver-*.json")).read_text())["port"]
        yield f"http://127.0.0.1:{port}/lab/tree/debug.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(PATIENCE)
