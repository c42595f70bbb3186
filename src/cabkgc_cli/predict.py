"""Rank the missing entity or relation of one query, or of a file of them."""

import argparse
from collections.abc import Mapping
from typing import Any

from cabkgc_cli.options import (
    ANSWER_FILTER_OPTIONS,
    add_answer_filter_options,
    add_model_arguments,
    add_one_end_option,
    get_model_options,
    get_specified_options,
)
from cabkgc_cli.output import (
    escape_unprintable,
    print_explanations,
    print_json,
    print_table,
    report_errors,
)

FORWARDED_OPTIONS = (
    *("top_k", "include_known", "explain", "show_text", "one_end"),
    *ANSWER_FILTER_OPTIONS,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `cabkgc predict` to `parser`."""
    add_model_arguments(parser)
    add_argument = parser.add_argument
    add_argument("--head", metavar="H", help="an id or a name; give two of head, relation and tail")
    add_argument("--relation", metavar="R", help="an id or a name")
    add_argument("--tail", metavar="T", help="an id or a name")
    add_argument("--queries", metavar="FILE", help="a file of triples with ? in the open slot")
    add_argument("--top-k", type=int, metavar="K", help="answers to a query (default: 10)")
    add_argument("--include-known", action="store_true", help="keep known facts among the answers")
    add_argument("--explain", action="store_true", help="give each answer's reasons")
    add_argument(
        "--show-text", action="store_true", help="print what the paper recipe's encoder reads"
    )
    add_one_end_option(parser)
    add_answer_filter_options(parser)
    parser.set_defaults(refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    """Run `cabkgc predict`, and return the exit status."""
    from cabkgc_hf import predict

    query = get_specified_options(arguments, "head", "relation", "tail")
    if bool(query) == bool(arguments.queries):
        arguments.refuse("give two of --head, --relation and --tail, or else --queries FILE")
    results = predict(
        arguments.model,
        arguments.queries or [query],
        **get_specified_options(arguments, *FORWARDED_OPTIONS) | get_model_options(arguments),
    )
    for result in results:
        if arguments.json:
            print_json(result)
        elif "error" not in result:
            _print_answers(result, arguments.include_known)
    return report_errors(results, "query" if arguments.queries else None)


def _print_answers(result: Mapping[str, Any], include_known: bool) -> None:
    title = "({head}, {relation}, {tail})".format_map(dict.fromkeys(result, "?") | result["names"])
    answers = result["answers"]
    columns = {
        "#": list(range(1, len(answers) + 1)),
        "Answer": [answer["name"] for answer in answers],
    }
    if any(answer["entity"] != answer["name"] for answer in answers):
        columns["Id"] = [answer["entity"] for answer in answers]
    columns["Score"] = [answer["score"] for answer in answers]
    columns["Probability"] = [answer["probability"] for answer in answers]
    if include_known:
        columns["Known"] = ["yes" if answer["known"] else "" for answer in answers]
    else:
        title += ", known facts left out"
    if "text" in result:
        print(escape_unprintable(result["text"]))
    print_table(title, list(columns), list(zip(*columns.values(), strict=True)))
    if "note" in result:
        print(escape_unprintable(result["note"]), end="\n\n")
    for rank, answer in enumerate(answers, 1):
        print_explanations(f"{rank}. {answer['name']}", answer)
