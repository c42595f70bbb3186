"""Browser helpers for the Review pages."""

from urllib.parse import urlencode

from playwright.sync_api import expect

import cabkgc_hf


def open_page(page, server, path, **parameters):
    page.goto(server.url.replace("/?", f"{path}?{urlencode(parameters)}&"))


def open_triple(page, server, triple):
    head, relation, tail = triple
    open_page(page, server, "/review/missing", of="speaks", head=head, relation=relation, tail=tail)
    get_displayed_triple(page)


def get_displayed_triple(page):
    expect(page.locator(".in-hand .fact")).to_be_visible()
    page.wait_for_load_state()
    return tuple(page.locator(".in-hand .fact bdi").all_inner_texts())


def press_key(page, key):
    """Press `key`, and return the triple that is displayed next."""
    with page.expect_navigation():
        page.keyboard.press(key)
    return get_displayed_triple(page)


def read_verdicts(path):
    """Return the accepted and the rejected triples, as `cabkgc add` reads them."""
    data = cabkgc_hf.load_data(path)
    tables = data.accepted_facts, data.rejected_facts
    return [{tuple(row.values()) for row in table.to_pylist()} for table in tables]
