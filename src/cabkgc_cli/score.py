"""Give the probability of each triple in a file."""

import argparse

from cabkgc_cli.options import (
    add_model_arguments,
    add_one_end_option,
    get_model_options,
    get_specified_options,
)
from cabkgc_cli.output import print_explanations, print_json, print_table, report_errors

HEADINGS = {"probability": "Probability", "claim_probability": "As a claim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc score` to `parser`."""
    add_model_arguments(parser)
    parser.add_argument("triples", metavar="TRIPLES", help="a file of triples, as ids or names")
    parser.add_argument("--explain", action="store_true", help="give each triple's reasons")
    add_one_end_option(parser)


def _format_known(result: dict) -> str:
    return "as false" if result.get("known_false") else "yes" * result["known"]


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc score`, and return the exit status."""
    from cabkgc_hf import score

    options = get_specified_options(arguments, "explain", "one_end") | get_model_options(arguments)
    results = score(arguments.model, arguments.triples, **options)
    scored = {
        row_number: result for row_number, result in enumerate(results, 1) if "error" not in result
    }
    if arguments.json:
        for result in results:
            print_json(result)
    elif scored:
        probability_keys = [key for key in HEADINGS if key in next(iter(scored.values()))]
        rows = [
            [
                row_number,
                *result["names"].values(),
                *map(result.get, probability_keys),
                _format_known(result),
            ]
            for row_number, result in scored.items()
        ]
        columns = [
            "#",
            "Head",
            "Relation",
            "Tail",
            *(HEADINGS[key] for key in probability_keys),
            "Known",
        ]
        print_table("A known fact is judged as if it were missing", columns, rows)
        for row_number, result in scored.items():
            print_explanations(f"{row_number}. ({', '.join(result['names'].values())})", result)
    return report_errors(results, "triple")
