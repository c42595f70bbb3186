"""Chromium tests of the review workflow and of verdict persistence."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor

import graphs
import pytest
import requests
from hub_server import HubServer
from playwright.sync_api import expect
from server.review_pages import (
    get_displayed_triple,
    open_page,
    open_triple,
    press_key,
    read_verdicts,
)

import cabkgc_hf

CORRUPTED_TRIPLE = ("p50", "speaks", "town 3")
TRIPLES = [
    triple
    for triple in graphs.make_people_triples()
    if triple[1] != "speaks" or int(triple[0][1:]) >= 8
] + [CORRUPTED_TRIPLE]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("review") / "model"
    cabkgc_hf.train(TRIPLES, output_directory, effort=0, name_encoder=None)
    return output_directory


@pytest.fixture
def verdict_path(tmp_path):
    return tmp_path / "verdicts.csv"


@pytest.fixture
def server(model_directory, verdict_path):
    with cabkgc_hf.explore(model_directory, block=False, verdicts=verdict_path) as server:
        yield server


def test_keyboard_verdicts_are_applied_by_add(page, model_directory, tmp_path):
    original_contents = {file: file.read_bytes() for file in model_directory.iterdir()}
    with cabkgc_hf.explore(
        model_directory, block=False, verdicts=tmp_path / "verdicts.csv"
    ) as server:
        page.goto(server.url)
        page.get_by_role("link", name="Review").click()
        page.get_by_role("row", name="speaks").get_by_role("link", name="Missing").click()
        first = get_displayed_triple(page)
        assert first in graphs.make_people_triples() and page.locator("g.reason-1 .arrow").count()
        second, third, fourth = (press_key(page, key) for key in "asr")
        assert read_verdicts(tmp_path / "verdicts.csv") == [{first}, {third}]
        assert press_key(page, "u") == third and read_verdicts(tmp_path / "verdicts.csv") == [
            {first},
            set(),
        ]
        assert press_key(page, "a") == fourth and len({first, second, third, fourth}) == 4

        page.get_by_role("link", name="Review").click()
        page.get_by_role("row", name="All relations").get_by_role("link", name="Doubtful").click()
        assert get_displayed_triple(page) == CORRUPTED_TRIPLE
        press_key(page, "r")
        page.get_by_role("link", name="Review").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        download.value.save_as(tmp_path / "downloaded.csv")
    cabkgc_hf.add(model_directory, tmp_path / "downloaded.csv", tmp_path / "next")
    results = cabkgc_hf.score(tmp_path / "next", [first, second, third, CORRUPTED_TRIPLE])
    assert [result["known"] for result in results] == [True, False, True, False] and results[3][
        "known_false"
    ]
    assert {file: file.read_bytes() for file in model_directory.iterdir()} == original_contents


def test_verdict_immediately_affects_predictions(page, http):
    triples = [*graphs.make_people_triples(), ("new", "knows", "p1")]
    with cabkgc_hf.explore(triples, name_encoder=None, block=False) as server:
        query_url = f"{server.url}&entity=new&relation=speaks"
        page.goto(query_url)
        expect(page.locator(".why").first).not_to_contain_text("new [born_in]")
        page.goto(
            server.url.replace("/?", "/review/missing?head=new&relation=born_in&tail=town+3&")
        )
        get_displayed_triple(page)
        press_key(page, "a")
        page.goto(query_url)
        expect(page.locator(".answer .name").first).to_have_text("polish")
        expect(page.locator(".why").first).to_contain_text("new [born_in] town 3")


def test_concurrent_tabs_and_servers_lose_no_verdicts(page, model_directory, tmp_path):
    verdict_path = tmp_path / "verdicts.csv"
    first_server, second_server = (
        cabkgc_hf.explore(model_directory, block=False, verdicts=verdict_path) for _ in range(2)
    )
    with first_server, second_server:
        tabs = page, page.context.new_page()
        for tab in tabs:
            tab.goto(first_server.url.replace("/?", "/review/missing?"))
        triple = get_displayed_triple(tabs[0])
        assert get_displayed_triple(tabs[1]) == triple != press_key(tabs[0], "a")
        assert press_key(tabs[1], "r") == triple
        expect(tabs[1].get_by_role("alert")).to_contain_text("Another tab")

        def reject_triple(index):
            with requests.Session() as session:
                session.trust_env = False
                url = (first_server, second_server)[index % 2].url.replace("/?", "/review/missing?")
                row = {
                    "head": f"p{index}",
                    "relation": "born_in",
                    "tail": "french",
                    "verdict": "reject",
                }
                return session.post(url, params=row, allow_redirects=False).status_code

        with ThreadPoolExecutor(8) as executor:
            assert set(executor.map(reject_triple, range(40))) == {303}
    assert read_verdicts(verdict_path) == [
        {triple},
        {(f"p{n}", "born_in", "french") for n in range(40)},
    ]


def test_hub_model_review_resumes_after_server_is_killed(
    page, model_directory, launch, tmp_path, home
):
    with HubServer() as hub:
        environment = hub.build_env(tmp_path / "hub-home") | {"CABKGC_HOME": str(home)}
        push_process, _ = launch("push", model_directory, "tester/people", env=environment)
        assert push_process.wait() == 0
        process, connection_info = launch("explore", "tester/people", env=environment)
        page.goto(connection_info["url"].replace("/?", "/review/missing?of=speaks&"))
        first, second = get_displayed_triple(page), press_key(page, "a")
        process.kill()
        process.wait()
        page.get_by_role("searchbox", name="Entity").fill("p1")
        expect(page.locator("#matches")).to_contain_text("does not answer")

        assert launch("explore", "tester/people", env=environment)[1] == connection_info
        page.locator("h3").click(position={"x": 2, "y": 2})
        press_key(page, "r")
    assert read_verdicts(next(home.glob("*/verdicts.csv"))) == [{first}, {second}]


def test_undo_reverts_only_current_tab_verdicts(page, model_directory, tmp_path):
    with cabkgc_hf.explore(
        model_directory, block=False, verdicts=tmp_path / "verdicts.csv"
    ) as server:
        other_tab = page.context.new_page()
        page.goto(server.url.replace("/?", "/review/missing?"))
        first_tab_triples = get_displayed_triple(page), press_key(page, "a")
        press_key(page, "r")
        other_tab.goto(page.url)
        other_tab_triple = get_displayed_triple(other_tab)
        expect(other_tab.locator(".undo")).to_have_count(0)
        press_key(other_tab, "a")
        assert (press_key(page, "u"), press_key(page, "u")) == first_tab_triples[::-1]
        expect(page.locator(".undo")).to_have_count(0)
    assert read_verdicts(tmp_path / "verdicts.csv") == [{other_tab_triple}, set()]


def test_deleting_verdict_from_previous_run_requeues_triple(page, model_directory, tmp_path):
    options = {"block": False, "verdicts": tmp_path / "verdicts.csv"}
    with cabkgc_hf.explore(model_directory, **options) as server:
        page.goto(server.url.replace("/?", "/review/doubtful?of=speaks&"))
        assert get_displayed_triple(page) == CORRUPTED_TRIPLE
        press_key(page, "r")
    with cabkgc_hf.explore(model_directory, **options) as server:
        page.goto(server.url.replace("/?", "/review?"))
        page.get_by_role("link", name="rejected").click()
        page.get_by_role("button", name="Take the verdict back").click()
        expect(page.locator(".in-hand h3")).to_contain_text("Doubt")
        assert (
            get_displayed_triple(page) == CORRUPTED_TRIPLE
            and "reject" not in options["verdicts"].read_text()
        )


def test_exhausted_queue_supports_recompute_and_undo(page):
    with cabkgc_hf.explore(
        [*TRIPLES, ("p1", "owns", "p2")], name_encoder=None, block=False
    ) as server:
        page.goto(server.url.replace("/?", "/review/doubtful?of=owns&"))
        get_displayed_triple(page)
        page.keyboard.press("r")
        expect(page.locator(".in-hand")).to_contain_text("end of the queue")
        with page.expect_navigation():
            page.get_by_role("button", name="Search again").click()
        assert press_key(page, "u") == ("p1", "owns", "p2")


def test_undo_preserves_later_verdict_from_another_tab(page, server, verdict_path):
    other_tab = page.context.new_page()
    open_page(page, server, "/review/missing", of="speaks")
    first, second = get_displayed_triple(page), press_key(page, "a")
    press_key(page, "a")
    open_triple(other_tab, server, second)
    press_key(other_tab, "r")
    assert press_key(page, "u") == second
    expect(page.get_by_role("alert")).to_contain_text("overruled")
    assert read_verdicts(verdict_path) == [{first}, {second}]

    # An identical verdict from another tab also counts as that tab's change.
    open_triple(other_tab, server, first)
    press_key(other_tab, "a")
    assert press_key(page, "u") == first
    expect(page.get_by_role("alert")).to_contain_text("overruled")
    press_key(other_tab, "u")
    assert read_verdicts(verdict_path) == [{first}, {second}]


def test_undo_restores_the_previous_verdict(page, server, verdict_path):
    open_page(page, server, "/review/missing", of="speaks")
    triple = get_displayed_triple(page)
    press_key(page, "a")
    page.get_by_role("link", name="Review").click()
    page.get_by_role("link", name="accepted").click()
    assert get_displayed_triple(page) == triple
    press_key(page, "r")
    assert read_verdicts(verdict_path) == [set(), {triple}]
    assert press_key(page, "u") == triple and read_verdicts(verdict_path) == [{triple}, set()]

    page.get_by_role("button", name="Take the verdict back").click()
    expect(page.locator(".undo")).to_contain_text("taken back")
    page.reload()
    assert press_key(page, "u") == triple and read_verdicts(verdict_path) == [{triple}, set()]
    open_page(page, server, "/review/missing", of="speaks")
    get_displayed_triple(page)
    assert press_key(page, "u") == triple and "accept" not in verdict_path.read_text()


def type_during_request(page, keys, click=None):
    """Press all `keys` while the first key's request is delayed, to simulate a slow server."""
    intercepted_routes = []
    page.route("**/review/**", lambda route: intercepted_routes.append(route), times=1)
    with page.expect_request("**/review/**"):
        page.keyboard.type(keys)
    if click:
        click.click()
    expect(page.locator("#input-status")).to_contain_text(f"Keys waiting: {' '.join(keys[1:])}")
    intercepted_routes[0].continue_()


