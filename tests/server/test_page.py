"""Chromium tests of the pages. The `page` fixture fails on any request to another host."""

import json
import re
import shlex
import threading

import graphs
from playwright.sync_api import expect

import cabkgc_hf
from cabkgc_hf.server.pages import quality
from cabkgc_hf.server.pages.markup import format_probability

INJECTION_STRINGS = [
    "<img src=x onerror=window.ran=1>",
    "**bold** [a](/b) ![c](/d) $$x$$",
    "${window.ran=1} {{value}} `x` &amp;",
    "'\"></title></svg><i>x</i>",
]


def open_page(page, server, path="/", query=""):
    page.goto(server.url.replace("/?", f"{path}?{query}&"))


def get_search_box(page):
    return page.get_by_role("searchbox", name="Entity")


def select_query(page, query_text):
    page.locator(".questions summary").click()
    page.locator(".questions a", has_text=query_text).click()


def expect_answers(page, model, query, offset=0, **options):
    """Assert that the page shows the answers of `predict`, and return them."""
    answers = model.predict(query, explain=True, top_k=offset + 10, **options)["answers"][offset:]
    expect(page.locator(".answer .name")).to_have_text([entry["name"] for entry in answers])
    expect(page.locator(".probability")).to_have_text(
        [format_probability(entry["probability"]) for entry in answers]
    )
    expect(page.locator(".why .text")).to_have_text(
        [explanation["text"] for entry in answers for explanation in entry["reasons"]]
    )
    return answers


def test_navigation_from_search_to_explanations_is_stored_in_url(page, explorer, people):
    page.goto(explorer.url)
    page.keyboard.press("/")
    page.keyboard.type("jo SMIHT")
    expect(page.locator("#matches .name")).to_have_text(["Jo Smith", "Jo Smith"])
    second_entity_id = page.locator("#matches .id").nth(1).inner_text()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".facts h2 .id")).to_have_text(second_entity_id)
    expect(page.locator(".chip")).to_have_count(
        sum(triple.count(second_entity_id) for triple in graphs.make_people_triples())
    )

    select_query(page, "speaks → ?")
    query = {"head": second_entity_id, "relation": "speaks"}
    expect_answers(page, people, query)
    collapsed_answer = page.locator(".answer").nth(1)
    expect(collapsed_answer.locator(".drawing")).to_be_hidden()
    collapsed_answer.locator("summary").press("Enter")
    expect(collapsed_answer.locator(".drawing")).to_be_visible()
    page.get_by_role("checkbox", name="Include known facts").press(" ")
    top_result = expect_answers(page, people, query, include_known=True)[0]
    answer, bookmark = page.locator(".answer").first, page.url
    expect(answer.locator(".known")).to_be_visible()
    expect(answer.locator(".predicted .line")).to_have_css("stroke-dasharray", "6px, 5px")
    arrow_labels = answer.locator("g.reason-1 .arrow").all_text_contents()
    assert arrow_labels and sorted(arrow_labels) == sorted(
        triple[1] for triple in top_result["reasons"][0]["facts"]
    )

    answer.locator(".go").click()
    expect(page.locator(".facts h2 .name")).to_have_text(top_result["name"])
    page.locator("a.relation", has_text="← speaks").click()
    expect_answers(
        page, people, {"relation": "speaks", "tail": top_result["entity"]}, include_known=True
    )
    for _ in range(3):
        page.go_back()
    expect_answers(page, people, query)
    page.reload()
    expect_answers(page, people, query)
    other_tab = page.context.new_page()
    other_tab.goto(bookmark)
    expect_answers(other_tab, people, query, include_known=True)


