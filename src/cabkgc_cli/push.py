"""Upload a model, with its graph and a card, to a private Hub repository."""

import argparse

from cabkgc_cli.options import add_model_arguments, get_model_options, get_specified_options
from cabkgc_cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc push` to `parser`."""
    add_model_arguments(parser)
    add_argument = parser.add_argument
    add_argument("repo", metavar="REPO", help="owner/name, or a name under your own account")
    add_argument(
        "--public", action="store_true", help="let anyone read the model and the facts in it"
    )
    add_argument(
        "--overwrite", action="store_true", help="push to a repository that already holds files"
    )
    add_argument("--branch", help="push to this branch")


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc push`, and return the exit status."""
    from cabkgc_hf import push

    options = get_specified_options(arguments, "public", "overwrite", "branch") | get_model_options(
        arguments
    )
    result = push(arguments.model, arguments.repo, **options)
    if arguments.json:
        print_json(result)
    else:
        print(f"Pushed to {result['url']} ({'public' if arguments.public else 'private'}).")
        if arguments.branch:
            print(f"Load it with --revision {arguments.branch}.")
    return 0