def get_upcoming_triples(page):
    rows = page.get_by_label("Next").get_by_role("link").all()
    return [tuple(row.locator("bdi").all_inner_texts()) for row in rows]


def test_quick_key_presses_all_apply_in_order(page, server, verdict_path):
    open_page(page, server, "/review/missing", of="speaks")
    triples = [get_displayed_triple(page), *get_upcoming_triples(page)]
    type_during_request(page, "aaaaa")
    expect(page.locator(".in-hand .fact bdi")).to_have_text(triples[5])
    assert read_verdicts(verdict_path) == [set(triples[:5]), set()]

    upcoming = get_upcoming_triples(page)
    type_during_request(page, "rs", click=page.get_by_role("button", name="Accept"))
    expect(page.locator(".in-hand .fact bdi")).to_have_text(upcoming[1])
    expect(page.locator("#input-status")).to_contain_text("click was ignored")
    assert read_verdicts(verdict_path) == [set(triples[:5]), {triples[5]}]
    assert press_key(page, "u") == triples[5] and read_verdicts(verdict_path) == [
        set(triples[:5]),
        set(),
    ]
    page.go_back()
    expect(page.locator(".in-hand .fact bdi")).to_have_text(upcoming[1])


def test_buffered_keys_never_apply_to_unexpected_triple(page, server, verdict_path):
    other_tab, status = page.context.new_page(), page.locator("#input-status")
    open_page(page, server, "/review/missing", of="speaks")
    triples = [get_displayed_triple(page), *get_upcoming_triples(page)]
    open_triple(other_tab, server, triples[1])
    press_key(other_tab, "r")
    type_during_request(page, "aaa")
    expect(status).to_have_text("Keys not applied, because the next fact changed: a a.")

    open_triple(other_tab, server, triples[2])
    press_key(other_tab, "r")
    type_during_request(page, "aa")
    expect(status).to_have_text("Keys not applied, because of the message above: a.")
    assert read_verdicts(verdict_path) == [{triples[0]}, {triples[1], triples[2]}]

    server.close()
    page.keyboard.press("a")
    expect(status).to_contain_text("does not answer")


