"""A real Jupyter server, on loopback with a token, in a real Chromium. conftest.py has the fixtures that share them."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from support.waiting import until

CHROMIUM_ARGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PATIENCE = 90
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}
_SERVER_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--expose-app-in-browser",
    "--JupyterNotebookApp.expose_app_in_browser=True",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port=0",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
_ADD_CELL = """source => {
    const notebook = jupyterapp.shell.currentWidget.content, index = notebook.widgets.length - 1;
    notebook.model.sharedModel.insertCell(index, {cell_type: "code", source, metadata: {trusted: true}});
    return index;
}"""
DROP_THREAD_PUSHES = """
    import threading

    def drop_thread_pushes(session=get_ipython().kernel.session):
        send = session.send
        running = [True]
        get_ipython().events.register("pre_run_cell", lambda *_: running.append(True))
        get_ipython().events.register("post_run_cell", lambda *_: running.clear())

        def filtered(stream, message, *arguments, **options):
            kind = message if isinstance(message, str) else message["header"]["msg_type"]
            is_lost = not running and threading.current_thread() is not threading.main_thread()
            if not (is_lost and kind in ("comm_msg", "update_display_data")):
                return send(stream, message, *arguments, **options)

        session.send = filtered

    drop_thread_pushes()
"""
"""A cell after which, as in Colab, nothing that a thread sends between cells reaches the page."""
_HAS_FAILED = """index => jupyterapp.shell.currentWidget.content.widgets[index].model.outputs.toJSON()
    .some(output => output.output_type === "error")"""
_SELECT_CELL = "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }"


class Notebook:
    """One notebook, open in a tab of its own."""

    def __init__(self, page, path):
        self.page = page
        self.path = path
        self.errors = []
        """The exceptions that scripts have left uncaught."""
        page.on("pageerror", lambda error: self.errors.append(error))
        self.messages = []
        """The frames that the kernel has sent to this tab."""
        page.on("websocket", self._listen)

    def _listen(self, socket):
        if "/channels" in socket.url:
            socket.on("framereceived", lambda frame: self.messages.append(frame))

    def command(self, name):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea")

    def start(self, source):
        """Adds a cell and sets it running. Gives its index."""
        index = self.page.evaluate(_ADD_CELL, textwrap.dedent(source).strip())
        self.cell(index).locator(".jp-InputPrompt").wait_for(state="attached")
        self.page.evaluate(_SELECT_CELL, index)
        self.command("notebook:run-cell")
        return index

    def finish(self, index):
        prompt = self.cell(index).locator(".jp-InputPrompt")
        self.until(lambda: any(letter.isdigit() for letter in prompt.text_content()), f"cell {index} to end")

    def interrupt(self, index):
        self.command("notebook:interrupt-kernel")
        self.finish(index)

    def run(self, source):
        """Adds a cell and runs it to its end, which must be a good one. Gives its index."""
        index = self.start(source)
        self.finish(index)
        assert not self.page.evaluate(_HAS_FAILED, index), self.text(index)
        return index

    def text(self, index):
        return self.output(index).inner_text()

    def until(self, condition, what):
        return until(condition, what, seconds=PATIENCE, sleep=lambda: self.page.wait_for_timeout(200))

    def save(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
        return json.loads(self.path.read_text(encoding="utf-8"))

    def export(self):
        """Saves the notebook, and converts it to HTML as nbconvert does. Gives the page's path."""
        import nbconvert

        self.save()
        html, _ = nbconvert.HTMLExporter().from_filename(str(self.path))
        self.path.with_suffix(".html").write_text(html, encoding="utf-8")
        return self.path.with_suffix(".html")

    def restart_kernel(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def reload(self):
        """Reloads the tab, and doesn't wait for the kernel, which may be busy."""
        self.page.reload()
        self.page.wait_for_function("() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def resize(self, width, *, sidebar=False):
        """`sidebar` is whether the file browser is open, as it is for a new user."""
        self.page.set_viewport_size({"width": width, "height": self.page.viewport_size["height"]})
        self.page.evaluate(f"() => jupyterapp.shell.{'expandLeft' if sidebar else 'collapseLeft'}?.()")
        self.page.evaluate("() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def set_theme(self, *, dark):
        """Changes the theme for every later tab too, because it is a setting."""
        theme = f"JupyterLab {'Dark' if dark else 'Light'}"
        self.page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", theme)
        self.page.locator(f"body[data-jp-theme-name='{theme}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def close(self):
        """Ends the kernel too, so that nothing can be fetched from it when the file is next opened."""
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.close()


class Lab:
    def __init__(self, browser, url, token, folder):
        self.browser = browser
        self.folder = folder
        self._url = url
        self._token = token

    def create(self, name, **options):
        import nbformat

        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.folder / name)
        return self.open(name, **options)

    def open(self, name, *, width=1200, height=1100, scale=1, app="lab"):
        """`app` is "lab" for JupyterLab, or "notebook" for Notebook 7."""
        page = self.browser.new_page(
            viewport={"width": width, "height": height},
            device_scale_factor=scale,
        )
        page.set_default_timeout(1000 * PATIENCE)
        notebook = Notebook(page, self.folder / name)
        place = {"lab": f"lab/workspaces/{secrets.token_hex(4)}/tree", "notebook": "notebooks"}[app]
        page.goto(f"{self._url}{place}/{name}?token={self._token}")
        page.wait_for_function(
            "() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        page.evaluate("() => jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        return notebook


@contextlib.contextmanager
def running_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGS)
        yield browser
        browser.close()


def open_file(browser, path, *, width=1200, height=1100, dark=False, scripts=True):
    """Opens an HTML file with the network cut off. Gives the page, whose `fetched` lists what it tried to fetch."""
    page = browser.new_page(
        viewport={"width": width, "height": height},
        color_scheme="dark" if dark else "light",
        java_script_enabled=scripts,
    )
    page.fetched = []

    def refuse(route):
        page.fetched.append(route.request.url)
        route.abort()

    page.route(lambda url: url.startswith("http"), refuse)
    page.goto(Path(path).as_uri())
    return page


def colab_packages():
    """The folder with Colab's versions of ipykernel, ipywidgets and anywidget, which `.ci/run` installs."""
    if not (folder := os.environ.get("NBROLLOUT_COLAB_PACKAGES")):
        pytest.skip("NBROLLOUT_COLAB_PACKAGES is not set.")
    return Path(folder)


@contextlib.contextmanager
def running_lab(browser, home: Path, *, packages: Path | None = None):
    """Keeps all of Jupyter's state, its record of trusted notebooks included, under `home`.

    What is installed in the folder `packages` goes in front, in the kernels and among the browser's extensions.
    """
    pytest.importorskip("jupyterlab")
    folder = home / "notebooks"
    token = secrets.token_hex(16)
    folder.mkdir(parents=True)
    places = ["JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME", "JUPYTERLAB_SETTINGS", "JUPYTERLAB_WORKSPACES"]
    environ = {**os.environ, **{f"{place}_DIR": str(home / place) for place in places}}
    environ |= {"IPYTHONDIR": str(home / "ipython"), "JUPYTER_TOKEN": token}
    if packages is not None:
        search_path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": argv, "display_name": "Python 3", "language": "python", "env": {"PYTHONPATH": search_path}}
        first = home / "first"
        (first / "kernels" / "python3").mkdir(parents=True)
        (first / "kernels" / "python3" / "kernel.json").write_text(json.dumps(spec))
        environ["JUPYTER_PATH"] = os.pathsep.join([str(first), str(packages / "share" / "jupyter")])
    for plugin, settings in _SETTINGS.items():
        file = home / "JUPYTERLAB_SETTINGS" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    # The tests install nbgrader, whose menu and buttons most users don't have.
    page_config = home / "JUPYTER_CONFIG" / "labconfig" / "page_config.json"
    page_config.parent.mkdir(parents=True)
    page_config.write_text(json.dumps({"disabledExtensions": {"@jupyter/nbgrader": True}}))
    parts = ["formgrader", "validate_assignment", "assignment_list", "course_list"]
    switched_off = {"jpserver_extensions": {f"nbgrader.server_extensions.{part}": False for part in parts}}
    (home / "JUPYTER_CONFIG" / "jupyter_server_config.json").write_text(json.dumps({"ServerApp": switched_off}))
    with (home / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *_SERVER_OPTIONS]
        server = subprocess.Popen(command, cwd=folder, env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def address():
        assert server.poll() is None, (home / "server.log").read_text()
        with contextlib.suppress(OSError, ValueError):
            return json.loads((home / "JUPYTER_RUNTIME" / f"jpserver-{server.pid}.json").read_text())["url"]

    try:
        yield Lab(browser, until(address, "JupyterLab to start", seconds=PATIENCE), token, folder)
    finally:
        family = psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(15)
        server.kill()
        server.wait()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
