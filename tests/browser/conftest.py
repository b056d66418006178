import shutil

import pytest

from tests.browser.site import KEY, TIMEOUT, Site
from tests.support.cluster import Cluster
from tests.support.network import steady_addresses
from tests.support.tools import missing
from tests.support.traps import Trap
from towline.comm.secrets import API_KEY, JOIN_TOKEN

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        missing("needs Chromium on the PATH: install one, such as Debian's `chromium`")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT)
    # For a module, not the session: while Playwright runs, this thread can start no other event loop.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_QUIET, "--disable-gpu"])


@pytest.fixture(scope="module")
def _site(browser, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("site")
    secrets = {API_KEY: KEY, JOIN_TOKEN: "join-51d0c7"}
    with Cluster(folder / "state", env=secrets, headers={"Authorization": f"Bearer {KEY}"}) as cluster:
        yield Site(cluster.start_coordinator(), tiny_model, Trap(folder / "trap"))


@pytest.fixture
def site(_site):
    """A coordinator with keys, and the tiny model on two stages."""
    _site.make_whole()
    yield _site
    _site.trap.release()


@pytest.fixture
def visit(browser):
    """Opens a coordinator's page, which must then ask no other origin for anything, and log no error."""
    contexts, faults = [], []

    def visit(cluster, fragment="", key=None, **options):
        contexts.append(browser.new_context(locale="en-GB", **options))
        contexts[-1].set_default_timeout(TIMEOUT)
        page = contexts[-1].new_page()

        def check(request):
            if not request.url.removeprefix("blob:").startswith(f"{cluster.url}/") or KEY in request.url:
                faults.append(request.url)

        page.on("request", check)
        page.on("pageerror", faults.append)
        page.on("console", lambda it: it.type == "error" and "Failed to load" not in it.text and faults.append(it.text))
        page.goto(f"{cluster.url}/{fragment}")
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        return page

    with steady_addresses():
        yield visit
        for context in contexts:
            context.close()
    assert faults == []
