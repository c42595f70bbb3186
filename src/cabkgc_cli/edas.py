"""Rank methods, and your own runs among them, over several metrics and data sets."""

import argparse

from cabkgc_cli.options import add_encoding_option, get_specified_options
from cabkgc_cli.output import escape_unprintable, print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc edas` to `parser`."""
    parser.add_argument(
        "tables",
        nargs="+",
        metavar="TABLE",
        help="a CSV, TSV or Excel table, or a .json report from `cabkgc evaluate --json`",
    )
    for option, help_text in (
        ("--dataset", "compare on this data set alone"),
        ("--metric", "compare on this metric alone"),
        ("--lower-is-better", "a criterion where lower is better, besides mean rank"),
        ("--name", "what to call a report's run: once for each report, or once for all"),
    ):
        parser.add_argument(
            option, action="append", default=[], metavar="NAME", help=f"{help_text} (repeatable)"
        )
    parser.add_argument(
        "--weight",
        action="append",
        default=[],
        type=_parse_named_weight,
        metavar="NAME=W",
        help="the weight of a metric, a data set or both, such as mrr=2; others get 1 (repeatable)",
    )
    parser.add_argument(
        "--direction",
        choices=("both", "tail", "head"),
        help="which metrics of the reports to use (default: both if all have it, or else tail)",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the ranking as PNG, SVG or PDF")
    parser.add_argument("--overwrite", action="store_true", help="replace the plot if it exists")
    add_encoding_option(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc edas`, and return the exit status."""
    from cabkgc_hf import edas

    ranking = edas(
        *arguments.tables,
        weights=dict(arguments.weight),
        lower_is_better=arguments.lower_is_better,
        datasets=arguments.dataset,
        metrics=arguments.metric,
        names=arguments.name,
        **get_specified_options(arguments, "direction", "plot", "overwrite", "encoding"),
    )
    if arguments.json:
        print_json(ranking)
        return 0
    columns = ["rank", "method", "score", "criteria"]
    if any(row["direction"] for row in ranking):
        columns += ["direction", "protocol"]
    print_table("EDAS ranking", columns, [[row[name] for name in columns] for row in ranking])
    metrics = dict.fromkeys(metric for row in ranking for metric in row["metrics"])
    print(escape_unprintable(f"Metrics: {', '.join(metrics)}."))
    return 0


def _parse_named_weight(text: str) -> tuple[str, float]:
    try:
        name, weight = text.rsplit("=", 1)
        return name, float(weight)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, such as mrr=2") from None