def test_pagination_and_filters_reach_all_triples_and_answers(page):
    triples = [("hub", "big", f"e{n:03}") for n in range(250)] + [
        ("hub", f"r{n:02}", "e000") for n in range(44)
    ]
    model = cabkgc_hf.load(triples, name_encoder=None)
    with model.explore(block=False) as server:
        open_page(page, server, query="entity=hub")
        expect(page.get_by_role("link", name="5 more relations")).to_be_visible()
        page.get_by_role("link", name="and 242 more").click()
        listed_names = []
        for page_index in range(3):
            expect(page.locator(".pager .count")).to_contain_text(f"{100 * page_index + 1} to")
            listed_names += page.locator(".edges .name").all_inner_texts()
            if page_index < 2:
                page.get_by_role("link", name="Next").click()
        assert listed_names == [f"e{n:03}" for n in range(250)]
        page.get_by_label("Facts with this text").fill("E24")
        page.keyboard.press("Enter")
        expect(page.locator(".edges .name")).to_have_text([f"e24{n}" for n in range(10)])

        page.locator(".questions, h2 a").first.click()
        page.locator(".questions summary").click()
        page.get_by_label("Find a relation").fill("R43")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="hub → r43 → ?").click()
        page.get_by_role("link", name="Next").click()
        expect_answers(page, model, ("hub", "r43"), offset=10)
        page.get_by_label("Answers with this text").fill("e11")
        page.keyboard.press("Enter")
        expect_answers(page, model, ("hub", "r43"), candidates=[f"e11{n}" for n in range(10)])


def test_long_duplicate_and_rtl_names_fit_narrow_viewport(page, tmp_path):
    long_names = [
        f"{'a very long name ' * 4}{middle}{' that goes on' * 5}" for middle in ("ONE", "TWO")
    ]
    names = {"p0": "שלום", "p1": "Jo", "p2": "Jo", "p3": long_names[0], "p4": long_names[1]}
    triples = [*graphs.make_people_triples(), *(("p0", "knows", f"p{n}") for n in range(1, 5))]
    data_directory = graphs.write_dataset_directory(tmp_path / "data", {"train": triples}, names)
    graphs.write_tsv(data_directory / "relation_names.tsv", [("knows", "מכיר")])
    page.set_viewport_size({"width": 360, "height": 740})
    with cabkgc_hf.explore(data_directory, name_encoder=None, block=False) as server:
        open_page(page, server, query="entity=p0")
        assert {"Jo (p1)", "Jo (p2)", *long_names} <= set(page.locator(".chip").all_inner_texts())
        page.locator("a.relation", has_text="speaks").click()
        expect(page.locator(".answer summary").first).to_be_in_viewport()
        page.locator("a.relation", has_text="מכיר →").click()
        head, relation = (entry.bounding_box() for entry in page.locator(".question bdi").all())
        assert head["x"] < relation["x"] and head["y"] == relation["y"]
        for path in (
            "/",
            "/facts",
            "/review",
            "/review/missing",
            "/review/doubtful",
            "/review/conflicts",
            "/rules",
            "/quality",
        ):
            open_page(page, server, path, "entity=p3")
            expect(page.locator("#progress")).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_markup_in_names_is_escaped(page, tmp_path):
    def append_markup(item):
        return item + INJECTION_STRINGS[len(item) % 4]

    splits = {
        name: [tuple(map(append_markup, triple)) for triple in triples]
        for name, triples in graphs.make_people_splits().items()
    }
    data_directory = graphs.write_dataset_directory(tmp_path / INJECTION_STRINGS[0], splits)
    with cabkgc_hf.explore(data_directory, name_encoder=None, block=False) as server:
        page.goto(server.url)
        expect(page.locator("h1")).to_have_text(INJECTION_STRINGS[0])
        for item in map(append_markup, ("spain", "p1", "p10", "p100")):
            get_search_box(page).fill(item)
            expect(page.locator("#matches .name").first).to_have_text(item)
            assert page.locator("img, i").count() == 0
            page.keyboard.press("Enter")
            expect(page.locator(".facts h2 .name")).to_have_text(item)
        query_string = page.url.partition("?")[2]
        for path in (
            "/",
            "/facts",
            "/review",
            "/review/missing",
            "/review/doubtful",
            "/rules",
            "/quality",
        ):
            open_page(page, server, path, query_string)
            expect(page.locator("#progress")).to_have_count(0)
            expect(page.locator("main")).to_contain_text(
                append_markup("knows" if path == "/review/doubtful" else "speaks")
            )
            assert page.locator("img, i").count() == 0 and page.evaluate("window.ran") is None
        open_page(page, server, query=f"entity={INJECTION_STRINGS[0]}")
        expect(page.get_by_role("alert")).to_contain_text(
            f"Unknown entity '{INJECTION_STRINGS[0]}'"
        )


