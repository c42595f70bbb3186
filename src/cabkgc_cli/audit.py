"""Write the facts that are most likely to be wrong to a file, with the evidence against them."""

import argparse

from cabkgc_cli.options import (
    LIST_OPTIONS,
    add_list_options,
    add_model_arguments,
    get_model_options,
    get_specified_options,
)
from cabkgc_cli.output import escape_unprintable, print_json

SHARED_BY_PROCESSES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc audit` to `parser`."""
    add_model_arguments(parser)
    add_list_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc audit`, and return the exit status."""
    from cabkgc_hf import audit
    from cabkgc_hf.errors import format_count

    options = get_specified_options(arguments, *LIST_OPTIONS) | get_model_options(arguments)
    result = audit(arguments.model, arguments.output, distributed=True, **options)
    if arguments.json:
        print_json(result)
        return 0
    print(
        f"Judged {format_count(result['audited'], 'fact')}. "
        f"Their doubts add up to {result['expected_errors']:,.0f}."
    )
    if result["breaking_schema"]:
        print(f"Facts that break the schema: {result['breaking_schema']:,}.")
    print(
        escape_unprintable(
            f"Wrote {format_count(result['written'], 'fact')} to {result['output']}."
        )
    )
    print("As a verdict, accept keeps a fact, and reject takes it out.")
    return 0
