"""CPU time of `load_data` in each layout, and on a database of five tables, against plain CSV.

Each source has the same number of rows. With `--memory`, report one read's peak memory instead.
"""

import argparse
import multiprocessing
import random
import resource
import runpy
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from cabkgc_hf.data.loading import load_data

LAYOUTS = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "graph_layouts.py"))


def build_tables(row_count: int) -> dict[str, pa.Table]:
    """Build a music library with no declared keys: four entity tables and a junction table."""
    generator = np.random.default_rng(0)
    sizes = {"artists": row_count // 100, "albums": row_count // 25, "tracks": row_count // 5}
    sizes["playlists"] = row_count // 20

    def sample_ids(table_name: str, count: int) -> np.ndarray:
        return generator.integers(1, sizes[table_name] + 1, count)

    tables = {}
    for name, size in sizes.items():
        ids = pa.array(np.arange(1, size + 1))
        names = pc.binary_join_element_wise(f"One of the {name}", ids.cast(pa.string()), " ")
        tables[name] = {"id": ids, "name": names}
    tables["albums"]["artist_id"] = sample_ids("artists", sizes["albums"])
    tables["tracks"]["album_id"] = sample_ids("albums", sizes["tracks"])
    tables["tracks"]["seconds"] = generator.integers(60, 600, sizes["tracks"])
    link_count = row_count - sum(sizes.values())
    tables["playlist_tracks"] = {
        "playlist_id": sample_ids("playlists", link_count),
        "track_id": sample_ids("tracks", link_count),
    }
    return {name: pa.table(columns) for name, columns in tables.items()}


def csv_tables(directory: Path, row_count: int) -> Path:
    for name, table in build_tables(row_count).items():
        csv.write_csv(table, directory / f"{name}.csv")
    return directory


def sqlite_tables(directory: Path, row_count: int) -> Path:
    with closing(sqlite3.connect(directory / "music.sqlite")) as connection:
        for name, table in build_tables(row_count).items():
            table.to_pandas().to_sql(name, connection, index=False)
    return directory / "music.sqlite"


def measure_read(source: Path) -> tuple[float, int, int]:
    """Return the CPU seconds, the number of triples and the process's peak memory in MiB."""
    start = time.process_time()
    data = load_data(source)
    seconds = time.process_time() - start
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return seconds, sum(map(len, data.splits.values())), peak_memory


def report_memory(row_count: int) -> None:
    # A new process for each step, since a child's peak starts at its parent's current memory.
    with (
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        tempfile.TemporaryDirectory() as directory,
    ):
        source = pool.apply(csv_tables, (Path(directory), row_count))
        seconds, triple_count, peak_memory = pool.apply(measure_read, (source,))
    print(f"{row_count:,} rows: {triple_count:,} triples, {seconds:.1f} s, {peak_memory:,} MiB")


def main() -> None:
    csv_writer, *layout_writers = LAYOUTS["WRITERS"]
    database_writers = (csv_tables, sqlite_tables)
    writers = {writer.__name__: writer for writer in (*database_writers, *layout_writers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--facts", type=int, default=1_000_000, help="the number of rows")
    parser.add_argument("--layouts", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    parser.add_argument("--memory", action="store_true", help="of the five tables as CSV files")
    arguments = parser.parse_args()
    if arguments.memory:
        report_memory(arguments.facts)
        return

    names = {f"Q{index}": f"Entity number {index}" for index in range(arguments.facts // 10)}
    sample = random.Random(0).choices
    columns = list(names), [f"P{index}" for index in range(50)], list(names)
    triples = list(zip(*(sample(ids, k=arguments.facts) for ids in columns), strict=True))
    tables = build_tables(arguments.facts)
    link_count = len(tables["playlist_tracks"].group_by(["playlist_id", "track_id"]).aggregate([]))
    database_count = len(tables["albums"]) + len(tables["tracks"]) + link_count
    layout_count = len(set(triples))
    with tempfile.TemporaryDirectory() as directory:  # warm-up, to exclude import time
        load_data(csv_writer(Path(directory), triples[:100], names))

    print("| Layout | CPU seconds | Speed against plain CSV |\n|---|--:|--:|")
    seconds = {}
    for writer in (csv_writer, *map(writers.get, arguments.layouts)):
        is_database = writer in database_writers
        with tempfile.TemporaryDirectory() as directory:
            contents = (arguments.facts,) if is_database else (triples, names)
            source = writer(Path(directory), *contents)
            seconds[writer], actual_count, _ = min(
                measure_read(source) for _ in range(arguments.repeats)
            )
        if actual_count != (expected_count := database_count if is_database else layout_count):
            raise SystemExit(
                f"{writer.__name__} gave {actual_count:,} triples, not {expected_count:,}."
            )
        speed = seconds[csv_writer] / seconds[writer]
        print(f"| {writer.__name__} | {seconds[writer]:.1f} | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()
