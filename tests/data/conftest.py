import socket

import pytest
from huggingface_hub import constants


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Return the path of an empty download cache."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dead_url():
    """Yield the URL of a reserved loopback port that refuses every connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def no_upstream(monkeypatch, dead_url):
    """Default the mirror to `dead_url`, so that no test reaches the real upstream host."""
    monkeypatch.setenv("CABKGC_MIRROR", dead_url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def write(tmp_path):
    """Return a function that writes text or bytes to `tmp_path / name` and returns the path."""

    def write_file(content, name="facts.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def upstream(benchmark_data):
    """Return the directory that serves as a local mirror of the benchmark downloads."""
    return benchmark_data / "upstream"
