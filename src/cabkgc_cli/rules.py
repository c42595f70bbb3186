"""List the rules that the graph follows, best first."""

import argparse
import sys

from cabkgc_cli.options import (
    add_model_arguments,
    add_relation_option,
    get_model_options,
    get_specified_options,
)
from cabkgc_cli.output import escape_unprintable, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc rules` to `parser`."""
    add_model_arguments(parser)
    add_relation_option(parser)
    parser.add_argument("--top", type=int, metavar="N", help="the most rules (default: 100)")


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc rules`, and return the exit status."""
    from cabkgc_hf import rules

    mined_rules = rules(
        arguments.model,
        **get_specified_options(arguments, "relations", "top") | get_model_options(arguments),
    )
    for rule in mined_rules:
        if arguments.json:
            print_json(rule)
        else:
            print(f"{rule['confidence']:>4.0%}  {escape_unprintable(rule['text'])}")
    if not mined_rules:
        print("No rule holds often enough to be listed.", file=sys.stderr)
    return 0
