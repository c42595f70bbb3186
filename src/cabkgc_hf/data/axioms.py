"""OWL and RDFS axioms about properties and disjoint classes, which are not used as triples."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.assembly import list_used_ids
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.iris import expand_term_names
from cabkgc_hf.errors import format_count

# An axiom is (subject, axiom type, object). For these types, the object is empty.
FUNCTIONAL = "FunctionalProperty"
INVERSE_FUNCTIONAL = "InverseFunctionalProperty"
SYMMETRIC = "SymmetricProperty"
_CHARACTERISTICS = FUNCTIONAL, INVERSE_FUNCTIONAL, SYMMETRIC
# For these types, the object is a property or a class.
INVERSE = "inverseOf"
EQUIVALENT = "equivalentProperty"
DOMAIN = "domain"
RANGE = "range"
DISJOINT = "disjointWith"
_BINARY_AXIOM_TYPES = INVERSE, EQUIVALENT, DOMAIN, RANGE, DISJOINT
# The subject is a class that is the head or tail of a triple derived from an OWL restriction. The
# other axioms are about individuals, so they do not apply to its triples.
RESTRICTED_CLASS = "Class"
LABEL = "label"  # stores the name of a term that occurs in no triple
_OTHER_PROPERTY_PREFIXES = (
    "",
    "Object",
    "Datatype",
    "Annotation",
    "Transitive",
    "Asymmetric",
    "Reflexive",
)
_DECLARATIONS = expand_term_names(
    *_CHARACTERISTICS,
    "IrreflexiveProperty",
    *(f"{prefix}Property" for prefix in _OTHER_PROPERTY_PREFIXES),
    *("Class", "Ontology", "NamedIndividual"),
)
_PREDICATES = expand_term_names(*_BINARY_AXIOM_TYPES, "subPropertyOf", "propertyDisjointWith")


Axiom = tuple[str, str, str]


def get_axiom_relations(axiom: Axiom) -> tuple[str, ...]:
    """Return the ids of the relations that `axiom` applies to."""
    subject, axiom_type, object_term = axiom
    if axiom_type in (INVERSE, EQUIVALENT):
        return subject, object_term
    return (subject,) if axiom_type in (*_CHARACTERISTICS, DOMAIN, RANGE) else ()


def remap_axiom_relations(axiom: Axiom, new_ids: dict[str, str]) -> Axiom:
    """Return `axiom` with its relation ids mapped through `new_ids`."""
    subject, object_term = (
        new_ids.get(term, term) if term in get_axiom_relations(axiom) else term
        for term in axiom[::2]
    )
    return subject, axiom[1], object_term


def extract_axioms(data: GraphData) -> GraphData:
    """Move the OWL and RDFS axioms from the splits of `data` to its `axioms`."""
    masks = {name: _compute_axiom_mask(table) for name, table in data.splits.items()}
    axiom_triples = pa.concat_tables(data[name].filter(mask) for name, mask in masks.items())
    if not len(axiom_triples):
        return data
    splits = {name: data[name].filter(pc.invert(mask)) for name, mask in masks.items()}
    axioms = {
        (head, _PREDICATES[predicate], tail)
        if predicate in _PREDICATES
        else (head, _DECLARATIONS[tail], "")
        for head, predicate, tail in zip(*axiom_triples.to_pydict().values(), strict=True)
        if _PREDICATES.get(predicate, _DECLARATIONS.get(tail))
        in (*_BINARY_AXIOM_TYPES, *_CHARACTERISTICS)
    }
    # Terms that occur only in axioms leave `entity_names`, where any id counts as an entity.
    schema_terms = set(list_used_ids("entity_names", {"": axiom_triples})).difference(
        list_used_ids("entity_names", splits)
    )
    names = data.entity_names
    referenced_terms = {
        term for axiom in axioms if axiom[1] in _BINARY_AXIOM_TYPES for term in axiom[::2]
    } & schema_terms
    axioms |= {(term, LABEL, names[term]) for term in referenced_terms if term in names}
    note = (
        f"{format_count(len(axiom_triples), 'axiom')} of OWL or RDFS taken as the schema, "
        "and not as facts."
    )
    return replace(
        data.with_splits(splits),
        attributes=data.attributes.filter(
            ~pc.field("entity").isin(pa.array(schema_terms, pa.string()))
        ),
        axioms=tuple(sorted({*data.axioms, *axioms})),
        entity_names={
            entity_id: name for entity_id, name in names.items() if entity_id not in schema_terms
        },
        notes=(*data.notes, note),
    )


def _compute_axiom_mask(table: pa.Table) -> pa.ChunkedArray:
    is_axiom = pc.is_in(table["relation"], pa.array(list(_PREDICATES)))
    is_type_triple = pc.is_in(table["relation"], pa.array(list(expand_term_names("type"))))
    if not pc.any(is_type_triple).as_py():
        return is_axiom
    return pc.or_(
        is_axiom, pc.and_(is_type_triple, pc.is_in(table["tail"], pa.array(list(_DECLARATIONS))))
    )
