"""Writers for each layout that `load_data` reads, used by the tests and benchmarks/reading.py.

Each function in `WRITERS` takes an output `directory`, a list of (head, relation, tail) `triples`
and `names`, a mapping from entity id to name. It returns the path to pass to `load_data`. Its
`__name__` is the layout's name in the `--layouts` option and the output of benchmarks/reading.py.
"""

import csv
import gzip
import json
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import pyarrow as pa
from pyarrow import parquet

BASE_IRI = "http://example.org/"
RDFS = "http://www.w3.org/2000/01/rdf-schema#"


def write_table(path, header, rows, encoding="utf-8"):
    """Write CSV if `path` ends in .csv, otherwise TSV (gzipped for .gz), and return `path`."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", encoding=encoding, newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([header, *rows] if header else rows)
        else:
            file.writelines("\t".join(row) + "\n" for row in ([header, *rows] if header else rows))
    return path


def write_lines(path, texts):
    """Write each of `texts` as one UTF-8 line and return `path`."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(text + "\n" for text in texts)
    return path


def plain_csv(directory, triples, names):
    write_table(directory / "nodes.csv", ("id", "name"), names.items())
    write_table(directory / "edges.csv", ("head", "relation", "tail"), triples)
    return directory


def utf16(directory, triples, names):
    write_table(directory / "nodes.txt", ("id", "name"), names.items(), "utf-16")
    write_table(directory / "edges.txt", ("head", "relation", "tail"), triples, "utf-16")
    return directory


def kgx_tsv(directory, triples, names):
    nodes = (
        (entity_id, "biolink:NamedThing|biolink:Entity", name) for entity_id, name in names.items()
    )
    write_table(directory / "merged-kg_nodes.tsv", ("id", "category", "name"), nodes)
    header = ("id", "subject", "predicate", "object", "relation", "negated")
    edges = ((f"urn:{index}", *triple, "RO:1", "") for index, triple in enumerate(triples))
    write_table(directory / "merged-kg_edges.tsv", header, edges)
    return directory


def kgx_json_lines(directory, triples, names):
    nodes = (
        {"id": entity_id, "name": name, "category": ["biolink:Entity"]}
        for entity_id, name in names.items()
    )
    write_lines(directory / "graph_nodes.jsonl", map(json.dumps, nodes))
    edges = ({"subject": h, "predicate": r, "object": t, "relation": "RO:1"} for h, r, t in triples)
    write_lines(directory / "graph_edges.jsonl", map(json.dumps, edges))
    return directory


def neo4j_import(directory, triples, names):
    nodes = ((entity_id, name, "Thing;Known") for entity_id, name in names.items())
    write_table(directory / "things.csv", ("thingId:ID(Thing)", "name:string", ":LABEL"), nodes)
    write_table(directory / "ties-header.csv", (":START_ID(Thing)", ":END_ID(Thing)", ":TYPE"), [])
    write_table(directory / "ties-part000.csv", (), [(h, t, r) for h, r, t in triples])
    return directory


def apoc_csv(directory, triples, names):
    nodes = [(entity_id, ":Thing", name, "", "", "") for entity_id, name in names.items()]
    header = ("_id", "_labels", "name", "_start", "_end", "_type")
    return write_table(
        directory / "all.csv", header, nodes + [("", "", "", h, t, r) for h, r, t in triples]
    )


def apoc_json(directory, triples, names):
    nodes = [
        {"type": "node", "id": entity_id, "labels": ["Thing"], "properties": {"name": name}}
        for entity_id, name in names.items()
    ]
    edges = (
        {"type": "relationship", "id": str(index), "label": r, "start": {"id": h}, "end": {"id": t}}
        for index, (h, r, t) in enumerate(triples)
    )
    return write_lines(directory / "all.json", [*map(json.dumps, nodes), *map(json.dumps, edges)])


def gremlin(directory, triples, names):
    nodes = ((entity_id, "thing", name) for entity_id, name in names.items())
    write_table(directory / "vertices.csv", ("~id", "~label", "name:String"), nodes)
    edges = ((f"e{index}", h, t, r) for index, (h, r, t) in enumerate(triples))
    write_table(directory / "edges.csv", ("~id", "~from", "~to", "~label"), edges)
    return directory


def gephi(directory, triples, names):
    write_table(directory / "graph [Nodes].csv", ("Id", "Label"), names.items())
    edges = ((h, t, "Directed", str(index), r, "1") for index, (h, r, t) in enumerate(triples))
    write_table(
        directory / "graph [Edges].csv",
        ("Source", "Target", "Type", "Id", "Label", "Weight"),
        edges,
    )
    return directory


def primekg(directory, triples, names):
    node_columns = [
        f"{node}_{field}" for node in "xy" for field in ("index", "id", "type", "name", "source")
    ]
    node = {entity_id: (entity_id, "7", "drug", name, "DB") for entity_id, name in names.items()}
    rows = ((r, "link", *node[h], *node[t]) for h, r, t in triples)
    return write_table(directory / "kg.csv", ("relation", "display_relation", *node_columns), rows)


def hetionet(directory, triples, names):
    nodes = ((entity_id, name, "Gene") for entity_id, name in names.items())
    write_table(directory / "hetionet-v1.0-nodes.tsv", ("id", "name", "kind"), nodes)
    write_table(directory / "hetionet-v1.0-edges.sif.gz", ("source", "metaedge", "target"), triples)
    return directory


def kgtk(directory, triples, names):
    labels = [
        (entity_id, "label", "'" + name.replace("'", "\\'") + "'@en")
        for entity_id, name in names.items()
    ]
    rows = ((f"k{index}", *row) for index, row in enumerate([*triples, *labels]))
    return write_table(directory / "graph.tsv", ("id", "node1", "label", "node2"), rows)


