"""CLI options are forwarded to the library functions as keywords, only when specified."""

import pytest

import cabkgc_hf

GRAPH_READING_COMMANDS = [
    "train edges.tsv",
    "add model edges.tsv --output new",
    "evaluate model edges.tsv",
]
TEXT_READING_COMMANDS = [
    *GRAPH_READING_COMMANDS,
    "predict model --queries queries.tsv",
    "score model triples.tsv",
    "complete model --output missing.csv",
    "edas results.csv",
]


@pytest.mark.parametrize(
    ("command", "option"),
    [(command, "nodes") for command in GRAPH_READING_COMMANDS]
    + [(command, "encoding") for command in TEXT_READING_COMMANDS],
)
def test_read_option_is_forwarded_only_when_specified(cabkgc, monkeypatch, command, option):
    calls = []

    def record_call(*arguments, **options):
        calls.append(options)
        raise cabkgc_hf.CabKgcError("stop after recording the call")

    monkeypatch.setattr(cabkgc_hf, command.split()[0], record_call)
    cabkgc(*command.split())
    cabkgc(*command.split(), f"--{option}", "value")
    assert option not in calls[0]
    assert calls[1] == calls[0] | {option: "value"}
