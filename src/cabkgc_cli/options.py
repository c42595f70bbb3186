"""Arguments that several commands share."""

import argparse
from typing import Any

DATA_HELP = (
    "countries, a benchmark such as codex-s, a file of triples, a directory or a Hub data set"
)
DATA_OPTIONS = (
    "nodes",
    "columns",
    "mapping",
    "encoding",
    "mirror",
    "entity_types",
    "false_facts",
    "descriptions",
    "attributes",
)
ANSWER_FILTER_OPTIONS = ("candidates", "types", "match_types")
LIST_OPTIONS = ("relations", "top", "per_entity", "explain", "overwrite")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add MODEL, `--revision`, and the options that apply if MODEL is a data source."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a model's directory or Hub repository; or facts, as `train` takes them, to answer on "
        "with no training",
    )
    parser.add_argument("--revision", help="a branch, tag or commit of that repository")
    add_data_options(parser)


def get_model_options(arguments: argparse.Namespace) -> dict:
    """Return the options of `add_model_arguments` as keywords of `cabkgc_hf.load`."""
    return get_specified_options(arguments, "revision") | get_data_options(arguments)


def get_data_options(arguments: argparse.Namespace) -> dict:
    """Return the options of `add_data_options` as keywords. `--no-names` is `name_encoder=None`."""
    options = get_specified_options(
        arguments, *DATA_OPTIONS, "target_relation", "split_by", "time_column", "name_encoder"
    )
    return options | {"name_encoder": None} if arguments.no_names else options


def add_encoding_option(parser: Any) -> None:
    """Add `--encoding` to a parser or an argument group."""
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="of text files, such as cp1250 (default: UTF-8, UTF-16 or Windows-1252)",
    )


def add_reading_options(parser: argparse.ArgumentParser) -> Any:
    """Add `DATA_OPTIONS`, and return their argument group."""
    group = parser.add_argument_group("reading facts")
    add_argument = group.add_argument
    add_argument(
        "--nodes", metavar="FILE", help="the names, types and descriptions of the entities"
    )
    add_argument(
        "--columns",
        nargs="+",
        metavar="COLUMN",
        help="the head, relation and tail columns, by header or position; or two, for pairs",
    )
    add_argument(
        "--mapping", metavar="FILE", help="the role of each column, as `inspect --output` writes it"
    )
    add_encoding_option(group)
    add_argument("--mirror", metavar="LOCATION", help="a directory or URL to get benchmarks from")
    add_argument(
        "--entity-types", metavar="FILE", help="rows of id and type, to restrict answers with"
    )
    add_argument(
        "--false-facts", metavar="FILE", help="plausible but false triples, to calibrate with"
    )
    add_attribute_argument = group.add_mutually_exclusive_group().add_argument
    add_attribute_argument(
        "--attributes",
        metavar="FILE",
        help="rows of entity, attribute and value; or a directory of their splits",
    )
    add_attribute_argument(
        "--no-attributes",
        dest="attributes",
        action="store_const",
        const=False,
        help="keep no attribute values, which may be personal data",
    )
    add_argument(
        "--descriptions", action="store_true", default=None, help="read entities' descriptions too"
    )
    return group


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for reading data, splitting it and embedding its names."""
    group = add_reading_options(parser)
    add_argument = group.add_argument
    add_argument("--target-relation", metavar="R", help="the one relation that you want to predict")
    add_argument(
        "--split-by",
        choices=("fact", "head", "tail", "time"),
        help="hold out single facts (the default), all those of some heads or tails, or the latest",
    )
    add_argument(
        "--time-column",
        metavar="NAME",
        help="for --split-by time (default: date, year or the like)",
    )
    add_name_argument = group.add_mutually_exclusive_group().add_argument
    add_name_argument(
        "--name-encoder", metavar="NAME", help="the sentence encoder that reads names"
    )
    add_name_argument(
        "--no-names", action="store_true", help="use the graph alone, and download nothing"
    )


def add_answer_filter_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that restrict which entities may be answers."""
    add_argument = parser.add_argument_group("which entities may be answers").add_argument
    add_argument(
        "--candidates", metavar="FILE", help="those listed in a file, one id or name a line"
    )
    add_argument(
        "--type", dest="types", action="append", metavar="T", help="those of a type; repeatable"
    )
    add_argument(
        "--match-types", action="store_true", help="those of the types that the relation has"
    )


def add_one_end_option(parser: argparse.ArgumentParser) -> None:
    """Add `--one-end`, which disables direction fusion."""
    parser.add_argument(
        "--one-end",
        action="store_true",
        help="judge a fact from the asked end alone: quicker, but its two queries may differ",
    )


def add_relation_option(parser: argparse.ArgumentParser) -> None:
    """Add the repeatable `--relation`, which is stored as `relations`."""
    parser.add_argument(
        "--relation",
        dest="relations",
        action="append",
        metavar="R",
        help="only this relation; repeatable (default: the model's target relation, or all)",
    )


def add_list_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `complete` and `audit` share."""
    add_argument = parser.add_argument
    add_argument(
        "--output", metavar="FILE", required=True, help="a .csv, .tsv, .parquet, .xlsx or .nt file"
    )
    add_argument(
        "--overwrite", action="store_true", help="replace an earlier list that holds no verdicts"
    )
    add_relation_option(parser)
    add_argument("--top", type=int, metavar="N", help="the most facts to write (default: 1000)")
    add_argument(
        "--per-entity", type=int, metavar="N", help="the most of them that one entity is in"
    )
    add_argument(
        "--explain", action=argparse.BooleanOptionalAction, help="give reasons (default: on)"
    )


def get_specified_options(arguments: argparse.Namespace, *names: str) -> dict:
    """Return the options in `names` that are not None. The others keep the library's defaults."""
    return {name: vars(arguments)[name] for name in names if vars(arguments)[name] is not None}