def openke(directory, triples, names):
    entities = {name: str(index) for index, name in enumerate(names)}
    relations = {
        name: str(index) for index, name in enumerate(dict.fromkeys(r for _, r, _ in triples))
    }
    write_table(directory / "entity2id.txt", [str(len(entities))], entities.items())
    write_table(directory / "relation2id.txt", [str(len(relations))], relations.items())
    rows = (f"{entities[h]} {entities[t]} {relations[r]}" for h, r, t in triples)
    write_lines(directory / "train2id.txt", [str(len(triples)), *rows])
    write_table(directory / "entity2text.txt", (), names.items())
    return directory


def kg_bert(directory, triples, names):
    write_table(directory / "train.tsv", (), ((*triple, "1") for triple in triples))
    write_table(directory / "entity2text.txt", (), names.items())
    return directory


def node_link(directory, triples, names):
    nodes = [{"id": entity_id, "name": name} for entity_id, name in names.items()]
    links = [{"source": h, "target": t, "key": r} for h, r, t in triples]
    return write_lines(directory / "graph.json", [json.dumps({"nodes": nodes, "links": links})])


def parquet_parts(directory, triples, names):
    parquet.write_table(
        pa.table({"id": [*names], "name": [*names.values()]}), directory / "nodes.parquet"
    )
    (parts_directory := directory / "edges.parquet").mkdir()
    (parts_directory / "_SUCCESS").touch()
    for index in range(2):
        columns = [pa.array(column, pa.binary()) for column in zip(*triples[index::2], strict=True)]
        parquet.write_table(
            pa.table(columns, ["src", "rel", "dst"]), parts_directory / f"part-{index}.parquet"
        )
    return directory


def generate_statements(triples, names):
    """Yield an unterminated N-Triples statement for each triple and each entity name."""
    yield from (f"<{BASE_IRI}{h}> <{BASE_IRI}{r}> <{BASE_IRI}{t}>" for h, r, t in triples)
    for entity_id, name in names.items():
        yield f"<{BASE_IRI}{entity_id}> <{RDFS}label> {json.dumps(name, ensure_ascii=False)}@en"


def n_quads(directory, triples, names):
    return write_lines(
        directory / "graph.nq",
        (f"{text} <{BASE_IRI}g> ." for text in generate_statements(triples, names)),
    )


def trig(directory, triples, names):
    body = (f"{text} ." for text in generate_statements(triples, names))
    return write_lines(directory / "graph.trig", [f"<{BASE_IRI}g> {{", *body, "}"])


def json_ld(directory, triples, names):
    nodes = {
        entity_id: {"@id": BASE_IRI + entity_id, f"{RDFS}label": name}
        for entity_id, name in names.items()
    }
    for h, r, t in triples:
        nodes[h].setdefault(BASE_IRI + r, []).append({"@id": BASE_IRI + t})
    return write_lines(directory / "graph.jsonld", [json.dumps([*nodes.values()])])


def owl(directory, triples, names):
    xml_header = f"""<?xml version="1.0"?><!DOCTYPE rdf:RDF [<!ENTITY ex "{BASE_IRI}">]>
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:rdfs="{RDFS}"
  xmlns:owl="http://www.w3.org/2002/07/owl#">"""
    format_description = '<rdf:Description rdf:about="&ex;{}">{}</rdf:Description>'.format
    format_restriction = (
        '<rdfs:subClassOf><owl:Restriction><owl:onProperty rdf:resource="&ex;{}"/>'
        '<owl:someValuesFrom rdf:resource="&ex;{}"/></owl:Restriction></rdfs:subClassOf>'
    ).format
    labels = (
        format_description(entity_id, f"<rdfs:label>{escape(name)}</rdfs:label>")
        for entity_id, name in names.items()
    )
    axioms = (format_description(h, format_restriction(quote(r), t)) for h, r, t in triples)
    return write_lines(directory / "graph.owl", [xml_header, *labels, *axioms, "</rdf:RDF>"])


def graphml(directory, triples, names):
    xml_header = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="d0" for="node" attr.name="name"/><key id="d1" for="edge" attr.name="label"/>
<graph edgedefault="undirected">"""
    nodes = (
        f'<node id={quoteattr(entity_id)}><data key="d0">{escape(name)}</data></node>'
        for entity_id, name in names.items()
    )
    edges = (
        f'<edge source="{h}" target="{t}"><data key="d1">{r}</data></edge>' for h, r, t in triples
    )
    return write_lines(
        directory / "graph.graphml", [xml_header, *nodes, *edges, "</graph></graphml>"]
    )


def obo(directory, triples, names):
    terms = {
        entity_id: f"[Term]\nid: {entity_id}\nname: {name}\n".replace("!", "\\!")
        for entity_id, name in names.items()
    }
    for h, r, t in triples:
        terms[h] += f"relationship: {r} {t} ! a comment\n"
    return write_lines(directory / "graph.obo", ["format-version: 1.2\n", *terms.values()])


WRITERS = (
    *(plain_csv, utf16, kgx_tsv, kgx_json_lines, neo4j_import, apoc_csv, apoc_json, gremlin, gephi),
    *(primekg, hetionet, kgtk, openke, kg_bert, node_link, parquet_parts, n_quads, trig, json_ld),
    *(owl, graphml, obo),
)


def strip_id_prefix(entity_id):
    """Remove the RDF base IRI or the Neo4j id space prefix from `entity_id`."""
    return entity_id.removeprefix(BASE_IRI).removeprefix("Thing:")
