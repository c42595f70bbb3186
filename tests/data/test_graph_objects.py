"""Graph objects of other libraries, and the node-link formats that they write."""

import json

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest

from cabkgc_hf import CabKgcError, load, load_data

TRIPLES = [("ann", "knows", "bob"), ("bob", "likes", "cy"), ("ann", "likes", "bob")]


def collect_rows(table):
    return set(zip(*table.to_pydict().values(), strict=True))


def collect_triples(data):
    return collect_rows(pa.concat_tables(data.splits.values()))


def list_symmetric_relations(data):
    return [key for key, axiom_type, _ in data.axioms if axiom_type == "SymmetricProperty"]


@pytest.fixture(params=["object", "graphml", "json"])
def load_networkx(request, tmp_path):
    """Return a function that loads a NetworkX graph directly, or from a file that it wrote."""

    def load(graph):
        path = tmp_path / f"graph.{request.param}"
        if request.param == "graphml":
            nx.write_graphml(graph, path)
        elif request.param == "json":
            path.write_text(json.dumps(nx.node_link_data(graph, edges="edges")))
        return load_data(graph if request.param == "object" else path)

    return load


@pytest.mark.parametrize("relation_attribute", ["key", "relation", "label"])
def test_networkx_multigraph_gives_relations(load_networkx, relation_attribute):
    graph = nx.MultiDiGraph()
    for head, relation, tail in TRIPLES:
        graph.add_edge(head, tail, weight=0.5, **{relation_attribute: relation})
    data = load_networkx(graph)
    assert (collect_triples(data), data.axioms) == (set(TRIPLES), ())


def test_undirected_graph_gives_symmetric_relation_and_keeps_isolated_nodes(load_networkx):
    graph = nx.path_graph(3)
    graph.add_node(7)
    data = load_networkx(graph)
    assert collect_triples(data) == {("0", "related_to", "1"), ("1", "related_to", "2")}
    assert (list_symmetric_relations(data), list(data.entity_names)) == (["related_to"], ["7"])


def test_node_data_gives_names_and_attributes_and_edge_texts_no_relation(load_networkx):
    graph = nx.Graph()
    graph.add_node("a", name="Ann", age=30, zip="06897")
    graph.add_node("b", name="Bob", age=40)
    graph.add_edge("a", "b", description="They met.", keywords="work", source_id="chunk-1")
    data = load_networkx(graph)
    assert collect_triples(data) == {("a", "related_to", "b")}
    assert data.entity_names == {"a": "Ann", "b": "Bob"}
    assert collect_rows(data.attributes) == {
        ("a", "age", "30", "number"),
        ("b", "age", "40", "number"),
        ("a", "zip", "06897", "text"),
    }


def test_relation_with_any_directed_edge_is_not_symmetric(write):
    edges = [("a", "near", "b", ""), ("b", "owns", "c", 'directed="true"'), ("c", "owns", "d", "")]
    text = "".join(
        f'<edge source="{head}" target="{tail}" {flag}><data key="rel">{relation}</data></edge>'
        for head, relation, tail, flag in edges
    )
    path = write(f'<graphml><graph edgedefault="undirected">{text}</graph></graphml>', "g.graphml")
    assert list_symmetric_relations(load_data(path)) == ["near"]


@pytest.mark.parametrize(
    ("node_ids", "expected_pairs"),
    [
        (["x", "y", "z"], {("x", "z"), ("y", "x")}),
        ([1, 2, 3], {("1", "3"), ("2", "1")}),
        ([2, 1, 0], {("0", "2"), ("1", "0")}),
    ],
)
def test_links_go_by_position_unless_they_match_node_ids(write, node_ids, expected_pairs):
    links = [{"source": 0, "target": 2}, {"source": 1, "target": 0}]
    document = {"nodes": [{"id": key} for key in node_ids], "links": links}
    data = load_data(write(json.dumps(document), "graph.json"))
    assert {triple[::2] for triple in collect_triples(data)} == expected_pairs


@pytest.mark.parametrize(
    ("graph", "message"),
    [(nx.empty_graph(3), "no edges"), (nx.Graph([(1, "1")]), "2 nodes.*'1'.*relabel_nodes")],
)
def test_unreadable_networkx_graph_is_reported(graph, message):
    with pytest.raises(CabKgcError, match=message):
        load_data(graph)


def test_pyg_hetero_data_gives_typed_entities():
    pyg = pytest.importorskip("torch_geometric")
    import torch

    graph = pyg.data.HeteroData()
    graph["user"].x, graph["user"].age = torch.zeros(3, 4), torch.tensor([30, 40, 50])
    graph["user"].train_mask = torch.ones(3, dtype=torch.bool)
    graph["film"].title = ["Alien", "Brazil"]
    graph["user", "rates", "film"].edge_index = torch.tensor([[0, 1], [0, 1]])
    graph["film", "genre"].edge_index = torch.tensor([[1], [0]])
    for source in (graph, pyg.transforms.ToUndirected()(graph)):
        data = load_data(source)
        assert collect_triples(data) == {
            ("user:0", "rates", "film:0"),
            ("user:1", "rates", "film:1"),
            ("film:1", "related_to", "genre:0"),
        }
    assert (data.entity_names["film:1"], data.entity_types["user:2"]) == ("Brazil", ["user"])
    assert collect_rows(data.attributes) == {
        (f"user:{index}", "age", age, "number") for index, age in enumerate(["30", "40", "50"])
    }
    plain = pyg.data.Data(edge_index=torch.tensor([[0, 1], [1, 2]]), edge_type=torch.tensor([5, 6]))
    assert collect_triples(load_data(plain)) == {("0", "5", "1"), ("1", "6", "2")}
    graph["user", "rates", "film"].edge_label_index = torch.tensor([[0], [1]])
    with pytest.raises(CabKgcError, match="RandomLinkSplit"):
        load_data(graph)


def test_pykeen_factories_give_labeled_triples_and_splits(monkeypatch, tmp_path):
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))  # importing PyKEEN creates its directories
    factories = pytest.importorskip("pykeen.triples")
    from pykeen.datasets import Nations

    factory = factories.TriplesNumericLiteralsFactory.from_labeled_triples(
        np.array(TRIPLES), numeric_triples=np.array([("ann", "height", "1.7")])
    )
    data = load_data(factory)
    assert collect_triples(data) == set(TRIPLES)
    assert collect_rows(data.attributes) == {("ann", "height", "1.7", "number")}
    factory = factories.TriplesFactory.from_labeled_triples(
        np.array(TRIPLES), create_inverse_triples=True
    )
    assert collect_triples(load_data(factory)) == set(TRIPLES)
    assert ("1", "1", "2") in collect_triples(load_data(factory.to_core_triples_factory()))
    assert list(map(len, load_data(Nations()).splits.values())) == [1592, 199, 201]


def test_score_takes_graph_objects():
    import rdflib

    graph, statements = nx.DiGraph(), rdflib.Graph()
    graph.add_edge("ann", "cy", relation="knows")
    statements.add(tuple(map(rdflib.URIRef, ("ann", "knows", "cy"))))
    statements.add((rdflib.URIRef("ann"), rdflib.URIRef("age"), rdflib.Literal(30)))
    model = load(nx.MultiDiGraph([(h, t, r, {}) for h, r, t in TRIPLES]), name_encoder=None)
    assert model.score(graph) == model.score(statements) == model.score([("ann", "knows", "cy")])
