"""Write the most probable missing facts to a file, best first, with their reasons."""

import argparse

from cabkgc_cli.options import (
    ANSWER_FILTER_OPTIONS,
    LIST_OPTIONS,
    add_answer_filter_options,
    add_list_options,
    add_model_arguments,
    add_one_end_option,
    get_model_options,
    get_specified_options,
)
from cabkgc_cli.output import print_json

SHARED_BY_PROCESSES = True
FORWARDED_OPTIONS = (
    *LIST_OPTIONS,
    "entities",
    "min_probability",
    "max_queries",
    "max_entailed",
    "one_end",
    *ANSWER_FILTER_OPTIONS,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc complete` to `parser`."""
    add_model_arguments(parser)
    add_list_options(parser)
    add_argument = parser.add_argument
    add_argument(
        "--entity", dest="entities", action="append", metavar="E", help="only its facts; repeatable"
    )
    add_argument(
        "--min-probability", type=float, metavar="P", help="write none below this (default: 0)"
    )
    add_argument(
        "--max-queries", type=int, metavar="N", help="sets the time (default: up to 100,000)"
    )
    add_argument(
        "--max-entailed",
        type=int,
        metavar="N",
        help="of the facts that follow from a schema (default: a tenth of --top)",
    )
    add_one_end_option(parser)
    add_answer_filter_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc complete`, and return the exit status."""
    from cabkgc_hf import complete
    from cabkgc_hf.errors import format_count

    result = complete(
        arguments.model,
        arguments.output,
        distributed=True,
        **get_specified_options(arguments, *FORWARDED_OPTIONS) | get_model_options(arguments),
    )
    if arguments.json:
        print_json(result)
        return 0
    print("Asked {asked:,} of {pairs:,} (entity, relation) pairs.".format_map(result))
    if skipped_count := result["worth_asking"] - result["asked"]:
        print(
            f"Another {skipped_count:,} are less promising; a higher --max-queries asks them too."
        )
    if result.get("entailed"):
        print(
            f"Missing facts that the schema entails: {result['entailed']:,}. "
            "--max-entailed sets how many are listed."
        )
    print(f"Wrote {format_count(result['written'], 'fact')} to {result['output']}.")
    return 0