def test_undone_verdict_restores_triple_in_every_queue(page, server):
    open_page(page, server, "/review/doubtful", of="speaks")
    assert get_displayed_triple(page) == CORRUPTED_TRIPLE
    press_key(page, "r")
    other_tab = page.context.new_page()
    open_page(other_tab, server, "/review/doubtful")
    assert get_displayed_triple(other_tab) != CORRUPTED_TRIPLE
    press_key(page, "u")
    open_page(other_tab, server, "/review/doubtful")
    assert get_displayed_triple(other_tab) == CORRUPTED_TRIPLE


def test_rules_cite_no_rejected_triple(page, server):
    open_page(page, server, "/rules", having="speaks")
    rule = page.locator(".answer").first
    conclusion = rule.locator(".text").inner_text().partition("and indeed ")[2].removesuffix(".")
    hit_count = int(rule.locator(".count").inner_text().split()[0])
    head, tail = conclusion.split(" [speaks] ")
    open_triple(page, server, (head, "speaks", tail))
    press_key(page, "r")
    open_page(page, server, "/rules", having="speaks")
    expect(rule.locator(".count")).to_contain_text(f"{hit_count - 1} of")
    expect(page.locator("main")).not_to_contain_text(conclusion)


def test_verdict_on_symmetric_pair_covers_both_directions(page, verdict_path, tmp_path):
    pairs = [(f"p{n}", "married_to", f"p{n + 1}") for n in range(10, 70, 2)]
    triples = [*TRIPLES, *pairs, *(pair[::-1] for pair in pairs)]
    pair, other_tab = ("p1", "married_to", "p2"), page.context.new_page()
    model = cabkgc_hf.load(triples, name_encoder=None)
    with model.explore(block=False, verdicts=verdict_path) as server:
        open_triple(other_tab, server, pair[::-1])
        open_triple(page, server, pair)
        expect(page.locator(".equivalent bdi")).to_have_text(pair[::-1])
        press_key(page, "a")
        open_page(page, server, "/facts", entity="p2", having="married")
        expect(page.locator(".edges tbody tr")).to_have_text(["married_to →p1", "← married_top1"])
        assert press_key(other_tab, "r") == pair[::-1]
        expect(other_tab.get_by_role("alert")).to_contain_text("Another tab")
        expect(other_tab.locator(".in-hand .known")).to_have_text(["accepted", "accepted"])
    cabkgc_hf.add(model, verdict_path, tmp_path / "next")
    assert all(row["known"] for row in cabkgc_hf.score(tmp_path / "next", [pair, pair[::-1]]))