def test_quality_page_shows_command_and_fully_evaluates_rare_relation(
    page, train_quickly, cabkgc, monkeypatch
):
    triples = graphs.make_people_triples()
    test_triples = [triple for triple in triples if triple[1] == "knows"][:60] + [
        triple for triple in triples if triple[1] == "speaks"
    ][:4]
    model = train_quickly(
        {
            "train": sorted(set(triples) - set(test_triples[:50] + test_triples[60:])),
            "validation": test_triples[:10],
            "test": test_triples[10:],
        }
    )
    monkeypatch.setattr(quality, "MAX_EVALUATED_TRIPLES", 10)
    monkeypatch.setattr(quality, "MAX_RARE_RELATION_TRIPLES", 5)
    with cabkgc_hf.explore(model, block=False) as server:
        open_page(page, server, "/quality")
        _, *arguments = shlex.split(page.locator("#command").inner_text())
        report = json.loads(cabkgc(*arguments, "--json")[1])
        assert report["protocol"]["facts"] == 10
        expect(page.locator(".tile b").first).to_have_text(f"{report['both']['mrr']:.3f}")
        rare_relation_report = cabkgc_hf.evaluate(model, relations="speaks")
        expected_metrics = [
            f"{rare_relation_report[side][key]:.3f}"
            for side in ("tail", "head")
            for key in ("mrr", "hits@10")
        ]
        expect(page.locator(".relations tr").last.locator("td")).to_have_text(
            ["speaks", "4", *expected_metrics]
        )
        expect(page.locator(".curve")).to_have_count(2)
    for corrupt_content in ("{", '{"seed": 0, "stages": [{"log": [{"loss": "x"}]}]}'):
        (model / "training.json").write_text(corrupt_content)
        with cabkgc_hf.explore(model, block=False) as server:
            open_page(page, server, "/quality")
            expect(page.get_by_text("training.json is damaged")).to_be_visible()
            expect(page.locator(".tile")).to_have_count(4)


def test_quality_job_does_not_block_other_pages(page, explorer, monkeypatch):
    resume_event = threading.Event()

    def evaluate_after_resume(*arguments, **options):
        resume_event.wait(120)
        return cabkgc_hf.evaluate(*arguments, **options)

    monkeypatch.setattr(quality, "evaluate", evaluate_after_resume)
    open_page(page, explorer, "/quality")
    expect(page.locator("#progress")).to_be_visible()
    (other_tab := page.context.new_page()).goto(explorer.url)
    expect(other_tab.locator(".answer")).to_have_count(10)
    resume_event.set()
    expect(page.locator(".tile")).to_have_count(4)


def test_rules_page_shows_examples(page, explorer, people):
    open_page(page, explorer, "/rules", "having=speaks")
    top_result = people.rules(relations="speaks")[0]
    expect(page.locator(".rule").first).to_have_text(top_result["text"].partition(":")[0])
    expect(page.locator(".answer").first.locator("g.reason-1 .arrow")).to_have_text(
        [step["relation"] for step in top_result["path"]]
    )


def test_pages_support_tail_only_model_without_held_out_split_or_training_log(page, train_quickly):
    model = train_quickly(
        {"train": graphs.make_people_triples()}, both_directions=False, evidence=False
    )
    (model / "training.json").unlink()
    with cabkgc_hf.explore(model, block=False) as server:
        page.goto(server.url)
        get_search_box(page).fill("zzzzzz")
        expect(page.locator("#matches")).to_contain_text("No entity")
        expect(page.locator(".questions a")).to_have_count(5)
        open_page(page, server, query="entity=french&relation=speaks&side=tail")
        expect(page.get_by_role("alert")).to_contain_text("tail queries only")
        page.get_by_role("link", name="Quality").click()
        expect(page.get_by_text("no held-out facts")).to_be_visible()
        expect(page.get_by_text("no record of its training")).to_be_visible()


def test_url_stores_expanded_answers(page, explorer):
    open_page(page, explorer, query="entity=p1&relation=knows")
    for row in (0, 3):
        page.locator(".answer summary").nth(row).click()
    expect(page).to_have_url(re.compile(r"^(?!.*open=1).*open=4"))
    page.reload()
    expect(page.locator(".answer[open] .rank")).to_have_text(["4"])


def test_filters_ignore_accents_as_search_does(page):
    triples = [*graphs.make_people_triples(), ("p1", "born_in", "Zürich")]
    with cabkgc_hf.explore(triples, name_encoder=None, block=False) as server:
        open_page(page, server, "/facts", "entity=p1&having=ZURICH")
        expect(page.locator("main")).to_contain_text("Zürich")
