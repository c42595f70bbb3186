"""Conversion of ids to the IRIs under which other RDF data knows them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from urllib.parse import quote

from cabkgc_hf.data.iris import CABKGC_NAMESPACE, ENCODED_ID_NAMESPACE
from cabkgc_hf.errors import CabKgcError

# Of `prefixmaps`, in priority order. Its prefix.cc context is left out, since that defines common
# words, such as `language` and `user`.
_PREFIX_CONTEXTS = ("linked_data", "obo", "go", "bioregistry.upper")
_WIKIDATA_PREFIXES = {
    "wd": "http://www.wikidata.org/entity/",
    "wdt": "http://www.wikidata.org/prop/direct/",
}
_ABSOLUTE_IRI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://|(urn|mailto|tag|tel|did):")
_PREFIX_NAME = re.compile(r"[A-Za-z]([\w.-]*[\w-])?", re.ASCII)
_UNRESERVED_TEXT = re.compile(r"[\w.~-]*", re.ASCII)
_MAX_PREFIXES_SHOWN = 5


@cache
def load_standard_prefixes() -> dict[str, str]:
    """Return the namespace of each prefix of the W3C, the OBO Foundry and the Bioregistry."""
    from prefixmaps import load_context

    prefixes = dict(_WIKIDATA_PREFIXES)
    for name in reversed(_PREFIX_CONTEXTS):
        prefixes |= load_context(name).as_dict()
    return prefixes


def is_valid_iri(text: str) -> bool:
    """Return whether `text` is an absolute IRI."""
    from pyoxigraph import NamedNode

    try:
        NamedNode(text)
    except ValueError:
        return False
    return True


def check_prefixes(prefixes: Mapping[str, str]) -> None:
    """Raise `CabKgcError` unless `prefixes` maps prefix names, or "", to absolute IRIs."""
    for prefix, namespace in prefixes.items():
        if (prefix and not _PREFIX_NAME.fullmatch(prefix)) or not is_valid_iri(f"{namespace}a"):
            raise CabKgcError(
                f"Cannot use the prefix {prefix!r} for {namespace!r}. Expected a name and an "
                "absolute IRI, as in --prefix HGNC=http://identifiers.org/hgnc/."
            )


class IriEncoder:
    """Converts ids to IRIs, and records the prefixes that it used.

    Args:
        prefixes: The user's namespaces, which override the standard ones. That of the prefix ""
            holds the ids without a known prefix.
        local_prefixes: Prefixes that are never looked up among the standard ones, such as the names
            of the source's tables.
        has_iri_ids: Whether the ids were read from RDF, so that each valid IRI stays as it is.
    """

    def __init__(
        self,
        prefixes: Mapping[str, str],
        local_prefixes: Collection[str] = (),
        has_iri_ids: bool = False,
    ) -> None:
        self._prefixes, self._local_prefixes = prefixes, local_prefixes
        self._has_iri_ids = has_iri_ids
        self._unknown_prefix_counts: Counter[str] = Counter()
        self.namespaces = {"": prefixes.get("", ENCODED_ID_NAMESPACE)}  # those in use, by prefix

    def split_id(self, identifier: str) -> tuple[str | None, str]:
        """Return a key of `namespaces` and the rest of the IRI, or None and the whole IRI."""
        prefix, colon, local_name = identifier.partition(":")
        if not colon:
            return "", _percent_encode(identifier)
        iri = identifier[1:-1] if identifier[0] + identifier[-1] == "<>" else identifier
        is_iri = _ABSOLUTE_IRI.match(iri) or (self._has_iri_ids and prefix not in self._prefixes)
        if is_iri and not iri.startswith(CABKGC_NAMESPACE) and is_valid_iri(iri):
            return None, iri
        if not is_iri and prefix and self._register_prefix(prefix):
            return prefix, _percent_encode(local_name, safe="/:")
        return "", _percent_encode(identifier)

    def encode_id(self, identifier: str) -> str:
        """Return the IRI of `identifier`."""
        prefix, rest = self.split_id(identifier)
        return rest if prefix is None else self.namespaces[prefix] + rest

    def describe_prefixes(self) -> list[str]:
        """Return notes on the standard prefixes that were expanded, and on the unknown ones."""
        notes = []
        standard = [
            f"{prefix} as {namespace}"
            for prefix, namespace in self.namespaces.items()
            if prefix and prefix not in self._prefixes
        ]
        if standard:
            notes.append(f"Prefixes expanded: {', '.join(standard)}. To change one, give --prefix.")
        unknown = [name for name, _ in self._unknown_prefix_counts.most_common(_MAX_PREFIXES_SHOWN)]
        if unknown and "" not in self._prefixes:
            notes.append(
                f"Ids with the prefixes {', '.join(unknown)} are written under "
                f"{ENCODED_ID_NAMESPACE}, where no other data has them. To set a namespace, give "
                f"--prefix {unknown[0]}=IRI."
            )
        return notes

    def _register_prefix(self, prefix: str) -> bool:
        """Add `prefix` to `namespaces` if it is known, and return whether it is."""
        if prefix in self.namespaces:
            return True
        if prefix not in self._unknown_prefix_counts:
            if not _PREFIX_NAME.fullmatch(prefix):
                return False
            namespace = self._prefixes.get(prefix)
            if namespace is None and prefix not in self._local_prefixes:
                namespace = load_standard_prefixes().get(prefix)
            if namespace and is_valid_iri(f"{namespace}a"):
                self.namespaces[prefix] = namespace
                return True
        self._unknown_prefix_counts[prefix] += 1
        return False


def _percent_encode(text: str, safe: str = "") -> str:
    return text if _UNRESERVED_TEXT.fullmatch(text) else quote(text, safe)