def test_manually_edited_verdict_file_is_parsed_and_validated(page, server, verdict_path):
    header = "head,relation,tail,head_name,relation_name,tail_name,queue,verdict,comment\n"
    rows = [
        "p1,knows,p2,,,,missing,Accept,mine",
        "p1,knows,p3,,,,missing, NO",
        "p1,knows,p4,,,,,acept",
    ]
    verdict_path.write_text(header + "\n".join(rows))
    open_page(page, server, "/facts", entity="p1", having="knows")
    expect(page.locator(".edges .name", has_text=re.compile("^p[234]$"))).to_have_text(["p2"])
    expect(page.locator("main .warning")).to_have_text(re.compile("Row 4 of .* 'acept'"))
    open_triple(page, server, ("p1", "knows", "p5"))
    press_key(page, "a")
    saved_rows = csv.DictReader(verdict_path.read_text("utf-8-sig").splitlines())
    assert [(row["verdict"], row["comment"]) for row in saved_rows] == [
        ("accept", "mine"),
        ("reject", ""),
        ("acept", ""),
        ("accept", ""),
    ]

    for last_row, expected in (
        (b"p1,knows,p2,,,,missing,reject", "Rows 2 and 3 of"),
        (b"p1,knows", "Row 3 of"),
        (b"p1,knows,Z\xfcrich,,,,missing,accept", "Row 3 of"),
    ):
        verdict_path.write_bytes(f"{header}{rows[0]}\n".encode() + last_row)
        open_page(page, server, "/review")
        expect(page.get_by_role("alert")).to_contain_text(expected)
