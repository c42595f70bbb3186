"""CPU time and peak memory of `export` against `load_data`, on random rows in five tables.

Each measurement runs in a process of its own. An export includes its reading of the source.
"""

import argparse
import resource
import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from cabkgc_hf import export, load_data

VERDICT_COUNT = 1000
SCHEMA = """
CREATE TABLE Artist (ArtistId INTEGER PRIMARY KEY, Name TEXT);
CREATE TABLE Album (AlbumId INTEGER PRIMARY KEY, Name TEXT, ArtistId INTEGER REFERENCES Artist);
CREATE TABLE Track (TrackId INTEGER PRIMARY KEY, Name TEXT, AlbumId INTEGER REFERENCES Album,
    Seconds INTEGER);
CREATE TABLE Playlist (PlaylistId INTEGER PRIMARY KEY, Name TEXT);
CREATE TABLE PlaylistTrack (PlaylistId INTEGER REFERENCES Playlist,
    TrackId INTEGER REFERENCES Track);
"""


def write_source(path: Path, row_count: int) -> None:
    """Write `row_count` rows as an SQLite file, or as a directory of CSV files."""
    rng = np.random.default_rng(0)
    sizes = {"Artist": 0.01, "Album": 0.03, "Track": 0.25, "Playlist": 0.01, "PlaylistTrack": 0.7}
    sizes = {name: int(fraction * row_count) for name, fraction in sizes.items()}
    tables = {
        name: pd.DataFrame(
            {f"{name}Id": np.arange(1, size + 1), "Name": [f"{name} no. {i}" for i in range(size)]}
            if name != "PlaylistTrack"
            else {}
        )
        for name, size in sizes.items()
    }
    references = ("Album", "Artist"), ("Track", "Album")
    for name, target in (*references, ("PlaylistTrack", "Playlist"), ("PlaylistTrack", "Track")):
        tables[name][f"{target}Id"] = rng.integers(1, sizes[target] + 1, sizes[name])
    tables["Track"]["Seconds"] = rng.integers(60, 600, sizes["Track"])
    if path.suffix:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(SCHEMA)
            for name, table in tables.items():
                table.to_sql(name, database, if_exists="append", index=False)
        return
    path.mkdir()
    for name, table in tables.items():
        table.to_csv(path / f"{name}.csv", index=False)


def write_verdicts(source: Path, path: Path) -> None:
    """Reject random triples, and accept for each the same triple with another tail."""
    triples = load_data(source)["train"]
    rows = np.random.default_rng(0).choice(
        len(triples), min(VERDICT_COUNT // 2, len(triples)), replace=False
    )
    rejected = triples.take(rows).to_pandas()
    tails = rejected.groupby("relation")["tail"].transform(lambda column: np.roll(column, 1))
    tables = rejected.assign(verdict="reject"), rejected.assign(tail=tails, verdict="accept")
    pd.concat(tables).drop_duplicates(["head", "relation", "tail"]).to_csv(path, index=False)


def measure_task(source: Path, output_name: str | None) -> tuple[float, float]:
    """Return CPU seconds and peak GiB of an export, or of reading if `output_name` is None."""
    for path in (source.parent / "small" / source.name, source):  # the first is a warm-up
        start = time.process_time()
        if output_name is None:
            load_data(path)
        else:
            result = export(
                path, path.with_name(output_name), verdicts=path.with_name("verdicts.csv")
            )
            if result["unexpressed"] or not result["facts_removed"]:
                raise SystemExit(f"The export to {output_name} lacks changes: {result}")
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument(
        "--sources", nargs="+", choices=["csv", "sqlite"], default=["csv", "sqlite"]
    )
    parser.add_argument("--suffixes", nargs="*", default=["parquet", "csv", "ttl", "graphml", "ru"])
    arguments = parser.parse_args()
    print("| Source | Task | CPU seconds | Against reading | Peak GiB |\n|---|---|--:|--:|--:|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for index, source_type in enumerate(arguments.sources):
            with tempfile.TemporaryDirectory() as directory:
                source = Path(directory, "music" if source_type == "csv" else "music.sqlite")
                (small_directory := source.with_name("small")).mkdir()
                for path, row_count in (
                    (small_directory / source.name, 2000),
                    (source, arguments.rows),
                ):
                    executor.submit(write_source, path, row_count).result()
                    executor.submit(write_verdicts, path, path.with_name("verdicts.csv")).result()
                tasks = {"read": None, "corrected copy": f"copy{source.suffix}"}
                tasks |= {
                    f".{suffix}": f"graph.{suffix}" for suffix in arguments.suffixes if not index
                }
                seconds = {}
                for task, output_name in tasks.items():
                    seconds[task], peak = executor.submit(
                        measure_task, source, output_name
                    ).result()
                    ratio = seconds[task] / seconds["read"]
                    figures = f"{seconds[task]:.1f} | {ratio:.2f} | {peak:.2f}"
                    print(
                        f"| {source_type} | {task} | {figures} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
