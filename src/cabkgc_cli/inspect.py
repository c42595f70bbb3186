"""Show what would be read from the data, and write the mapping that reads it."""

import argparse
from typing import Any

from cabkgc_cli.options import DATA_HELP, DATA_OPTIONS, add_reading_options, get_specified_options
from cabkgc_cli.output import escape_unprintable, print_json, print_table

USES_KERNELS = False
_MAX_ROWS_SHOWN = 40
_MAX_EXAMPLE_LENGTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc inspect` to `parser`."""
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--output", metavar="FILE", help="a .yaml file to write the mapping to")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc inspect`, and return the exit status."""
    from cabkgc_hf import inspect
    from cabkgc_hf.errors import format_count

    options = get_specified_options(arguments, "output", "overwrite", *DATA_OPTIONS)
    report = inspect(arguments.data, **options)
    if arguments.json:
        print_json(report)
        return 0
    print(*map(escape_unprintable, report["notes"]), "", sep="\n")
    relation_rows = [
        [
            relation["relation"] + " (symmetric)" * relation["symmetric"],
            relation["facts"],
            *(relation["example"][key][:_MAX_EXAMPLE_LENGTH] for key in ("head_name", "tail_name")),
        ]
        for relation in report["relations"]
    ]
    _print_first_rows("Relations", ["relation", "facts", "a head", "its tail"], relation_rows)
    attribute_rows = [
        [
            item["attribute"],
            item["type"],
            item["values"],
            item["example"]["value"][:_MAX_EXAMPLE_LENGTH],
        ]
        for item in report["attributes"]
    ]
    _print_first_rows("Attributes", ["attribute", "type", "values", "example"], attribute_rows)
    entities = format_count(report["entities"], "entity", "entities")
    print(
        f"{format_count(report['facts'], 'fact')} of "
        f"{format_count(len(relation_rows), 'relation')}; {entities}, "
        f"{report['named_entities']:,} with a name and {report['typed_entities']:,} with a type."
    )
    if report["output"]:
        print(f"Wrote the mapping to {report['output']}. Edit it, and give it with --mapping.")
    elif report["mapping"] and "mapping" not in options:
        print("To change how a column is read, write the mapping with --output mapping.yaml.")
    return 0


def _print_first_rows(title: str, columns: list[str], rows: list[list[Any]]) -> None:
    if len(rows) > _MAX_ROWS_SHOWN:
        title += f" (the {_MAX_ROWS_SHOWN} most frequent; --json has all {len(rows):,})"
    if rows:
        print_table(title, columns, rows[:_MAX_ROWS_SHOWN])
