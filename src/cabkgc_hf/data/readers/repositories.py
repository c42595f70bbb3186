"""Download a dataset repository, and find the files that its card lists for each config.

The files are read by this package, because the CSV loader of `load_dataset` converts the id 007 to
7.
"""

from pathlib import Path
from typing import Any

from cabkgc_hf.data.assembly import SPLIT_ALIASES, match_split_names
from cabkgc_hf.data.readers.layouts import (
    ATTRIBUTES_STEM,
    EDGE_WORDS,
    KG_BERT_TEXT_FILES,
    NODE_WORDS,
)
from cabkgc_hf.data.readers.roles import get_auxiliary_roles
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.hub import translate_hub_errors

CARD_FILENAME = "README.md"
PatternsByRole = dict[str, list[str]]  # a split, or another role -> glob patterns of its files
_ALL_SPLITS = "*"  # for a config that specifies only `data_dir`


def download_dataset(repo: str, revision: str | None, include_descriptions: bool) -> Path:
    """Download only the files to read, not other configs, and return the snapshot path.

    Args:
        repo: The dataset's id on the Hub.
        revision: A branch, tag or commit, or None for the default branch.
        include_descriptions: Whether to download entity descriptions too.
    """
    from huggingface_hub import snapshot_download

    def download_files(patterns: list[str], revision: str | None) -> Path:
        with translate_hub_errors(
            f"{repo!r} is no local file or folder, and cannot be read from the Hub"
        ):
            return Path(
                snapshot_download(
                    repo, repo_type="dataset", revision=revision, allow_patterns=patterns
                )
            )

    stems = (
        *SPLIT_ALIASES,
        *get_auxiliary_roles(include_descriptions),
        *KG_BERT_TEXT_FILES,
        *NODE_WORDS,
        ATTRIBUTES_STEM,
    )
    directory = download_files([CARD_FILENAME, *(f"{stem}.*" for stem in stems)], revision)
    patterns = read_card_patterns(directory, include_descriptions, repo)
    # In the Hub client's patterns, * also matches a slash.
    extra_patterns = [glob.replace("**/", "*") for globs in patterns.values() for glob in globs]
    if not patterns and not any(directory.glob("train*.*")):
        extra_patterns = [f"*{word}.*" for word in (*NODE_WORDS, *EDGE_WORDS, "2id")]
    # A snapshot directory is named after its commit, so both downloads use the same revision.
    return download_files(extra_patterns, directory.name) if extra_patterns else directory


def read_card_patterns(
    directory: Path, include_descriptions: bool, source_name: str
) -> PatternsByRole:
    """Return the card's file patterns for the default and auxiliary configs, if any."""
    if not (directory / CARD_FILENAME).is_file():
        return {}
    import yaml
    from huggingface_hub import metadata_load

    try:
        configs = (metadata_load(directory / CARD_FILENAME) or {}).get("configs") or []
        by_name = {config["config_name"]: _parse_config_patterns(config) for config in configs}
        defaults = [config["config_name"] for config in configs if config.get("default")]
    except (yaml.YAMLError, OSError, ValueError, KeyError, TypeError) as error:
        raise CabKgcError(
            f"Cannot read the configs in the {CARD_FILENAME} of {source_name}: {error}"
        ) from error
    graph_configs = [name for name in by_name if name not in get_auxiliary_roles(descriptions=True)]
    if not graph_configs:
        return {}
    chosen = defaults or (["default"] if "default" in graph_configs else graph_configs)
    if len(chosen) > 1:
        raise CabKgcError(
            f"{source_name} has the configs {', '.join(chosen)} and no default. In Python, load "
            "one with datasets.load_dataset and pass the result."
        )
    triples = by_name[chosen[0]]
    patterns = triples if _ALL_SPLITS in triples else _normalize_split_names(triples, source_name)
    for name, role in get_auxiliary_roles(include_descriptions).items():
        for split, globs in by_name.get(name, {}).items():
            if role != "false_facts" or SPLIT_ALIASES.get(split.lower()) != "test":
                patterns.setdefault(role, []).extend(globs)
    return patterns


def resolve_card_patterns(
    directory: Path, patterns: PatternsByRole, source_name: str
) -> dict[str, list[Path]]:
    """Resolve `patterns` to the files of each role, and raise if a role matches no file."""
    if _ALL_SPLITS in patterns:
        patterns = dict(patterns)
        patterns |= _normalize_split_names(
            _infer_splits(directory, patterns.pop(_ALL_SPLITS)[0]), source_name
        )
    files = {}
    for role, globs in patterns.items():
        paths = list(
            dict.fromkeys(path for glob in globs for path in _resolve_glob(directory, glob))
        )
        if not paths:
            raise CabKgcError(
                f"The card of {source_name} lists {', '.join(globs)}, which is missing."
            )
        files[role] = paths
    return files


def _normalize_split_names(patterns: PatternsByRole, source_name: str) -> PatternsByRole:
    return {
        split: patterns[name]
        for split, name in match_split_names(list(patterns), source_name).items()
    }


def _resolve_glob(directory: Path, glob: str) -> list[Path]:
    if "**" not in glob:  # avoids importing `datasets`
        return sorted(
            path for path in directory.glob(glob) if path.is_file() and path.name != CARD_FILENAME
        )
    from datasets.data_files import resolve_pattern

    try:
        return sorted(map(Path, resolve_pattern(glob, directory.absolute().as_posix())))
    except (FileNotFoundError, ValueError):
        return []


def _infer_splits(directory: Path, catch_all_pattern: str) -> PatternsByRole:
    """Infer the splits from the file names in a config's directory, as `datasets` does."""
    from datasets.data_files import get_data_patterns

    data_dir = Path(catch_all_pattern).parent
    try:
        inferred = get_data_patterns((directory / data_dir).absolute().as_posix())
    except (FileNotFoundError, ValueError):
        return {"train": [catch_all_pattern]}
    return {
        str(split): [(data_dir / glob).as_posix() for glob in globs]
        for split, globs in inferred.items()
    }


def _parse_config_patterns(config: dict[str, Any]) -> PatternsByRole:
    patterns: PatternsByRole = {}
    for entry in _ensure_list(config.get("data_files") or {"split": _ALL_SPLITS, "path": "**"}):
        split, globs = (
            ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        )
        for glob in _ensure_list(globs):
            path = Path(config.get("data_dir") or "", glob)
            if path.is_absolute() or ".." in path.parts or ":" in str(path):  # or a URL
                raise ValueError(f"{path} is outside the data set")
            patterns.setdefault(split, []).append(path.as_posix())
    return patterns


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
