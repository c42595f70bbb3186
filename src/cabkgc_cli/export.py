"""Write the corrected graph: your own file with the verdicts applied, or another format."""

import argparse

from cabkgc_cli.options import DATA_OPTIONS, add_reading_options, get_specified_options
from cabkgc_cli.output import escape_unprintable, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc export` to `parser`."""
    add_argument = parser.add_argument
    add_argument("source", metavar="SOURCE", help="facts, as `train` takes them, or a model")
    add_argument(
        "--verdicts",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="reviewed lists, as `add` takes them; a later verdict wins",
    )
    add_argument(
        "--output",
        metavar="PATH",
        required=True,
        help="a name like SOURCE's, for a corrected copy; or a .csv, .tsv, .parquet, .xlsx, .json, "
        ".jsonl, .graphml, .ttl or .nt file; or .ru or .cypher, for the changes alone",
    )
    add_argument("--overwrite", action="store_true", help="replace the output, but never an input")
    add_argument(
        "--accept-all", action="store_true", help="add every row of a list that has no verdict"
    )
    add_argument(
        "--prefix",
        dest="prefixes",
        action="append",
        type=_parse_prefix,
        metavar="NAME=IRI",
        help="in RDF, the namespace of ids such as NAME:1; with no NAME, of other ids; repeatable",
    )
    add_argument(
        "--id-property",
        metavar="NAME",
        help="the property that has the ids, in Cypher (default: id)",
    )
    add_argument("--revision", help="a branch, tag or commit of a model's repository")
    add_reading_options(parser)


def _parse_prefix(text: str) -> tuple[str, str]:
    prefix, separator, namespace = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=IRI, but got {text!r}")
    return prefix.removesuffix(":"), namespace


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc export`, and return the exit status."""
    from cabkgc_hf import export

    options = get_specified_options(
        arguments, "verdicts", "accept_all", "id_property", "overwrite", "revision", *DATA_OPTIONS
    )
    result = export(
        arguments.source, arguments.output, prefixes=dict(arguments.prefixes or ()), **options
    )
    if arguments.json:
        print_json(result)
        return 0
    print(
        f"Facts: {result['facts_added']:,} added, {result['facts_removed']:,} removed, "
        f"{result['facts']:,} in all."
    )
    if result["unexpressed"]:
        print(f"Changes that the output cannot hold: {len(result['unexpressed']):,}.")
    print(escape_unprintable(f"Wrote {result['output']}."))
    return 0
