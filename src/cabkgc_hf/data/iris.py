"""Conversion between ids and IRIs."""

import re
from urllib.parse import quote, unquote

CABKGC_NAMESPACE = "urn:cabkgc:"
STATEMENT_NAMESPACE = f"{CABKGC_NAMESPACE}statement:"  # for reified exported triples
RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
RDFS_NAMESPACE = "http://www.w3.org/2000/01/rdf-schema#"
OWL_NAMESPACE = "http://www.w3.org/2002/07/owl#"
ENCODED_ID_NAMESPACE = f"{CABKGC_NAMESPACE}id:"


def expand_term_names(*names: str) -> dict[str, str]:
    """Return a map from every full and prefixed form of the terms `names` to the local name.

    The namespaces are those of RDF, RDFS and OWL. Tables often use the prefixed forms.
    """
    prefixes = RDF_NAMESPACE, RDFS_NAMESPACE, OWL_NAMESPACE, "rdf:", "rdfs:", "owl:"
    return {prefix + name: name for name in names for prefix in prefixes}


def encode_id_as_iri(identifier: str) -> str:
    """Return `identifier` if it is a valid IRI outside `CABKGC_NAMESPACE`, else a URN for it."""
    from pyoxigraph import NamedNode

    encoded = ENCODED_ID_NAMESPACE + quote(identifier, safe="")
    try:
        return encoded if identifier.startswith(CABKGC_NAMESPACE) else NamedNode(identifier).value
    except ValueError:
        return encoded


def decode_iri_to_id(iri: str) -> str:
    """Return the id that `iri` represents. This is the inverse of `encode_id_as_iri`."""
    return (
        unquote(iri.removeprefix(ENCODED_ID_NAMESPACE))
        if iri.startswith(ENCODED_ID_NAMESPACE)
        else iri
    )


def get_local_name(iri: str) -> str:
    """Return the last segment of `iri`, its name if it has no label. A non-IRI is unchanged."""
    if not re.match(r"[A-Za-z][\w+.-]*://|urn:", iri):
        return iri
    segments = iri.split(":") if iri.startswith("urn:") else re.split("[/#]", iri)
    return unquote(next(segment for segment in reversed(segments) if segment))


def get_language_rank(language: str) -> int:
    """Return the preference rank of a label's language tag, where 0 is the most preferred.

    Wikidata's `mul` tags the name that most languages use.
    """
    language = language.lower()
    return {"en": 0, "mul": 2, "": 3}.get(language, 1 if language.startswith("en-") else 4)
