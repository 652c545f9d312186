"""Headless Chromium and a real JupyterLab on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from playwright.sync_api import sync_playwright

from tests.support.needs import require

PATIENCE = 90


@contextmanager
def chromium():
    """The system's Chromium, or else Playwright's own."""
    require("browser")
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(path).exists():
            pytest.skip("Chromium is missing: apt install chromium, or playwright install chromium")
        browser = playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def offline_page(browser, width=1280, height=1000, **options):
    """A page that can reach only files and loopback.

    ``page.refused`` lists what else it asked for, and ``page.errors`` what its scripts threw.
    """
    context = browser.new_context(viewport={"width": width, "height": height}, **options)
    page = context.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    page.refused, page.errors = [], []

    def is_outside(url):
        parts = urlsplit(url)
        return parts.scheme not in ("file", "data", "blob") and parts.hostname != "127.0.0.1"

    def refuse(route):
        page.refused.append(route.request.url)
        route.abort()

    context.route(is_outside, refuse)
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    try:
        yield page
    finally:
        context.close()


class Lab:
    """A running JupyterLab whose root is ``folder``."""

    def __init__(self, folder, url, token):
        self.folder, self.url, self.token = folder, url, token

    def run(self, page, cells):
        """Open a new notebook of these cells and run them all."""
        name = f"n{secrets.token_hex(3)}"
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python"}
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        page.goto(f"{self.url}lab/workspaces/{name}/tree/{name}.ipynb?token={self.token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
            " === 'idle'"
        )
        page.evaluate("jupyterapp.shell.collapseLeft()")
        self.command(page, "notebook:run-all-cells")
        errors = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]').all_inner_texts()
        assert not errors, errors
        return self.folder / f"{name}.ipynb"

    def command(self, page, name, **arguments):
        page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )

    def use_theme(self, page, theme):
        self.command(page, "apputils:change-theme", theme=f"JupyterLab {theme.title()}")
        page.wait_for_selector(f'[data-jp-theme-name$="{theme.title()}"]', state="attached")
        page.wait_for_selector("#jupyterlab-splash", state="detached")


@contextmanager
def jupyterlab(folder):
    """Start JupyterLab with settings of its own, and with its news and update checks off."""
    folder, token = Path(folder), secrets.token_hex(16)
    home = folder / ".jupyter"
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        path = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    environment = os.environ | {name: str(home / place) for name, place in places.items()}
    with open(home / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield Lab(folder, _address(server, home), token)
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


def _address(server, home):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline and server.poll() is None:
        for path in home.glob("runtime/jpserver-*.json"):
            if (text := path.read_text()).rstrip().endswith("}"):
                return json.loads(text)["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'log').read_text()}")
