"""The command line that the four publishers share."""

import argparse
import json
import sys


def main(name: str) -> None:
    """Parse the command line and publish the benchmark `name`."""
    parser = argparse.ArgumentParser(
        description=f"Write {name} as Parquet files and a card that datasets.load_dataset reads."
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--mirror", metavar="FOLDER_OR_URL", help="stands in for the start of the upstream URLs"
    )
    parser.add_argument("--push", metavar="REPO", help="also upload to this Hub repository")
    parser.add_argument("--public", action="store_true", help="make the new repository public")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier output, here and on the Hub"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = vars(parser.parse_args())
    as_json = options.pop("json")
    if options["public"] and not options["push"]:
        parser.error("--public needs --push REPO")

    # The package takes seconds to import, which --help should not wait for.
    from cabkgc_hf.data.publishing import publish_benchmark
    from cabkgc_hf.errors import CabKgcError

    try:
        result = publish_benchmark(name, **options)
    except (CabKgcError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if as_json:
        print(json.dumps(result))
        return
    split_counts = ", ".join(
        f"{count:,} {split}" for split, count in result["rows"]["default"].items()
    )
    print(f"Wrote {name} to {result['output']}: {split_counts}.")
    if result["url"]:
        print(f"Pushed to {result['url']}")
