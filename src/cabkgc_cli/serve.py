"""Answer other programs over HTTP, in JSON."""

import argparse

from cabkgc_cli.serving import add_server_options, run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cabkgc serve` to `parser`."""
    add_server_options(parser, "8000")


def run(arguments: argparse.Namespace) -> int:
    """Run the JSON server until it is stopped, and return the exit status."""
    from cabkgc_hf import serve

    return run_server(serve, arguments)
