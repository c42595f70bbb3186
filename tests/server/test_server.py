"""Server startup, shutdown and access control."""

import json
import re
import signal
import socket
import sys
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from cabkgc_hf import CabKgcError
from cabkgc_hf.server.listener import Server

PATHS = (
    *("/", "/facts", "/search", "/review", "/review/missing", "/review/verdicts.csv", "/rules"),
    *(
        "/review/conflicts",
        "/quality",
        "/static/style.css",
        "/api/health",
        "/api/search",
        "/openapi.json",
    ),
)
VERDICT = {"head": "p0", "relation": "knows", "tail": "p9", "verdict": "accept"}


def get_origin(url):
    return f"http://{urlsplit(url).netloc}"


@pytest.mark.parametrize("command", ["explore", "serve"])
@pytest.mark.slow
def test_command_uses_only_loopback_and_exits_on_sigint(
    command, launch, people_model, tmp_path, http
):
    process, connection_info = launch(command, people_model, "--port", 0, cwd=tmp_path)
    url, token = connection_info["url"], connection_info["token"]
    assert urlsplit(url).hostname == "127.0.0.1" and (token in url) == (command == "explore")
    health = http.get(f"{get_origin(url)}/api/health", headers={"Authorization": f"Bearer {token}"})
    assert health.json() == {
        "status": "ok",
        "model": "people-model",
        "entities": 140,
        "relations": 5,
    }
    assert http.get(get_origin(url), params={"token": token}).status_code == (
        200 if command == "explore" else 404
    )
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout, stderr.strip()) == (130, "", "Stopped.")
    assert not list(tmp_path.iterdir())


def wait_until_refused(address):
    for _ in range(1200):
        with socket.socket() as probe:
            if probe.connect_ex(address):
                return
        time.sleep(0.05)
    pytest.fail(f"{address} still accepts connections")


@pytest.mark.slow
def test_sigterm_answers_the_request_in_flight(launch, people_model):
    process, connection_info = launch("serve", people_model, "--port", 0)
    address = "127.0.0.1", urlsplit(connection_info["url"]).port
    body = json.dumps({"queries": [["p1", "speaks", "?"]]})
    with socket.create_connection(address, 120) as client, client.makefile("rb") as response:
        client.sendall(
            f"POST /api/predict?token={connection_info['token']} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n".encode()
        )
        assert b" 100 " in response.readline()  # the application is now reading the request
        process.terminate()
        wait_until_refused(address)
        client.sendall(body.encode())
        assert (
            b" 200 OK" in (response_bytes := response.read()) and b"probability" in response_bytes
        )
    assert process.communicate(timeout=60) == ("", "") and process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("command", ["explore", "serve"])
def test_environment_token_is_never_printed(
    command, cabkgc, people, people_model, monkeypatch, capsys
):
    monkeypatch.setenv("CABKGC_TOKEN", "hunter2&")
    monkeypatch.setattr(Server, "wait", lambda server: None)
    getattr(people, command)(port=0)
    outputs = ["".join(capsys.readouterr())]
    for options in ([], ["--json"]):
        status, stdout, stderr = cabkgc(command, people_model, "--port", 0, *options)
        assert status == 0
        outputs.append(stdout + stderr)
    assert json.loads(stdout)["token"] is None
    assert all("http://127.0.0.1:" in text and "hunter2" not in text for text in outputs)


def test_printed_url_prompts_for_environment_token(page, people, monkeypatch):
    monkeypatch.setenv("CABKGC_TOKEN", "a&b+c")
    with people.explore(block=False) as server:
        page.goto(re.search(r"http\S+", server.startup_message)[0])
        page.get_by_label("Token").fill("a&b+c")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("people-model")


def test_all_routes_require_token(explorer, http):
    assert http.get(explorer.url).status_code == 200 and not http.cookies
    for path in PATHS:
        for invalid_parameters in ({}, {"token": "é"}, {"token": explorer.token[:-1]}):
            response = http.get(get_origin(explorer.url) + path, params=invalid_parameters)
            assert response.status_code == 401 and "people" not in response.text
    assert (
        http.post(f"{get_origin(explorer.url)}/review/missing", params=VERDICT).status_code == 401
    )


def test_token_is_private_persistent_and_configurable(people, home, monkeypatch):
    with people.explore(block=False) as first:
        assert len(first.token) >= 32
    with people.explore(block=False) as second, people.explore(block=False) as concurrent:
        assert second.url == first.url != concurrent.url
    (token_path,) = home.glob("*/token")
    assert not (token_path.stat().st_mode | token_path.parent.stat().st_mode) & 0o077
    monkeypatch.setenv("CABKGC_TOKEN", "a&b")
    with people.explore(block=False) as server:
        assert server.token == "a&b" and server.url.endswith("token=a%26b")


def test_unlisted_host_header_is_rejected(people, http):
    with people.explore(block=False, allowed_hosts=["graphs.invalid"]) as server:
        for host, status in (
            ("localhost:1", 200),
            ("Graphs.invalid", 200),
            ("elsewhere.invalid", 400),
        ):
            assert http.get(server.url, headers={"Host": host}).status_code == status


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}],
)
def test_cross_origin_verdict_is_rejected(explorer, http, home, headers):
    url = explorer.url.replace("/?", "/review/missing?")
    assert http.post(url, params=VERDICT, headers=headers).status_code == 403
    assert not list(home.glob("*/verdicts.csv"))


def test_verdict_path_rejects_unrelated_file_and_model_directory(people, people_model, tmp_path):
    (triples_path := tmp_path / "facts.csv").write_text("head,relation,tail\na,r,b\n")
    for path, expected_error in (
        (triples_path, "not a file of verdicts"),
        (people_model / "v.csv", "model's directory"),
    ):
        with pytest.raises(CabKgcError, match=expected_error):
            people.explore(block=False, verdicts=path)


def test_busy_or_invalid_port_reports_error(cabkgc, people_model, explorer):
    for port in (urlsplit(explorer.url).port, 70000):
        status, stdout, stderr = cabkgc("explore", people_model, "--port", port)
        assert (status, stdout) == (1, "") and stderr.startswith("error:") and str(port) in stderr


def test_missing_model_releases_port(cabkgc, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    status, _, stderr = cabkgc("explore", tmp_path, "--port", port)
    assert status == 1 and "no model" in stderr
    socket.create_server(("127.0.0.1", port)).close()


def test_missing_dependency_error_names_explore_extra(cabkgc, people_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    status, _, stderr = cabkgc("serve", people_model)
    assert status == 1 and "[explore]" in stderr
