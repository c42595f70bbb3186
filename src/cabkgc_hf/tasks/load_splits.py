"""`load_splits`: the entities and splits that `evaluate` uses for a data source."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import to_relation_index
from cabkgc_hf.tasks.model_input import resolve_data_processor


@dataclass(frozen=True, repr=False)
class GraphSplits:
    """The ids and the splits of a graph.

    Attributes:
        entities: The sorted entity ids. They are the columns of a scoring function's result.
        relations: The sorted relation ids.
        train, validation, test: Arrow tables with the string columns head, relation and tail.
    """

    entities: list[str]
    relations: list[str]
    train: pa.Table
    validation: pa.Table
    test: pa.Table


def load_splits(data: Any, **options: Any) -> GraphSplits:
    """Read and split `data` as `evaluate` and `train` do, without building a model.

    The splits may differ from those of `load_data`, which ignores `split_by`, `target_relation`
    and the equivalences that a schema declares.

    Args:
        data: A data source, in any form that `load` accepts.
        **options: The keywords of `load_data`, `target_relation` and `split_by`. Pass the same
            values to `evaluate`.
    """
    graph = resolve_data_processor(data, options).graph
    tables = {name: _decode_triples(graph, triples) for name, triples in graph.splits.items()}
    return GraphSplits(list(graph.entities.ids), list(graph.relations.ids), **tables)


def _decode_triples(graph: KnowledgeGraph, triples: np.ndarray) -> pa.Table:
    heads, relations, tails = triples.T
    entity_ids, relation_ids = graph.entities.ids.array, graph.relations.ids.array
    columns = [
        entity_ids.take(heads),
        relation_ids.take(to_relation_index(relations)),
        entity_ids.take(tails),
    ]
    return pa.table(columns, schema=TRIPLE_ARROW_SCHEMA)
