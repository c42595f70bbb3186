"""Download of pinned upstream files into the cache, with SHA-256 verification."""

import logging
import os
import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from cabkgc_hf.errors import CabKgcError

UPSTREAM_URL = "https://raw.githubusercontent.com"
MIRROR_VARIABLE = "CABKGC_MIRROR"
Mirror = str | os.PathLike[str] | None


@dataclass(frozen=True)
class PinnedFile:
    """An upstream file, pinned to a commit and a checksum.

    Attributes:
        path: OWNER/REPOSITORY/COMMIT/PATH, relative to `UPSTREAM_URL` or a mirror.
        sha256: The expected hex digest of the contents.
    """

    path: str
    sha256: str

    @property
    def url(self) -> str:
        """The upstream URL of the file."""
        return f"{UPSTREAM_URL}/{self.path}"


def fetch_file(file: PinnedFile, mirror: Mirror = None) -> Path:
    """Return the path of the cached copy of `file`, downloading it if necessary.

    A download is moved to that path only after its checksum is verified, and the cached copy is
    verified again on each call.

    Args:
        file: The file to fetch.
        mirror: A directory or URL that replaces `UPSTREAM_URL`. The default is the environment
            variable CABKGC_MIRROR.
    """
    import pooch
    from huggingface_hub import constants

    base = os.fspath(mirror or os.environ.get(MIRROR_VARIABLE) or UPSTREAM_URL)
    if base == UPSTREAM_URL and constants.HF_HUB_OFFLINE:
        downloader: Any = _raise_offline_error
    else:
        downloader = partial(_download_file if "://" in base else _copy_file, base, file.path)
    # pooch logs its URL, so only the downloader gets the credentials. The errors are not chained,
    # because those of `requests` quote the whole URL.
    location = f"{_redact_credentials(base).rstrip('/')}/{file.path}"
    try:
        cache_directory = Path(constants.HF_ASSETS_CACHE, "cabkgc_hf", file.sha256[:16])
        name = PurePosixPath(file.path).name
        return Path(
            pooch.retrieve(location, file.sha256, name, cache_directory, downloader=downloader)
        )
    except OSError as error:  # includes the errors of `requests`
        raise CabKgcError(
            f"Cannot fetch {location}: {_describe_error(error)}. Check the network and try again, "
            f"or name a directory or URL that replaces {UPSTREAM_URL} "
            f"with --mirror or {MIRROR_VARIABLE}."
        ) from None
    except ValueError:
        raise CabKgcError(
            f"{location} has the wrong checksum (expected sha256 {file.sha256}), so it was not "
            f"kept. Try again, or name another source with --mirror or {MIRROR_VARIABLE}."
        ) from None


def _redact_credentials(mirror: str) -> str:
    """Return `mirror` without its user, password and query string.

    A URL parser would fail to remove a password that has an unescaped `/`, `?` or `#`.
    """
    scheme = re.match(r"(?:[a-zA-Z]+://)?", mirror)[0]  # type: ignore[index]
    without_query = re.split("[?#]", mirror, maxsplit=1)[0]
    if "@" not in mirror:
        return without_query
    return f"{scheme}***{without_query[mirror.rindex('@') :]}"


def _download_file(mirror: str, path: str, _location: str, target: str, _: Any) -> None:
    import pooch
    from requests.exceptions import InvalidURL

    base, separator, query = mirror.partition("?")
    download = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16)
    # urllib3 logs the query string of each request.
    loggers = [logging.getLogger(f"urllib3.{name}") for name in ("connectionpool", "connection")]
    for logger in loggers:
        logger.addFilter(_redact_query_strings)
    try:
        download(f"{base.rstrip('/')}/{path}{separator}{query}", target, None)
    except ValueError as error:  # which `fetch_file` would report as a wrong checksum
        raise InvalidURL from error
    finally:
        for logger in loggers:
            logger.removeFilter(_redact_query_strings)


def _redact_query_strings(record: logging.LogRecord) -> bool:
    record.msg, record.args = re.sub(r"\?\S+", "?***", record.getMessage()), ()
    return True


def _copy_file(mirror: str, path: str, _location: str, target: str, _: Any) -> None:
    shutil.copyfile(Path(mirror, path).expanduser(), target)


def _raise_offline_error(_location: str, target: str, _: Any) -> None:
    raise OSError("it is not in the cache, and HF_HUB_OFFLINE is set")


def _describe_error(error: OSError) -> str:
    """Return a description of `error` that quotes neither the mirror's URL nor its path."""
    from requests import exceptions

    if isinstance(error, exceptions.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, exceptions.ChunkedEncodingError):
        return "the download broke off"
    if isinstance(error, exceptions.ConnectionError | exceptions.Timeout):
        return "there is no connection"
    if isinstance(error, exceptions.InvalidURL):
        return "it is not a valid HTTP(S) URL (percent-encode any /, ? or # in a password)"
    if isinstance(error, exceptions.RequestException):
        return f"the request failed with {type(error).__name__}"
    return error.strerror or str(error)
