"""Score a model on held-out facts."""

import argparse

from cabkgc_cli.options import (
    ANSWER_FILTER_OPTIONS,
    DATA_HELP,
    add_answer_filter_options,
    add_model_arguments,
    add_one_end_option,
    add_relation_option,
    get_model_options,
    get_specified_options,
)
from cabkgc_cli.output import print_json
from cabkgc_cli.reports import print_report

SHARED_BY_PROCESSES = True
FORWARDED_OPTIONS = (
    *("split", "hits", "raw", "relations", "per_relation", "per_query", "relation_queries"),
    *("max_facts", "batch_size", "one_end", "auroc", *ANSWER_FILTER_OPTIONS),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc evaluate` to `parser`."""
    add_model_arguments(parser)
    add_argument = parser.add_argument
    add_argument(
        "data", metavar="DATA", nargs="?", help=f"{DATA_HELP} (default: the model's own splits)"
    )
    add_argument("--split", help="test (the default), validation or train")
    add_argument("--hits", type=int, nargs="+", metavar="K", help="default: 1 3 10")
    add_argument("--raw", action="store_true", help="do not filter other known answers out")
    add_argument("--per-relation", action="store_true", help="add the figures of each relation")
    add_argument(
        "--per-query", action="store_true", help="add reciprocal rank, MAP and precision@K"
    )
    add_argument(
        "--relation-queries", action="store_true", help="add the figures of (head, ?, tail)"
    )
    add_argument(
        "--auroc",
        action="store_true",
        help="add AUROC and average precision over all allowed pairs",
    )
    add_relation_option(parser)
    add_argument(
        "--max-facts", type=int, metavar="N", help="score a fixed random sample of the split"
    )
    add_argument(
        "--batch-size", type=int, metavar="N", help="queries scored at once; sets the memory"
    )
    add_one_end_option(parser)
    add_answer_filter_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc evaluate`, and return the exit status."""
    from cabkgc_hf import evaluate

    report = evaluate(
        arguments.model,
        arguments.data,
        distributed=True,
        **get_specified_options(arguments, *FORWARDED_OPTIONS) | get_model_options(arguments),
    )
    (print_json if arguments.json else print_report)(report)
    return 0
