"""Search a model's graph, ask it questions and review its lists, in your browser."""

import argparse

from cabkgc_cli.serving import add_server_options, run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cabkgc explore` to `parser`."""
    add_server_options(parser, "the model's last one, or any that is free")
    parser.add_argument(
        "--verdicts",
        metavar="FILE",
        help="a .csv file for a review's verdicts (default: one in your data directory)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Run the explorer until it is stopped, and return the exit status."""
    from cabkgc_hf import explore

    return run_server(explore, arguments, "verdicts")
