"""The attribute values on an entity's page."""

MARKUP = "<img src=x onerror=window.ran=1>"


def test_entity_page_shows_its_own_values_as_text(people, http):
    rows = [("town 1", MARKUP, MARKUP), ("town 1", "area", "12.5"), ("town 2", "area", "34.5")]
    rows += [("town 1", "alias", f"name {index}") for index in range(53)]
    with people.add(None, attributes=rows).explore(block=False) as server:
        page = http.get(server.url, params={"entity": "town 1"}).text
        assert "12.5</bdi>" in page and "34.5</bdi>" not in page and "and 3 more" in page
        assert page.count("&lt;img src=x") == 2 and "<img" not in page
        assert "Attributes" not in http.get(server.url, params={"entity": "town 3"}).text
