"""Write each entity's id, name, types and vector to a file."""

import argparse

from cabkgc_cli.options import add_model_arguments, get_model_options
from cabkgc_cli.output import escape_unprintable, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc embeddings` to `parser`."""
    add_model_arguments(parser)
    parser.add_argument("--output", metavar="FILE", required=True, help="a .parquet or .tsv file")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier such file")


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc embeddings`, and return the exit status."""
    from cabkgc_hf import embeddings

    result = embeddings(
        arguments.model,
        arguments.output,
        overwrite=arguments.overwrite,
        **get_model_options(arguments),
    )
    if arguments.json:
        print_json(result)
    else:
        template = "Wrote {entities:,} vectors of width {width}, from the {source}, to {output}."
        print(escape_unprintable(template.format_map(result)))
    return 0
