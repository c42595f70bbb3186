"""Result types. Each is a plain dict, and is what `--json` prints."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one


# One explanation of a score. `effect` is its attribution, in logits.
class Reason(TypedDict):
    kind: Literal["path", "similar", "encoder", "schema", "against"]
    text: str
    effect: float
    facts: list[list[str]]  # head, relation and tail, as ids
    hits: NotRequired[int]  # of `cases`, for a path type or for similar entities
    cases: NotRequired[int]
    like_names: NotRequired[list[list[str]]]  # the id pairs of its text k-NN edges


# One ranked answer to a query.
class Answer(TypedDict):
    entity: str  # for a relation query, the relation's id
    name: str
    score: float
    probability: float
    known: bool
    reasons: NotRequired[list[Reason]]


class _Row(TypedDict, total=False):
    """An input query or triple. An invalid row of a batch has only its slots and `error`."""

    head: str | None
    relation: str | None
    tail: str | None
    names: dict[str, str]
    error: str


# The ranked answers to one query.
class Prediction(_Row, total=False):
    answers: list[Answer]
    text: str
    note: str  # warns that the entity has no triple of the relation


# The scores of one given triple.
class ScoredFact(_Row, total=False):
    score: float
    probability: float
    known: bool
    known_false: bool
    claim_probability: float
    reasons: list[Reason]


class _ListedFact(TypedDict):
    head: str
    relation: str
    tail: str
    head_name: str
    relation_name: str
    tail_name: str
    reasons: NotRequired[list[Reason]]


class MissingFact(_ListedFact):
    """A triple that is predicted to be missing from the graph."""

    probability: float


class DoubtfulFact(_ListedFact):
    """A triple of the graph that may be wrong. `doubt` is its error probability."""

    doubt: float
    suggestion: str  # an entity's id, or empty
    suggestion_name: str
    suggestion_for: Literal["head", "tail", ""]


class _Written(TypedDict, total=False):
    """The keys that are present only with an output file."""

    output: str
    written: int


class Completion(_Written):
    """The result of `complete`."""

    pairs: int
    worth_asking: int
    asked: int
    entailed: NotRequired[int]  # with an ontology: the number of missing triples that it entails
    facts: NotRequired[list[MissingFact]]  # without an output file


class Audit(_Written):
    """The result of `audit`."""

    audited: int
    expected_errors: float
    breaking_schema: int
    facts: NotRequired[list[DoubtfulFact]]  # without an output file


class Step(TypedDict):
    """One edge of a rule's path."""

    relation: str
    inverse: bool


class Rule(TypedDict):
    """A path type that predicts `relation`, with its counts and confidence."""

    relation: str
    path: list[Step]
    hits: int
    cases: int
    confidence: float
    text: str


class Embeddings(_Written):
    """The result of exporting entity embeddings."""

    entities: int
    width: int
    source: Literal["encoder", "graph", "graph and names"]
    table: NotRequired[Any]  # without an output file: an Arrow table


Metrics = dict[str, float]  # mrr, mr, hits@k and count


class Report(TypedDict):
    """The result of `evaluate`. See docs/evaluation.md."""

    tail: Metrics | None
    head: Metrics | None
    both: Metrics | None
    protocol: dict[str, Any]
    mrr_interval: dict[str, list[float] | None]
    baseline: dict[str, Metrics | None]
    subsets: dict[str, dict[str, Metrics | None]]
    relations: NotRequired[dict[str, dict[str, Any]]]
    per_query: NotRequired[dict[str, Metrics | None]]
    relation: NotRequired[Metrics]
    types: NotRequired[dict[str, Metrics | None]]
    auroc: NotRequired[float]
    average_precision: NotRequired[float]
