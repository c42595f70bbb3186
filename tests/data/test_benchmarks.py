import base64
import logging
import traceback
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler

import pooch
import pytest
from hub_server import LoopbackServer
from huggingface_hub import constants

from cabkgc_hf import train
from cabkgc_hf.data.benchmarks import downloads
from cabkgc_hf.data.benchmarks.loading import BENCHMARKS
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError

pytestmark = pytest.mark.usefixtures("cache")


class WrongChecksumHandler(SimpleHTTPRequestHandler):
    content_length = 5

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(self.content_length))
        self.end_headers()
        self.wfile.write(b"wrong")


class TruncatedResponseHandler(WrongChecksumHandler):
    content_length = 5000


def serve_directory(directory):
    return LoopbackServer(partial(SimpleHTTPRequestHandler, directory=directory))


def list_cached_files(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_name_and_directory_load_equal_data(name, benchmark_data, upstream):
    descriptions = name == "wn18rr"
    by_name = load_data(name, descriptions=descriptions, mirror=upstream)
    from_directory = load_data(benchmark_data / name, descriptions=descriptions)
    assert by_name == from_directory
    assert len(by_name.false_facts) == (1827 if name == "codex-s" else 0)
    assert list(by_name.entity_names) == list(from_directory.entity_names)


def test_download_is_cached_and_corrupt_cache_entry_is_replaced(
    upstream, cache, monkeypatch, capsys
):
    with serve_directory(upstream) as server:
        expected = load_data("Nations", mirror=server.url)
        captured = capsys.readouterr()
        assert captured.out == ""
        assert "100%" in captured.err
        assert load_data("nations") == expected  # the default mirror here refuses connections
        (archive,) = list_cached_files(cache)
        archive.write_bytes(b"damaged")
        monkeypatch.setenv("CABKGC_MIRROR", server.url + "/")
        assert load_data("nations") == expected


@pytest.mark.parametrize(
    ("handler", "message"),
    [(WrongChecksumHandler, "checksum"), (TruncatedResponseHandler, "broke off")],
)
def test_failed_download_leaves_cache_empty(handler, message, cache):
    with LoopbackServer(handler) as server, pytest.raises(CabKgcError, match=message):
        load_data("nations", mirror=server.url)
    assert list_cached_files(cache) == []


def test_connection_error_mentions_mirror_variable(dead_url):
    with pytest.raises(CabKgcError, match=r"no connection.*CABKGC_MIRROR"):
        load_data("nations", mirror=dead_url)


def test_file_missing_from_mirror_raises(tmp_path):
    with pytest.raises(CabKgcError, match="No such file"):
        load_data("nations", mirror=tmp_path)
    with serve_directory(tmp_path) as server, pytest.raises(CabKgcError, match="404"):
        load_data("nations", mirror=server.url)


@pytest.fixture
def fetch_with_logs(caplog, capsys, monkeypatch):
    """Return a function that downloads a file and returns its output, logs and traceback."""
    monkeypatch.setattr(pooch.get_logger(), "handlers", [caplog.handler])
    caplog.set_level(logging.DEBUG)

    def fetch_file(mirror):
        error_text = ""
        try:
            downloads.fetch_file(
                downloads.PinnedFile("a/b.txt", sha256(b"wrong").hexdigest()), mirror
            )
        except CabKgcError as error:
            error_text = "".join(traceback.format_exception(error))
        return caplog.text + "".join(capsys.readouterr()) + error_text

    return fetch_file


def test_mirror_credentials_are_sent_and_not_logged(fetch_with_logs, cache):
    received_requests = []

    class RecordingHandler(WrongChecksumHandler):
        def log_request(self, *_):
            received_requests.append((self.path, self.headers["Authorization"]))

    with LoopbackServer(RecordingHandler) as server:
        output = fetch_with_logs(server.url.replace("//", "//me:SECRET@") + "/x/?token=SECRET")
    credentials = base64.b64encode(b"me:SECRET").decode()
    assert received_requests == [("/x/a/b.txt?token=SECRET", f"Basic {credentials}")]
    assert f"http://***@127.0.0.1:{server.server_port}/x/a/b.txt" in output
    assert "SECRET" not in output and len(list_cached_files(cache)) == 1


class NotFoundHandler(WrongChecksumHandler):
    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("http://me:SECRET@{server}", "answered 404"),
        ("http://SECRET@{server}?token=SECRET", "answered 404"),
        ("http://{server}?token=a@SECRET", "answered 404"),
        ("http://me:SECRET@{closed}/?token=SECRET", "no connection"),
        ("http://me:SECRET/SECRET@{closed}", "percent-encode"),
        ("http://me:SECRET#SECRET@{closed}", "percent-encode"),
        ("http://me:SECRET?SECRET@{closed}", "percent-encode"),
        ("ftp://me:SECRET@{closed}", "not a valid HTTP"),
        ("me:SECRET@{closed}", "No such file"),
    ],
)
def test_mirror_credentials_are_not_in_errors(template, message, fetch_with_logs, dead_url):
    with LoopbackServer(NotFoundHandler) as server:
        hosts = {"server": server.url, "closed": dead_url}
        hosts = {name: url.removeprefix("http://") for name, url in hosts.items()}
        output = fetch_with_logs(template.format(**hosts))
    assert message in output and "SECRET" not in output


def test_mirror_credentials_are_not_saved(upstream, tmp_path):
    with serve_directory(upstream) as server:
        mirror = server.url.replace("//", "//me:SECRET@") + "?token=SECRET"
        train("nations", tmp_path / "model", mirror=mirror, effort=0, name_encoder=None)
    assert not [path for path in (tmp_path / "model").iterdir() if b"SECRET" in path.read_bytes()]


def test_offline_mode_blocks_download(monkeypatch, dead_url):
    monkeypatch.setattr(downloads, "UPSTREAM_URL", dead_url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("CABKGC_MIRROR")
    with pytest.raises(CabKgcError, match="HF_HUB_OFFLINE"):
        load_data("nations")
