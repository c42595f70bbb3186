import numpy as np
import pytest

from cabkgc_hf.graph.vocabulary import Vocabulary
from cabkgc_hf.server.search import EntitySearch

ENTITIES = {  # id: (name, degree)
    "GW": ("Guinea-Bissau", 50),
    "GN": ("Guinea", 1),
    "CI": ("Côte d'Ivoire", 1),
    "CH": ("Switzerland", 1),
    "IM": ("Isle of Man", 1),
    "lang:man": ("Mandingo", 9),
    "p1": ("Jo Smith", 1),
    "p2": ("Jo Smith", 7),
    "P2": ("Straße", 9),
    "tokyo": ("東京都", 1),
    "sign": ("+/-", 1),
    "sharp": ("C#", 90),
    "plus": ("C++", 2),
    "c": ("C", 50),
    "drug": ("Metformin", 1),
    "Q123456": ("Berlin", 1),
}


def search_entities(text, limit=5):
    names, degrees = zip(*ENTITIES.values(), strict=True)
    entities = Vocabulary("entity", list(ENTITIES), list(names))
    return [
        entities.ids[index] for index in EntitySearch(entities, np.array(degrees))(text)[:limit]
    ]


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("GUINEA", ["GN", "GW"]),
        ("bissau  guinea", ["GW"]),
        ("cote divoire", ["CI"]),
        ("swit", ["CH"]),
        ("switserlnad", ["CH"]),
        ("man", ["IM", "lang:man"]),
        ("jo smith", ["p2", "p1"]),
        ("jo smith p1", ["p1"]),
        ("p2", ["p2", "P2"]),
        ("STRASSE", ["P2"]),
        ("京都", ["tokyo"]),
        ("+/-", ["sign"]),
        ("switser", ["CH"]),
        ("metfro", ["drug"]),
        ("metform", ["drug"]),
        ("C++", ["plus"]),
        ("c+", ["plus"]),
        ("c#", ["sharp"]),
        ("C", ["c"]),
    ],
)
def test_search_ranks_best_matches_first(text, expected_ids):
    assert search_entities(text)[: len(expected_ids)] == expected_ids


def test_search_without_similar_entity_returns_empty():
    assert search_entities("qqqq") == search_entities("  ") == search_entities("123457") == []
