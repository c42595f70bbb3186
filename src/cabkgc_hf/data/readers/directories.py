"""Discover the files of a dataset directory by file name, by header or from its dataset card."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from cabkgc_hf.data.assembly import SPLIT_ALIASES, UNSPLIT, RawGraphData
from cabkgc_hf.data.mapping import SourceMapping
from cabkgc_hf.data.readers.columns import UnknownColumnsError
from cabkgc_hf.data.readers.delimited import find_header_file, read_first_line
from cabkgc_hf.data.readers.file_access import (
    EXCEL,
    FORMAT_BY_SUFFIX,
    JSON,
    PARQUET,
    SQLITE,
    TEXT,
    UNSUPPORTED_FORMAT_ADVICE,
    list_parquet_shards,
    normalize_filename,
)
from cabkgc_hf.data.readers.graph_files import find_openke_id_maps
from cabkgc_hf.data.readers.layouts import (
    ATTRIBUTES_STEM,
    EDGE_WORDS,
    INFERENCE_GRAPH_STEM,
    KG_BERT_TEXT_FILES,
    LOOSE_EDGE_WORDS,
    LOOSE_NODE_WORDS,
    NODE_WORDS,
    OPENKE_SPLITS,
)
from cabkgc_hf.data.readers.repositories import (
    CARD_FILENAME,
    read_card_patterns,
    resolve_card_patterns,
)
from cabkgc_hf.data.readers.roles import (
    OPTIONAL_NODES,
    DatasetReader,
    ReadOptions,
    get_auxiliary_roles,
)
from cabkgc_hf.data.splitting import SPLITS
from cabkgc_hf.errors import CabKgcError

FilesByRole = dict[str, list[Path]]  # keyed by split or auxiliary role
_READABLE_SUFFIXES = {"": TEXT, **FORMAT_BY_SUFFIX}
# Neo4j and Gremlin use one arbitrarily named file per node or edge type.
_HEADER_PATTERN_BY_ROLE = {
    UNSPLIT: re.compile(":START_ID|~from"),
    "nodes": re.compile(r":ID\b|~id\b"),
}
_NEGATION_WORDS = frozenset(("neg", "negative", "negatives", "false", "non"))
_INFERENCE_SPLITS = {INFERENCE_GRAPH_STEM: "train"} | {
    f"{INFERENCE_GRAPH_STEM}_{alias}": split
    for alias, split in SPLIT_ALIASES.items()
    if split != "train"
}
_TABLE_FORMATS = (TEXT, PARQUET, JSON, EXCEL, SQLITE)
_MAX_SEARCH_DEPTH = 3  # subdirectory levels that are searched for such files
_MAX_FILES_SHOWN = 20
_CARD_ROLE = "card"  # the role of a dataset card that lists the other files


def read_directory(directory: Path, source_name: str, options: ReadOptions) -> RawGraphData:
    """Discover and read the files of a dataset directory.

    Args:
        directory: A local directory or a Hub snapshot.
        source_name: How error messages refer to the dataset.
        options: The options that apply to each file.
    """
    if options.mapping:
        files = _list_mapped_files(directory, options.mapping) | find_auxiliary_files(
            directory, options
        )
    else:
        files = _find_files(directory, source_name, options)
    files = {role: files[role] for role in files if role not in options.replaced_roles}
    reader = DatasetReader(options)
    parts = reader.read_all(files)
    files[OPTIONAL_NODES] = reader.optional_node_paths
    notes = [
        f"{path.name}: added to the training facts, since the held-out facts are asked in it."
        for path in files.get("train", ())
        if normalize_filename(path).stem == INFERENCE_GRAPH_STEM
    ]
    notes += describe_unread_files(directory, files)
    return replace(parts, notes=(*parts.notes, *notes), read_paths=list_read_paths(files))


def find_auxiliary_files(directory: Path, options: ReadOptions) -> FilesByRole:
    """Find the files of names, types and labeled negatives that no option replaces."""
    paths = _list_directory(directory)
    files = _find_by_stem(paths, get_auxiliary_roles(options.descriptions))
    files = _find_kg_bert_files(paths, options) | files
    _check_one_file_per_role(files, str(directory))
    return {role: files[role] for role in files if role not in options.replaced_roles}


def list_table_files(directory: Path) -> list[Path]:
    """List the files of `directory` that may be tables of a database."""
    reserved = {*get_auxiliary_roles(descriptions=True), *KG_BERT_TEXT_FILES, ATTRIBUTES_STEM}
    return [
        path
        for path in _list_directory(directory)
        if (name := normalize_filename(path)).stem not in reserved
        if FORMAT_BY_SUFFIX.get(name.suffix) in _TABLE_FORMATS or list_parquet_shards(path)
        if _NEGATION_WORDS.isdisjoint(_split_words(name.stem))
    ]


def list_split_files(directory: Path) -> list[Path]:
    """List the files of `directory` whose names say that they hold a split or the edges."""
    paths = _list_directory(directory)
    files = _find_by_stem(paths, SPLIT_ALIASES | {"edges": UNSPLIT})
    return [path for group in files.values() for path in group] * bool(
        files.keys() & {"train", UNSPLIT}
    )


def _list_mapped_files(directory: Path, mapping: SourceMapping) -> FilesByRole:
    files: FilesByRole = {}
    default_split = "train" if any(table.split for table in mapping.values()) else UNSPLIT
    for name, table in mapping.items():
        # A directory of Parquet shards is one table.
        path = (
            directory
            if name == directory.name and list_parquet_shards(directory)
            else directory / name
        )
        if Path(name).is_absolute() or ".." in Path(name).parts or not path.exists():
            raise UnknownColumnsError(
                f"The mapping has the table {name!r}, which {directory} lacks."
            )
        if table.list_labels("key", "tail"):
            role = "nodes" if table.list_labels("key") else table.split or default_split
            files.setdefault(role, []).append(path)
    if not files.keys() & {"train", UNSPLIT}:
        raise UnknownColumnsError("The mapping has no table of training facts. Add one.")
    return files


def _find_files(directory: Path, source_name: str, options: ReadOptions) -> FilesByRole:
    paths = _list_directory(directory)
    files = _find_by_stem(paths, SPLIT_ALIASES | get_auxiliary_roles(options.descriptions))
    formats = [
        _READABLE_SUFFIXES.get(normalize_filename(path).suffix) for path in files.get("train", [])
    ]
    listed: FilesByRole = {}
    if TEXT not in formats and (
        patterns := read_card_patterns(directory, options.descriptions, source_name)
    ):
        listed = resolve_card_patterns(directory, patterns, source_name)
        files = {role: files[role] for role in files if role not in (*SPLITS, *listed)}
        files[_CARD_ROLE] = [directory / CARD_FILENAME]
    _check_one_file_per_role(files, source_name)
    files |= listed
    if "train" not in files:
        files = _find_triple_files(directory, paths, source_name, options) | files
    inference_files = _find_by_stem(paths, _INFERENCE_SPLITS)
    if "train" in files and "train" in inference_files and not files.keys() & {"test"}:
        _check_one_file_per_role(inference_files, source_name)
        files |= inference_files | {"train": files["train"] + inference_files["train"]}
    if UNSPLIT in files and files.keys() & set(SPLITS):
        files["train"] = files.pop(UNSPLIT)
    if not {*files, *options.replaced_roles} & {"entity_names", "nodes"}:
        loose_matches = _find_by_words(paths, is_loose=True) if UNSPLIT in files else {}
        files |= _select_roles(["nodes"], loose_matches | _find_by_words(paths), source_name)
    if UNSPLIT in files and not {*files, *options.replaced_roles} & {"entity_names", "nodes"}:
        others = [path for path in list_table_files(directory) if path not in files[UNSPLIT]]
        files |= {OPTIONAL_NODES: others}
    if "nodes" not in files:
        files = _find_kg_bert_files(paths, options) | files
    return files


def _find_kg_bert_files(paths: list[Path], options: ReadOptions) -> FilesByRole:
    roles = get_auxiliary_roles(options.descriptions)
    return _find_by_stem(
        paths, {stem: role for stem, role in KG_BERT_TEXT_FILES.items() if role in roles}
    )


def describe_sibling_nodes_file(edges_path: Path) -> list[str]:
    """Return a preview note if the directory of `edges_path` has a nodes file that is unused."""
    if UNSPLIT not in _find_by_words([edges_path]):
        return []
    nodes = _find_by_words(sorted(edges_path.parent.glob("[!.~]*"))).get("nodes", [])
    if len(nodes) != 1:
        return []
    option = shlex.join(["--nodes", str(nodes[0])])
    return [f"{nodes[0].name} is passed over. For its names, give {option}."]


def _find_triple_files(
    directory: Path, paths: list[Path], source_name: str, options: ReadOptions
) -> FilesByRole:
    """Find the triple files of a directory that has no train file."""
    if "train" in (files := _find_by_stem(paths, OPENKE_SPLITS)):
        return _select_roles(SPLITS, files, source_name)
    by_words = _find_by_words(paths)
    if "train" in by_words:
        return _select_roles(SPLITS, by_words, source_name)
    if UNSPLIT in (files := _find_by_header(directory, paths, options.encoding)):
        if "nodes" not in files and "nodes" not in by_words:
            descendants = _find_by_header(directory, _list_descendants(paths), options.encoding)
            files |= {"nodes": descendants["nodes"]} if "nodes" in descendants else {}
        return files
    by_words = _find_by_words(paths, is_loose=True) | by_words
    if "train" in by_words:
        return _select_roles(SPLITS, by_words, source_name)
    if UNSPLIT in by_words:
        return _select_roles([UNSPLIT, *SPLITS], by_words, source_name)
    files = _find_by_header(directory, [*paths, *_list_descendants(paths)], options.encoding)
    if UNSPLIT in files or "train" in files:
        return files
    shards = list_parquet_shards(directory)
    words = {word for shard in shards for word in _split_words(str(shard.relative_to(directory)))}
    if shards and words.isdisjoint({*SPLIT_ALIASES, *_NEGATION_WORDS}):
        return {UNSPLIT: [directory]}
    raise UnknownColumnsError(
        f"{source_name} has no train.tsv or edges.tsv, in this or another format, no card that "
        "lists its files, and no tables that refer to each other. Add one, or give the path of one "
        "file of facts."
    )


def _list_directory(directory: Path) -> list[Path]:
    try:
        # The Hub client creates no directory for a snapshot with no matching files.
        paths = sorted(directory.iterdir()) if directory.exists() else []
    except OSError as error:
        raise CabKgcError(f"Cannot read the folder {directory}: {error.strerror}.") from error
    # ~$ marks Excel's lock files.
    return [path for path in paths if not path.name.startswith((".", "~$"))]


def _list_descendants(paths: list[Path]) -> list[Path]:
    """List the contents of the directories among `paths`, such as import/nodes/people.csv."""
    descendants: list[Path] = []
    for _ in range(_MAX_SEARCH_DEPTH):
        directories = [
            path for path in paths if path.is_dir() and os.access(path, os.R_OK | os.X_OK)
        ]
        paths = [path for directory in directories for path in _list_directory(directory)]
        descendants += paths
    return descendants


def _find_by_stem(paths: list[Path], role_by_stem: Mapping[str, str]) -> FilesByRole:
    files: FilesByRole = {}
    # Files in unsupported formats are matched so that they raise an error, rather than a test set
    # being skipped silently. A supported file takes precedence over an unsupported one, and a file
    # over a directory of shards.
    for suffixes, is_directory in (
        (_READABLE_SUFFIXES, True),
        (UNSUPPORTED_FORMAT_ADVICE, False),
        (_READABLE_SUFFIXES, False),
    ):
        matches: FilesByRole = {}
        for path in paths:
            name = normalize_filename(path)
            is_match = name.stem in role_by_stem and name.suffix in suffixes
            if (
                is_match
                and path.is_dir() == is_directory
                and (not is_directory or list_parquet_shards(path))
            ):
                matches.setdefault(role_by_stem[name.stem], []).append(path)
        files |= matches
    return files


def _find_by_words(paths: list[Path], is_loose: bool = False) -> FilesByRole:
    """Find files by the words in their stems: nodes.tsv, graph_edges.tsv, test_edges.tsv."""
    role_by_stem = {}
    for stem in (normalize_filename(path).stem for path in paths):
        words = _split_words(stem)
        split = next((SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES), None)
        last_word = next(
            (word for word in reversed(words) if word not in (*SPLIT_ALIASES, "list")), ""
        )
        is_nodes = (
            not set(words).isdisjoint(LOOSE_NODE_WORDS) if is_loose else last_word in NODE_WORDS
        )
        is_edges = (
            not set(words).isdisjoint(LOOSE_EDGE_WORDS) if is_loose else last_word in EDGE_WORDS
        )
        if is_nodes and not is_edges:
            role_by_stem[stem] = "nodes"
        elif is_edges and _NEGATION_WORDS.isdisjoint(words):
            role_by_stem[stem] = split or UNSPLIT
    return _find_by_stem(paths, role_by_stem)


def _find_by_header(directory: Path, paths: list[Path], encoding: str | None) -> FilesByRole:
    files: FilesByRole = {}
    for path in paths:
        name = normalize_filename(path)
        is_text = FORMAT_BY_SUFFIX.get(name.suffix) == TEXT and path.is_file()
        directory_words = _split_words(str(path.parent.relative_to(directory)))
        words = [*directory_words, *_split_words(name.stem)]
        if is_text and words[-1:] != ["header"] and _NEGATION_WORDS.isdisjoint(words):
            try:
                header = read_first_line(find_header_file(path) or path, encoding)
            except CabKgcError:
                if _find_by_words([path]):
                    raise
                continue  # an unrelated file, which the preview lists as skipped
            if role := next(
                (
                    role
                    for role, pattern in _HEADER_PATTERN_BY_ROLE.items()
                    if pattern.search(header)
                ),
                None,
            ):
                splits = (SPLIT_ALIASES.get(word) for word in (name.stem, *directory_words))
                split = next(filter(None, splits), None) if role == UNSPLIT else None
                files.setdefault(split or role, []).append(path)
    return files


def _split_words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _select_roles(roles: Iterable[str], files: FilesByRole, source_name: str) -> FilesByRole:
    chosen = {role: files[role] for role in roles if role in files}
    _check_one_file_per_role(chosen, source_name)
    return chosen


def _check_one_file_per_role(files: FilesByRole, source_name: str) -> None:
    for first, *others in files.values():
        if others:
            raise CabKgcError(f"{source_name} holds {first.name} and {others[0].name}. Keep one.")


def list_read_paths(files: FilesByRole) -> tuple[Path, ...]:
    """List `files`, and the header files and OpenKE id maps that are read with them."""
    paths = [path for group in files.values() for path in group]
    companions = list(filter(None, map(find_header_file, paths)))
    if any(normalize_filename(path).stem in OPENKE_SPLITS for path in paths):
        companions += find_openke_id_maps(paths[0]).values()
    return (*paths, *companions)


def describe_unread_files(directory: Path, files: FilesByRole) -> list[str]:
    """Return preview notes on the files of `directory` that are not among `files`."""
    paths = [
        path
        for path in _list_directory(directory)
        if normalize_filename(path).stem != ATTRIBUTES_STEM
    ]
    read_paths = list_read_paths(files)
    if directory in read_paths:
        return []
    used = {
        *read_paths,
        *(parent for path in read_paths for parent in path.parents),
        directory / CARD_FILENAME,
    }
    descendants = _list_descendants(
        [path for path in paths if path in used and path not in read_paths]
    )
    unread = [path for path in (*paths, *descendants) if path not in used and path.parent in used]
    if not unread:
        return []
    omitted_count = len(unread) - _MAX_FILES_SHOWN
    names = ", ".join(str(path.relative_to(directory)) for path in unread[:_MAX_FILES_SHOWN])
    notes = [
        f"Files passed over: {names}{f' and {omitted_count:,} more' if omitted_count > 0 else ''}."
    ]
    roles = get_auxiliary_roles(descriptions=True) | KG_BERT_TEXT_FILES
    for path in _find_by_stem(unread, roles).get("entity_descriptions", []):
        notes.append(f"{path.name} holds descriptions. To use them, give --descriptions.")
    return notes
