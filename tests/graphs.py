"""Small synthetic graphs for tests."""

import random

import numpy as np
from hypothesis import strategies as st

LANGUAGE_BY_COUNTRY = {
    "france": "french",
    "spain": "spanish",
    "italy": "italian",
    "poland": "polish",
}


def make_people_triples(person_count=120):
    """Generate triples in which each person speaks the language of their country of birth."""
    rng = random.Random(0)
    country_by_town = {f"town {index}": list(LANGUAGE_BY_COUNTRY)[index % 4] for index in range(12)}
    triples = [(town, "located_in", country) for town, country in country_by_town.items()]
    triples += [
        (country, "language", language) for country, language in LANGUAGE_BY_COUNTRY.items()
    ]
    for index in range(person_count):
        town = rng.choice(list(country_by_town))
        triples += [
            (f"p{index}", "born_in", town),
            (f"p{index}", "speaks", LANGUAGE_BY_COUNTRY[country_by_town[town]]),
        ]
        triples.append((f"p{index}", "knows", f"p{rng.randrange(person_count)}"))
    return triples


def make_people_splits():
    """Split the people graph into train, validation and test triples.

    Only `speaks` triples are held out, so a model that learns the rule ranks each tail first.
    """
    triples = make_people_triples()
    speaks_triples = [triple for triple in triples if triple[1] == "speaks"]
    validation, test = speaks_triples[:15], speaks_triples[15:35]
    train = [triple for triple in triples if triple not in speaks_triples[:35]]
    return {"train": train, "validation": validation, "test": test}


def make_variant_triples(pair_count=300):
    """Generate triples whose head and tail names differ in one word and share no other path."""
    rng = random.Random(0)
    stems = [
        " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=3)) for _ in "123")
        for _ in range(pair_count)
    ]
    return [(f"{stem} x", "variant_of", f"{stem} y") for stem in stems]


def make_random_triples(entity_count, relation_count, sample_count, seed=0):
    """Sample `sample_count` uniformly random triples and drop the duplicates."""
    id_rows = np.random.default_rng(seed).integers(
        [entity_count, relation_count, entity_count], size=(sample_count, 3)
    )
    return [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in dict.fromkeys(map(tuple, id_rows.tolist()))]


def write_tsv(path, rows):
    """Write `rows` to `path` as tab-separated values and return `path`."""
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_dataset_directory(directory, splits, names=None):
    """Write one TSV file per split, and `names` (id to name) if given. Return `directory`."""
    directory.mkdir(exist_ok=True)
    for split, rows in splits.items():
        write_tsv(directory / f"{split}.tsv", rows)
    if names:
        write_tsv(directory / "entity_names.tsv", names.items())
    return directory


@st.composite
def draw_integer_graph(draw):
    """Draw a graph with high-degree entities, self-loops, parallel edges and isolated ids.

    Returns:
        The int32 triples of shape (triple_count, 3), the entity count and the directed
        relation count.
    """
    entity_count, relation_count = draw(st.integers(1, 9)), draw(st.integers(1, 3))
    entity_strategy = st.one_of(st.just(0), st.integers(0, entity_count - 1))
    triple_strategy = st.tuples(
        entity_strategy, st.integers(0, relation_count - 1).map(lambda r: 2 * r), entity_strategy
    )
    sample_count = draw(st.sampled_from([1, 4, 12, 22]))
    triples = sorted(
        set(draw(st.lists(triple_strategy, min_size=sample_count, max_size=sample_count)))
    )
    return np.array(triples, np.int32), entity_count + draw(st.integers(0, 2)), 2 * relation_count


def get_directed_edges(triples):
    """Return the set of forward and inverse edges of `triples`."""
    return {edge for h, r, t in triples.tolist() for edge in ((h, r, t), (t, r ^ 1, h))}


def make_pharmacy_triples(seed=0, drug_count=150, disease_count=120, group_count=12):
    """Generate triples in which drugs treat most diseases of the group whose genes they bind.

    One third of the diseases have no `treats` triple.
    """
    rng, triples = random.Random(seed), set()
    for entity_type, relation, entity_count in (
        ("drug", "binds", drug_count),
        ("disease", "involves", disease_count),
    ):
        for index in range(entity_count):
            group = index % group_count + group_count * (
                entity_type == "disease" and index >= 2 * disease_count // 3
            )
            triples |= {
                (f"{entity_type} {index}", relation, f"gene {group}-{rng.randrange(8)}")
                for _ in range(4)
            }
    triples |= {
        (f"drug {drug_index}", "treats", f"disease {disease_index}")
        for drug_index in range(drug_count)
        for disease_index in range(2 * disease_count // 3)
        if drug_index % group_count == disease_index % group_count and rng.random() < 0.65
    }
    return sorted(triples)


def collect_triples(data):
    """Return the triples of all splits of a `GraphData`, as a set of tuples."""
    return {tuple(row.values()) for table in data.splits.values() for row in table.to_pylist()}


def make_verdict_rows(accepted, rejected):
    """Return the rows of a reviewed list."""
    return [
        dict(zip(("head", "relation", "tail"), triple, strict=True), verdict=verdict)
        for verdict, triples in (("accept", accepted), ("reject", rejected))
        for triple in triples
    ]
