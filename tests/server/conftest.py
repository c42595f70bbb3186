import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

import cabkgc_hf

expect.set_options(timeout=60_000)  # the first request may trigger JIT compilation
OFFLINE_CHROMIUM_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Runs the CLI with an audit hook that blocks and reports access to non-loopback hosts.
NETWORK_AUDITED_CLI_SCRIPT = """
import signal, sys
# A job in the background starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
def watch(event, arguments):
    host = {"socket.connect": lambda: arguments[1][0], "socket.bind": lambda: arguments[1][0],
            "socket.getaddrinfo": lambda: arguments[0]}.get(event, lambda: "::1")()
    if host not in ("127.0.0.1", "::1", "localhost"):
        print("outside:", host, file=sys.stderr)
        raise OSError(host)
sys.addaudithook(watch)
from cabkgc_cli.main import main
sys.exit(main())
"""


@pytest.fixture(scope="session")
def people(people_model):
    return cabkgc_hf.load(people_model)


@pytest.fixture
def explorer(people):
    with people.explore(block=False) as server:
        yield server


@pytest.fixture
def http():
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        yield session


@pytest.fixture
def launch():
    """A function that starts a CLI subprocess and returns it with its JSON output."""
    with ExitStack() as cleanup:

        def start_process(*arguments, **options):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [
                sys.executable,
                "-c",
                NETWORK_AUDITED_CLI_SCRIPT,
                *map(str, arguments),
                "--json",
            ]
            process = cleanup.enter_context(subprocess.Popen(command, **pipes, **options))
            cleanup.callback(process.kill)
            return process, json.loads(
                process.stdout.readline() or pytest.fail(process.stderr.read())
            )

        yield start_process


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A browser tab that fails the test on a request to another host or on a JavaScript error."""
    context, errors = browser.new_context(viewport={"width": 1280, "height": 900}), []

    def abort_request(route):
        errors.append(route.request.url)
        route.abort()

    context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", abort_request)
    context.on("weberror", lambda error: errors.append(error.error.message))
    # A resource that the Content Security Policy blocks is never requested, but it is logged.
    context.on(
        "console",
        lambda message: "Content Security" in message.text and errors.append(message.text),
    )
    yield context.new_page()
    context.close()
    assert errors == []
