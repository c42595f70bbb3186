"""Options and startup code shared by the `explore` and `serve` commands."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from cabkgc_cli.options import add_model_arguments, get_model_options, get_specified_options


def add_server_options(parser: argparse.ArgumentParser, default_port_help: str) -> None:
    """Add the model and network options. `default_port_help` describes the default `--port`."""
    add_model_arguments(parser)
    add_argument = parser.add_argument
    add_argument("--port", type=int, metavar="N", help=f"default: {default_port_help}")
    add_argument(
        "--host", metavar="ADDRESS", help="default: 127.0.0.1, which only this machine reaches"
    )
    add_argument(
        "--allow-host",
        dest="allowed_hosts",
        action="append",
        metavar="NAME",
        help="another name that requests may use for this machine; repeatable",
    )


def run_server(
    start_server: Callable[..., Any], arguments: argparse.Namespace, *extra_option_names: str
) -> int:
    """Start a server, print its URL, block until it is stopped, and return the exit status.

    Args:
        start_server: `cabkgc_hf.explore` or `cabkgc_hf.serve`.
        arguments: The parsed command line.
        *extra_option_names: Additional attributes of `arguments` to pass to `start_server`.
    """
    options = get_specified_options(
        arguments, "port", "host", "allowed_hosts", *extra_option_names
    ) | get_model_options(arguments)
    server = start_server(arguments.model, block=False, **options)
    connection_info = {"url": server.printable_url, "token": server.printable_token}
    server.run_until_stopped(
        json.dumps(connection_info) if arguments.json else server.startup_message
    )
    return 0
