"""Give a model new facts and entities, without training."""

import argparse

from cabkgc_cli.options import (
    DATA_HELP,
    add_model_arguments,
    get_model_options,
    get_specified_options,
)
from cabkgc_cli.output import escape_unprintable, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc add` to `parser`."""
    add_model_arguments(parser)
    add_argument = parser.add_argument
    add_argument("data", metavar="DATA", nargs="?", help=DATA_HELP)
    add_argument("--output", metavar="DIR", required=True, help="the new model's directory")
    add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_argument("--replace", action="store_true", help="DATA is the whole graph from now on")
    add_argument(
        "--accept-all", action="store_true", help="add every row of a list that has no verdict"
    )


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc add`, and return the exit status."""
    from cabkgc_hf import add

    options = get_specified_options(
        arguments, "replace", "accept_all", "overwrite"
    ) | get_model_options(arguments)
    result = add(arguments.model, arguments.data, arguments.output, **options)
    if arguments.json:
        print_json(result)
        return 0
    for key in ("facts", "entities"):
        added, removed = result[f"{key}_added"], result[f"{key}_removed"]
        print(f"{key.capitalize()}: {added:,} added, {removed:,} removed, {result[key]:,} in all.")
    if value_count := result["attribute_values"]:
        print(f"Attribute values: {value_count:,} in all.")
    if held_out_count := result["held_out_facts_removed"]:
        print(f"Of the removed facts, {held_out_count:,} came from your held-out splits.")
    if names := result["first_new_entities"]:
        print(escape_unprintable(f"The first new entities: {', '.join(names)}."))
    print(f"Saved to {result['output']}.")
    return 0
