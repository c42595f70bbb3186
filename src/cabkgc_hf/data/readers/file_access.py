"""Detect a file's format, and open it (gzipped or not) within line length and size limits."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from cabkgc_hf.errors import CabKgcError

TEXT, PARQUET, JSON, EXCEL = "delimited text", "Parquet", "JSON", "spreadsheet"
RDF, GRAPHML, OBO, SQLITE = "RDF", "GraphML", "OBO", "SQLite"
XML = "XML"  # GraphML or RDF, depending on the root element
FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".tsv", ".csv", ".txt", ".sif"), TEXT),
    **dict.fromkeys((".parquet", ".pq"), PARQUET),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".srj"), JSON),
    **dict.fromkeys((".sqlite", ".sqlite3", ".db", ".db3", ".s3db"), SQLITE),
    **dict.fromkeys((".xlsx", ".xlsm"), EXCEL),
    **dict.fromkeys((".nt", ".nq", ".ttl", ".n3", ".trig", ".rdf", ".owl", ".jsonld"), RDF),
    ".graphml": GRAPHML,
    ".obo": OBO,
    ".xml": XML,
}
UNSUPPORTED_FORMAT_ADVICE = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Save the spreadsheet as .xlsx or CSV."),
    **dict.fromkeys((".owx", ".ofn", ".omn"), "Save the ontology as RDF/XML or Turtle."),
    **dict.fromkeys((".gexf", ".gml", ".gephi"), "Export the graph as GraphML or CSV."),
    **dict.fromkeys((".sql", ".duckdb", ".mdb", ".accdb"), "Export its tables as CSV or SQLite."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"), "Unpack the archive."),
}


FilePath = str | os.PathLike[str]
_MIB = 1 << 20
MAX_LINE_BYTES = 16 * _MIB
MAX_DECOMPRESSED_BYTES = 32 << 30  # 100 million lines of N-Triples fit
# Triples compress about 5 to 50 times. The ratio detects a decompression bomb within its first
# megabytes.
MAX_COMPRESSION_RATIO = 250
_COMPRESSION_RATIO_EXEMPT_BYTES = 16 * _MIB
# Parquet dictionaries, Excel's shared strings and RDF prefixes store a repeated text once.
MAX_DECODING_RATIO = 1000
_DECODING_RATIO_EXEMPT_BYTES = 256 * _MIB
_CHUNK_BYTES = 1 << 16
_SQLITE_MAGIC = b"SQLite format 3\0"
_UTF8 = "utf-8"
_WINDOWS_1252 = "Windows-1252"
_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Nearly any byte sequence is valid Windows-1252, so other encodings are detected by comparing their
# confidence with it. Files in these encodings are rejected unless the encoding is given.
_COMPETING_ENCODINGS = (
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "cp949", "gb18030"),
)
# Relative to the best encoding: Genève has 0.95 against cp1250's Genčve.
_MIN_RELATIVE_CONFIDENCE = 0.7


def normalize_filename(path: Path) -> Path:
    """Return the file name in lower case, without a .gz suffix."""
    return Path(path.name.lower().removesuffix(".gz"))


def detect_file_format(path: Path) -> str:
    """Return the format by suffix, defaulting to delimited text.

    A directory of Parquet shards counts as one Parquet file.
    """
    suffix = normalize_filename(path).suffix
    if suffix in UNSUPPORTED_FORMAT_ADVICE:
        raise CabKgcError(
            f"Cannot read {suffix} files such as {path}. {UNSUPPORTED_FORMAT_ADVICE[suffix]}"
        )
    if suffix not in FORMAT_BY_SUFFIX and path.is_file():
        with suppress(OSError), path.open("rb") as file:  # reading reports the error
            if file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC:  # it has no standard suffix
                return SQLITE
    return PARQUET if list_parquet_shards(path) else FORMAT_BY_SUFFIX.get(suffix, TEXT)


def list_parquet_shards(directory: Path) -> list[Path]:
    """List the files under `directory`, or return [] if any of them is not Parquet.

    Names that start with "_" or ".", such as Spark's _SUCCESS, are ignored.
    """
    shards = []
    for path in directory.expanduser().rglob("*"):
        names = path.relative_to(directory.expanduser()).parts
        if path.is_file() and not any(name.startswith(("_", ".")) for name in names):
            if FORMAT_BY_SUFFIX.get(path.suffix.lower()) != PARQUET:
                return []
            shards.append(path)
    return sorted(shards)


class InputFile:
    """An input file with encoding detection and size limits.

    Attributes:
        path: The path as given.
        encoding: The encoding in use. If not given, it is detected by `open_text`.
        explicit_encoding: The encoding that the user gave, if any.
    """

    def __init__(self, path: FilePath, encoding: str | None = None) -> None:
        self.path = Path(path)
        self.encoding = encoding
        self.explicit_encoding = encoding
        self._non_ascii_sample = b""  # a sample of the non-ASCII lines
        self._completed_scan_modes: set[bool] = set()

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def open_bytes(self, has_lines: bool = False) -> Iterator[BinaryIO]:
        """Open the decompressed bytes. `has_lines` enforces `MAX_LINE_BYTES`."""
        try:
            with self.path.expanduser().open("rb") as raw_file:
                is_compressed = self.path.name.lower().endswith(".gz")
                file: Any = gzip.GzipFile(fileobj=raw_file) if is_compressed else raw_file
                # A pipe can be read only once.
                if raw_file.seekable() and not self._completed_scan_modes & {has_lines, True}:
                    self._scan_file(file, raw_file, has_lines)
                    file.seek(0)
                yield file
        except FileNotFoundError as error:
            raise CabKgcError(f"The file {self} does not exist. Check the path.") from error
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise CabKgcError(f"Cannot read {self}: {reason}. Check the file.") from error

    @contextmanager
    def open_text(self, has_lines: bool = True) -> Iterator[TextIO]:
        """Open the decoded text. `has_lines` enforces `MAX_LINE_BYTES`."""
        with self.open_bytes(has_lines) as file:
            self.encoding = self.encoding or _detect_encoding(self._non_ascii_sample)
            try:
                text = io.TextIOWrapper(file, "utf-8-sig" if self._is_utf8() else self.encoding)
            except LookupError as error:
                raise CabKgcError(
                    f"There is no encoding {self.encoding!r}. Give --encoding a name such as "
                    "cp1250, cp1251, shift_jis or mac_roman."
                ) from error
            try:
                with text:
                    yield text
            except UnicodeError as error:
                raise self._make_encoding_error() from error

    def _make_encoding_error(self) -> CabKgcError:
        expected = self.explicit_encoding or "UTF-8, UTF-16 or Windows-1252"
        return CabKgcError(
            f'{self} is not {expected} text. Save it as UTF-8 (in Excel, "CSV UTF-8"), or name '
            "its encoding, as in --encoding cp1250 (Central European), cp1251 (Cyrillic) or "
            "cp1254 (Turkish)."
        )

    def describe_encoding(self) -> list[str]:
        """Return a preview note for a non-UTF-8 encoding, with a non-ASCII line to verify it by."""
        if self.encoding is None or self._is_utf8():
            return []
        lines = self._non_ascii_sample.decode(self.encoding, "ignore").splitlines()
        example = next((f", as in {line[:80]!r}" for line in lines if not line.isascii()), "")
        advice = "" if self.explicit_encoding else " If that is garbled, give --encoding."
        return [f"{self.path.name}: read as {self.encoding}{example}.{advice}"]

    def _is_utf8(self) -> bool:
        return codecs.lookup(self.encoding or _UTF8).name == _UTF8

    def _scan_file(self, file: BinaryIO, raw_file: BinaryIO, has_lines: bool) -> None:
        """Check the limits and sample non-ASCII text in a fast pass, to fail before parsing."""
        size = line_start = 0
        sample = bytearray()
        while chunk := file.read(_CHUNK_BYTES):
            if len(sample) < _CHUNK_BYTES and not chunk.isascii():
                if (sample or chunk).startswith(_UTF16_BOMS):
                    sample += chunk  # UTF-16 cannot be split into lines before decoding
                else:
                    chunk += file.readline(_CHUNK_BYTES)
                    sample += b"".join(
                        line for line in chunk.splitlines(True) if not line.isascii()
                    )
            if (line_break := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
                line_start = size + line_break + 1
            size += len(chunk)
            if has_lines and size - line_start > MAX_LINE_BYTES:
                raise CabKgcError(
                    f"{self} has a line of more than {MAX_LINE_BYTES // _MIB} MiB, which is the "
                    "limit. Put each fact on a line of its own."
                )
            if file is not raw_file:
                check_decompressed_size(size, raw_file.tell(), self.path)
        self._non_ascii_sample = bytes(sample)
        self._completed_scan_modes.add(has_lines)


class DecodedSizeLimit:
    """Counts the decoded bytes of a file, and raises once they exceed `MAX_DECODING_RATIO`."""

    def __init__(self, source: InputFile, shards: Sequence[Path] = ()) -> None:
        """If `source` is a directory, `shards` are its files, which share one limit."""
        paths = shards or [source.path.expanduser()]
        self._source, self.remaining_bytes = source, MAX_DECOMPRESSED_BYTES  # a pipe has no size
        if all(path.is_file() for path in paths):
            size = sum(path.stat().st_size for path in paths)
            self.remaining_bytes = max(_DECODING_RATIO_EXEMPT_BYTES, MAX_DECODING_RATIO * size)

    def consume(self, byte_count: int) -> None:
        """Subtract `byte_count` from `remaining_bytes`, and raise if the result is negative."""
        self.remaining_bytes -= byte_count
        if self.remaining_bytes < 0:
            raise CabKgcError(
                f"{self._source} decodes to more than {_DECODING_RATIO_EXEMPT_BYTES // _MIB} MiB "
                f"and more than {MAX_DECODING_RATIO:,} times its size, which is the limit. If you "
                "trust the file, give its facts as uncompressed TSV or N-Triples."
            )


def check_decompressed_size(decompressed_bytes: int, compressed_bytes: int, path: Path) -> None:
    """Raise if `MAX_DECOMPRESSED_BYTES` or `MAX_COMPRESSION_RATIO` is exceeded."""
    if decompressed_bytes > MAX_DECOMPRESSED_BYTES:
        limit = f"{MAX_DECOMPRESSED_BYTES >> 30} GiB"
    elif decompressed_bytes > max(
        _COMPRESSION_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes
    ):
        limit = f"{MAX_COMPRESSION_RATIO} times its size"
    else:
        return
    raise CabKgcError(
        f"{path} unpacks to more than {limit}, which is the limit. "
        "If you trust the file, give its facts as plain text."
    )


def _detect_encoding(sample: bytes) -> str:
    """Detect UTF-16 or Windows-1252, which Excel writes, and otherwise return UTF-8.

    Text in any other encoding then fails when it is decoded.
    """
    if sample.startswith(_UTF16_BOMS):
        return "UTF-16"
    # One invalid byte would make chardet classify a whole UTF-8 file as Windows-1252.
    if not sample or not sample.decode(_UTF8, "ignore").isascii():
        return _UTF8
    from chardet import detect_all

    confidences: dict[str, float] = {}  # by decoded text, on which several encodings may agree
    for guess in detect_all(sample, ignore_threshold=True):
        with suppress(LookupError):  # chardet also reports encodings that Python lacks
            text = sample.decode(guess["encoding"] or _UTF8, "replace")
            confidences.setdefault(text, guess["confidence"])
    western_confidence, *other_confidences = (
        confidences.get(sample.decode(name, "replace"), 0)
        for name in (_WINDOWS_1252, *_COMPETING_ENCODINGS)
    )
    return (
        _WINDOWS_1252
        if western_confidence > _MIN_RELATIVE_CONFIDENCE * max(other_confidences)
        else _UTF8
    )
