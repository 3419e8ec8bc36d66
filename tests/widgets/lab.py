"""A private JupyterLab, driven through the system's Chromium. With FRONT_END=notebook, it is Jupyter Notebook 7."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
PATIENCE = 60
NO_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]
_FRONT_ENDS = {"lab": ("jupyterlab", "/lab/tree"), "notebook": ("notebook", "/notebooks")}
KERNEL = "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel"


def chromium():
    names = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
    return next(filter(None, map(shutil.which, names)), None)


def need_chromium():
    if chromium() is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("The browser tests need Chromium on PATH.")


class Notebook:
    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: "blob:" in (error.stack or "") and self.errors.append(error.stack))
        page.set_default_timeout(PATIENCE * 1000)
        expect.set_options(timeout=PATIENCE * 500)

    def wait_for_kernel(self):
        self.page.wait_for_function(
            f"window.jupyterapp && {KERNEL}?.connectionStatus == 'connected' && {KERNEL}.status == 'idle'"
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
                return (await {KERNEL}.requestExecute(request).done).content.user_expressions.value;
            }}""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def save_and_reload(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        self.page.reload()
        self.wait_for_kernel()

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments])


@contextmanager
def notebook_address():
    """Serve a notebook of two empty cells, whose kernel can import `tests`."""
    cell = {"cell_type": "code", "source": "", "metadata": {}, "outputs": [], "execution_count": None}
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [{**cell, "id": name} for name in ("first", "second")]
    content = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    app, page = _FRONT_ENDS[os.environ.get("FRONT_END", "lab")]
    command = [sys.executable, "-m", app, "--no-browser", "--allow-root", "--port=0"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "debug.ipynb").write_text(json.dumps(content))
        with server(command, Path(folder), PYTHONPATH=str(ROOT)) as url:
            yield urlsplit(url)._replace(path=f"{page}/debug.ipynb").geturl()


@contextmanager
def notebook(**window):
    """Such a notebook, open and with an idle kernel."""
    with notebook_address() as address, browser(address, **window) as opened:
        yield opened


@contextmanager
def browser(url, width=1366, height=768, scale=1):
    """The notebook that an address leads to."""
    with sync_playwright() as playwright:
        process = playwright.chromium.launch(executable_path=chromium(), args=NO_NETWORK)
        opened = Notebook(process.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale))
        opened.page.goto(url)
        opened.wait_for_kernel()
        opened.page.evaluate("jupyterapp.shell.collapseLeft()")
        yield opened
        process.close()


@contextmanager
def server(command, folder, **variables):
    """Run a command that starts Jupyter, with settings of its own in `folder`, and give the address that it prints."""
    settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"fetchNews": "false"}')
    offline = {
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    }
    exposed = {"expose_app_in_browser": True}
    config = {"ServerApp": {"ip": "127.0.0.1"}, "LabApp": offline | exposed, "JupyterNotebookApp": exposed}
    (folder / "config/jupyter_server_config.json").write_text(json.dumps(config))
    private = {f"JUPYTER_{name.upper()}_DIR": str(folder / name) for name in ("config", "data", "runtime")}
    environment = os.environ | private | {"IPYTHONDIR": str(folder / "ipython")} | variables
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 2 * PATIENCE
        while not (printed := re.search(r"is running at:\n.*?(http://\S+)\n", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield printed[1]
    finally:
        process.terminate()
        process.wait(PATIENCE)
