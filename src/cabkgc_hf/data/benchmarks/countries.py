"""`countries`, the built-in graph, generated from the Unicode CLDR data that ships with Babel.

CLDR is copyright Unicode, Inc., under the Unicode License v3: https://www.unicode.org/license.txt
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from cabkgc_hf.data.assembly import RawGraphData, assemble_splits
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.data.splitting import split_triples_by_hash

# Babel omits CLDR's table of regions, but a time zone's id starts with its geographic area.
_REGION_BY_ZONE_AREA = {
    "Africa": "Africa",
    "America": "Americas",
    "Antarctica": "Antarctic",
    "Arctic": "Arctic",
    "Asia": "Asia",
    "Atlantic": "Atlantic Ocean",
    "Australia": "Oceania",
    "Europe": "Europe",
    "Indian": "Indian Ocean",
    "Pacific": "Oceania",
}
# These time zones would put Spain in Africa, Chile in Oceania, and so on.
_OUTLYING_ZONES = {
    *("Africa/Ceuta", "Antarctica/Macquarie", "Atlantic/Azores", "Atlantic/Canary"),
    *("Atlantic/Madeira", "Europe/Simferopol", "Pacific/Easter", "Pacific/Galapagos"),
    "Pacific/Honolulu",
}
# CLDR's names for these two scripts are meaningful only after the word "Chinese".
_SCRIPT_NAMES = {"Hans": "Simplified Chinese", "Hant": "Traditional Chinese"}
_MIN_SPEAKER_PERCENT = 2.0
# If two entities share a name, such as Nauru and its language, the earlier type keeps it.
_ENTITY_TYPES = ("country", "region", "language", "currency", "script", "zone")


@dataclass(frozen=True, order=True)
class _Entity:
    entity_type: str
    code: str
    name: str | None  # None where CLDR has no English name

    @property
    def id(self) -> str:
        return f"{self.entity_type}:{self.code}"


_Triple = tuple[_Entity, str, _Entity]


def build_countries() -> GraphData:
    """Build the `countries` dataset, in which every entity occurs in the training split."""
    triples = sorted(
        {triple for triple in _CldrReader().iter_triples() if triple[0].name and triple[2].name}
    )
    table = to_triple_table([(head.id, relation, tail.id) for head, relation, tail in triples])
    texts = {
        "entity_names": _assign_unique_names(
            {entity for triple in triples for entity in triple[::2]}
        ),
        "relation_names": {relation: relation.replace("_", " ") for _, relation, _ in triples},
    }
    return assemble_splits(
        "countries",
        RawGraphData(_move_unseen_entities_to_train(split_triples_by_hash(table)), texts),
    )


class _CldrReader:
    def __init__(self) -> None:
        from babel.core import Locale, get_global

        self.english_locale = Locale("en")
        self.zones: Mapping[str, Any] = get_global("territory_zones")
        self.zone_groups: Mapping[str, Any] = get_global("meta_zones")
        self.languages: Mapping[str, Any] = get_global("territory_languages")
        self.currencies: Mapping[str, Any] = get_global("territory_currencies")
        self.likely_locales: Mapping[str, Any] = get_global("likely_subtags")

    def iter_triples(self) -> Iterator[_Triple]:
        """Yield the triples of every country, possibly with duplicates and unnamed entities."""
        # The zone table lists the current territories, plus the world (001) and "unknown" (ZZ).
        for code in self.zones.keys() - {"001", "ZZ"}:
            country = _Entity("country", code, self.english_locale.territories.get(code))
            yield from self._iter_zone_triples(country)
            yield from self._iter_language_triples(country)
            for currency, _, end_date, is_tender in self.currencies.get(code, ()):
                if is_tender and end_date is None:
                    name = self.english_locale.currencies.get(currency)
                    yield country, "currency", _Entity("currency", currency, name)

    def _iter_zone_triples(self, country: _Entity) -> Iterator[_Triple]:
        for zone in set(self.zones[country.code]) - _OUTLYING_ZONES:
            if region := _REGION_BY_ZONE_AREA.get(zone.partition("/")[0]):
                yield country, "located_in", _Entity("region", region.replace(" ", "_"), region)
            if group := self.zone_groups.get(zone):
                names = self.english_locale.meta_zones.get(group, {}).get("long", {})
                name = names.get("generic") or names.get("standard")
                yield country, "time_zone", _Entity("zone", group, name)

    def _iter_language_triples(self, country: _Entity) -> Iterator[_Triple]:
        for tag, usage in self.languages.get(country.code, {}).items():
            code, _, script_code = tag.partition("_")
            if code == "und":  # "undetermined"
                continue
            language = _Entity("language", code, self.english_locale.languages.get(code))
            script = self._make_script_entity(script_code or self._get_default_script(code))
            is_official = usage["official_status"] in ("official", "de_facto_official")
            is_regional = usage["official_status"] == "official_regional"
            is_spoken = usage["population_percent"] >= _MIN_SPEAKER_PERCENT
            if is_official:
                yield country, "official_language", language
                yield country, "uses_script", script
            if is_regional:
                yield country, "regional_language", language
            if is_spoken:
                yield country, "spoken_language", language
            if is_official or is_regional or is_spoken:
                yield language, "written_in", script

    def _get_default_script(self, language: str) -> str:
        locale = self.likely_locales.get(language)  # such as de_Latn_DE
        return locale.split("_")[1] if locale else ""

    def _make_script_entity(self, code: str) -> _Entity:
        name = _SCRIPT_NAMES.get(code) or self.english_locale.scripts.get(code)
        return _Entity("script", code, name and f"{name} script")


def _assign_unique_names(entities: set[_Entity]) -> dict[str, str]:
    names: dict[str, str] = {}
    used_names: set[str] = set()
    for entity in sorted(
        entities, key=lambda entity: (_ENTITY_TYPES.index(entity.entity_type), entity.code)
    ):
        candidate_names = (f"{entity.name}", f"{entity.name} {entity.entity_type}", entity.id)
        names[entity.id] = next(
            name for name in candidate_names if name.casefold() not in used_names
        )
        used_names.add(names[entity.id].casefold())
    return names


def _move_unseen_entities_to_train(splits: dict[str, pa.Table]) -> dict[str, pa.Table]:
    """Move to the training split each held-out triple with an entity that it does not yet have."""
    train = splits["train"].to_pylist()
    seen = {triple[column] for triple in train for column in ("head", "tail")}
    held_out: dict[str, list[dict[str, str]]] = {"validation": [], "test": []}
    for split, kept_triples in held_out.items():
        for triple in splits[split].to_pylist():
            entities = {triple["head"], triple["tail"]}
            (kept_triples if entities <= seen else train).append(triple)
            seen |= entities
    return {
        split: to_triple_table(triples) for split, triples in {"train": train, **held_out}.items()
    }
