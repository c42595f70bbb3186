import pytest

from cabkgc_hf.data.loading import load_data


@pytest.fixture(scope="module")
def countries():
    return load_data("countries")


def test_every_entity_is_in_train_split_and_has_unique_name(countries):
    def collect_entities(split):
        return {*countries[split]["head"].to_pylist(), *countries[split]["tail"].to_pylist()}

    assert collect_entities("validation") | collect_entities("test") < collect_entities("train")
    assert collect_entities("train") == set(countries.entity_names)
    assert len(set(countries.entity_names.values())) == len(countries.entity_names)
    assert len(countries["train"]) > 2000
    assert min(len(countries["validation"]), len(countries["test"])) > 150
    assert not countries.split_by_hash


@pytest.mark.parametrize(
    ("head", "relation", "expected_tails"),
    [
        ("France", "currency", {"Euro"}),
        ("Belgium", "official_language", {"Dutch", "French", "German"}),
        ("Spain", "located_in", {"Europe"}),
        ("Russia", "located_in", {"Asia", "Europe"}),
        ("Switzerland", "time_zone", {"Central European Time"}),
        ("Greek", "written_in", {"Greek script"}),
        ("Soviet Union", "currency", set()),
    ],
)
def test_triples_contain_current_values_only(countries, head, relation, expected_tails):
    names = countries.entity_names
    actual_tails = {
        names[triple["tail"]]
        for table in countries.splits.values()
        for triple in table.to_pylist()
        if (names[triple["head"]], triple["relation"]) == (head, relation)
    }
    assert actual_tails == expected_tails
