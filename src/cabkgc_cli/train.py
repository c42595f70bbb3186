"""Train a model on a graph and save it."""

import argparse
import shlex

from cabkgc_cli.options import DATA_HELP, add_data_options, get_data_options, get_specified_options
from cabkgc_cli.output import escape_unprintable, print_json
from cabkgc_cli.reports import print_report

SHARED_BY_PROCESSES = True
FORWARDED_OPTIONS = (
    *("recipe", "encoder", "epochs", "learning_rate", "batch_size", "seed"),
    *("overwrite", "evidence", "head_context", "relation_context", "both_directions"),
    *("max_length", "objective", "num_negatives", "folds", "effort"),
    *("resume", "start_from", "replace"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc train` to `parser`."""
    add_argument = parser.add_argument
    add_argument("data", metavar="DATA", help=DATA_HELP)
    add_argument(
        "--output", metavar="DIR", help="the model's directory (default: the data's name, -model)"
    )
    add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_argument(
        "--resume", action="store_true", help="go on from where the same command was stopped"
    )
    add_argument("--seed", type=int, metavar="N", help="default: 0")
    add_argument(
        "--effort",
        type=float,
        metavar="X",
        help="0 trains nothing, 0.25 is quick, 4 is thorough (default: 1)",
    )
    add_argument(
        "--from", dest="start_from", metavar="MODEL", help="go on from a model, with DATA added"
    )
    add_argument(
        "--replace", action="store_true", help="with --from: DATA replaces the model's graph"
    )
    add_data_options(parser)

    add_argument = parser.add_argument_group("the model").add_argument
    boolean_action = argparse.BooleanOptionalAction
    add_argument(
        "--recipe", choices=("default", "paper"), help="paper: BERT on word pieces; slow on a CPU"
    )
    add_argument(
        "--encoder", metavar="NAME", help="the paper recipe, with this encoder for BERT-base"
    )
    add_argument(
        "--evidence", action=boolean_action, help="evidence from the wider graph (paper: off)"
    )
    add_argument("--head-context", action=boolean_action, help="whether the encoder reads H_c")
    add_argument("--relation-context", action=boolean_action, help="whether the encoder reads R_c")
    add_argument("--both-directions", action=boolean_action, help="head queries too (paper: off)")
    add_argument(
        "--max-length", type=int, metavar="N", help="word pieces to a query (paper; default: 128)"
    )

    add_argument = parser.add_argument_group(
        "the encoder's training (defaults follow the graph)"
    ).add_argument
    add_argument("--epochs", type=int, metavar="N")
    add_argument("--learning-rate", type=float, metavar="X")
    add_argument("--batch-size", type=int, metavar="N")
    add_argument(
        "--folds", type=int, metavar="N", help="1 to 10: more is slower and a little better"
    )
    add_argument("--objective", choices=("softmax", "sampled_softmax", "margin"))
    add_argument("--num-negatives", type=int, metavar="N", help="rivals drawn for each batch")


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc train`, and return the exit status."""
    from cabkgc_hf import train

    options = get_specified_options(arguments, *FORWARDED_OPTIONS) | get_data_options(arguments)
    result = train(arguments.data, arguments.output, **options)
    if arguments.json:
        print_json(result)
        return 0
    if result["validation"]:
        print_report(result["validation"])
    else:
        print("There are no validation facts, so there is nothing to score the model on.\n")
    model, query = result["output"], result["example_query"]
    print(f"Saved to {model} after {result['seconds']:.0f} s. Next:")
    if result["facts"]["test"]:
        print(" ", shlex.join(["cabkgc", "evaluate", model]))
    query_flags = [f"--{slot}={value}" for slot, value in query.items()]
    print(
        " ",
        escape_unprintable(
            shlex.join(["cabkgc", "predict", model, *query_flags, "--include-known"])
        ),
    )
    print(" ", shlex.join(["cabkgc", "complete", model, "--output", "missing.csv"]))
    return 0
