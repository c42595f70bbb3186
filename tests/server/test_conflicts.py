"""Chromium tests of verdicts that a later edit of the triples file contradicts."""

import graphs
import pytest
from playwright.sync_api import expect
from server.review_pages import open_page, open_triple, press_key, read_verdicts

import cabkgc_hf

DELETED, ADDED, UNCHANGED = (("p1", "knows", f"p{n}") for n in (2, 3, 4))
ACCEPTED_ORPHAN, REJECTED_ORPHAN = ("Q1", "knows", "p5"), ("Q2", "knows", "p5")
PAIRS = [(f"p{n}", "married_to", f"p{n + 1}") for n in range(10, 70, 2)]
TRIPLES = [*graphs.make_people_triples(), *PAIRS, *(pair[::-1] for pair in PAIRS)]


@pytest.fixture
def start_explorer(tmp_path):
    """A function that overwrites the triples in the `data` directory and starts the explorer."""

    def start_server(triples, names=None):
        data_directory = graphs.write_dataset_directory(
            tmp_path / "data", {"train": triples}, names
        )
        verdict_path = tmp_path / "verdicts.csv"
        return cabkgc_hf.explore(
            data_directory, name_encoder=None, verdicts=verdict_path, block=False
        )

    return start_server


def get_known_tails(page, server):
    open_page(page, server, "/facts", entity="p1", relation="knows")
    return set(page.locator(".edges .name").all_inner_texts()) & {"p2", "p3", "p4"}


def resolve_conflict(page, text, button):
    with page.expect_navigation():
        page.locator(".conflict", has_text=text).get_by_role("button", name=button).click()


def test_each_conflict_is_shown_and_suspended_until_resolved(page, start_explorer, tmp_path):
    verdict_path = tmp_path / "verdicts.csv"
    original_triples = [*TRIPLES, DELETED, ("Q1", "knows", "p6"), ("Q2", "knows", "p6")]
    with start_explorer(original_triples, {"Q1": "Ada", "Q2": "Bob"}) as server:
        triples = DELETED, ADDED, UNCHANGED, ACCEPTED_ORPHAN, REJECTED_ORPHAN
        for triple, key in zip(triples, "araar", strict=True):
            open_triple(page, server, triple)
            press_key(page, key)

    def count_added_entities():
        options = {"name_encoder": None, "overwrite": True}
        report = cabkgc_hf.add(tmp_path / "data", verdict_path, tmp_path / "next", **options)
        return report["entities_added"]

    with start_explorer([*TRIPLES, ADDED], {"p0": "Anna"}) as server:
        assert "4 verdicts in conflict" in server.startup_message
        assert read_verdicts(verdict_path) == [{UNCHANGED}, set()] and count_added_entities() == 0
        assert get_known_tails(page, server) == {"p3", "p4"}
        page.get_by_role("link", name="Review").click()
        expect(page.locator(".verdicts")).to_contain_text("1 accepted, 0 rejected")
        page.get_by_role("link", name="Resolve the conflicts").click()
        expect(page.locator(".conflict .note")).to_contain_text(
            ["no longer has it", "now has it", "the entity Q1", "the entity Q2"]
        )
        resolve_conflict(page, "no longer has it", "Keep")
        resolve_conflict(page, "now has it", "discard")
        resolve_conflict(page, "Bob", "Keep")
        resolve_conflict(page, "Ada", "discard")
        assert count_added_entities() == 0
        page.keyboard.press("u")
        resolve_conflict(page, "Ada", "Keep")
        assert count_added_entities() == 1

    with start_explorer([*TRIPLES, ADDED], {"p0": "Anna"}) as server:
        assert get_known_tails(page, server) == {"p2", "p3", "p4"}
        expect(page.locator("main .warning")).to_have_count(0)
        page.get_by_role("link", name="Review").click()
        page.get_by_role("link", name="Ada").click()
        resolve_conflict(page, "Ada", "discard")
    assert read_verdicts(verdict_path) == [{DELETED, UNCHANGED}, {REJECTED_ORPHAN}]


def test_legacy_verdict_file_conflicts_track_graph_edits(page, start_explorer, tmp_path):
    (tmp_path / "verdicts.csv").write_text(
        "head,relation,tail,head_name,relation_name,tail_name,queue,verdict\n"
        "p1,knows,p2,p1,knows,p2,doubtful,accept\n"
        "p1,knows,p4,p1,knows,p4,missing,accept\n"
        "p1,married_to,p2,p1,married_to,p2,missing,reject\n",
        encoding="utf-8-sig",
    )
    for extra_triples, expected_conflicts in (
        ([UNCHANGED], ["p1 → knows → p2"]),
        # The first is restored, the second deleted, and the third added in reverse.
        ([DELETED, ("p2", "married_to", "p1")], ["p1 → knows → p4", "p1 → married_to → p2"]),
    ):
        with start_explorer(TRIPLES + extra_triples) as server:
            open_page(page, server, "/review/conflicts")
            expect(page.locator(".conflict .fact")).to_have_text(expected_conflicts)
