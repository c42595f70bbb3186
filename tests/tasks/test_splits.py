import datetime
import json
import random

import graphs
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import cabkgc_hf
from cabkgc_hf import CabKgcError, CabKgcProcessor
from cabkgc_hf.training.folds import create_folds

TRIPLES = graphs.make_pharmacy_triples()
COLD_START_DISEASES = [f"disease {index}" for index in range(0, 80, 7)]
HELD_OUT_TRIPLES = {
    triple for triple in TRIPLES if triple[1] == "treats" and triple[2] in COLD_START_DISEASES
}
INPUT_TRIPLES = [triple for triple in TRIPLES if triple not in HELD_OUT_TRIPLES]
COLD_START_OPTIONS = {"target_relation": "treats", "split_by": "tail", "name_encoder": None}
DAY_BY_TRIPLE = {
    triple: random.Random(str(triple)).randrange(400) for triple in graphs.make_people_triples()
}
DATED_TRIPLES = pd.DataFrame(
    [
        (*triple, datetime.date(2020, 1, 1) + datetime.timedelta(day))
        for triple, day in DAY_BY_TRIPLE.items()
    ],
    columns=["head", "relation", "tail", "Date"],
)


def load_graph(data, **options):
    return cabkgc_hf.load(data, name_encoder=None, **options).graph


def decode_triples(graph, triples):
    return {tuple(graph.get_triple_ids(triple).values()) for triple in triples}


def decode_splits(graph):
    return [decode_triples(graph, triples) for triples in graph.splits.values()]


@pytest.mark.parametrize("target_relation", ["treats", None])
@pytest.mark.parametrize(("side", "column"), [("head", 0), ("tail", 2)])
def test_entity_split_groups_triples_by_entity_and_relation(side, column, target_relation):
    options = {"target_relation": target_relation, "split_by": side, "name_encoder": None}
    graph = CabKgcProcessor.from_data(TRIPLES, **options).graph
    splits = decode_splits(graph)
    train, validation, test = (
        {(triple[column], triple[1]) for triple in triples} for triples in splits
    )
    assert not train & validation and not train & test and not validation & test
    assert {relation for _, relation in test} == (
        {target_relation} if target_relation else {"binds", "involves", "treats"}
    )
    subset_splits = decode_splits(CabKgcProcessor.from_data(TRIPLES[::2], **options).graph)
    assert all(
        subset_split <= full_split
        for subset_split, full_split in zip(subset_splits, splits, strict=True)
    )

    rows, held_out_mask = (
        graph.splits["train"],
        create_folds(graph, graph.splits["validation"], 1, 0)[0],
    )
    is_treats = rows[:, 1] == graph.select_relations("treats")[0]
    is_cold_start = ~np.isin(
        rows[held_out_mask & is_treats, column], rows[~held_out_mask & is_treats, column]
    )
    assert 0.4 < is_cold_start.mean() < 1


def test_entity_split_holds_out_reverse_triples():
    pairs = [(h, "meets", t) for h, _, t in graphs.make_random_triples(150, 1, 400) if h != t]
    graph = CabKgcProcessor.from_data(
        pairs + [triple[::-1] for triple in pairs], split_by="head", name_encoder=None
    ).graph
    assert all(triples == {triple[::-1] for triple in triples} for triples in decode_splits(graph))


@pytest.mark.parametrize("effort", [0, 1])
@pytest.mark.slow
def test_cold_start_probabilities_are_calibrated(effort, tmp_path):
    cabkgc_hf.train(INPUT_TRIPLES, tmp_path / "model", effort=effort, **COLD_START_OPTIONS)
    model = cabkgc_hf.load(tmp_path / "model")
    rows = model.complete(entities=COLD_START_DISEASES, top=50)["facts"]
    hit_count = sum((row["head"], row["relation"], row["tail"]) in HELD_OUT_TRIPLES for row in rows)
    assert (
        hit_count > 20 and hit_count / 2 < sum(row["probability"] for row in rows) < 2 * hit_count
    )
    # The true probability is 0.65. The training triples alone support a maximum near 0.3.
    assert rows[0]["probability"] > 0.4
    assert [result["probability"] for result in model.score(rows)] == pytest.approx(
        [row["probability"] for row in rows], abs=1e-3
    )
    assert {row["tail"] for row in model.complete(top=200, explain=False)["facts"]} >= set(
        COLD_START_DISEASES[:3]
    )
    assert "note" not in model.predict(("?", "treats", COLD_START_DISEASES[0]))
    report = model.evaluate()
    assert report["subsets"]["cold"]["head"] == report["head"] and report["head"]["mrr"] > 0.3
    assert model.evaluate(INPUT_TRIPLES)["head"] == pytest.approx(report["head"])


def test_further_training_preserves_entity_split(train_quickly, tmp_path):
    initial_model = train_quickly(INPUT_TRIPLES[::2], **COLD_START_OPTIONS)
    cabkgc_hf.train(INPUT_TRIPLES, tmp_path / "more", start_from=initial_model, epochs=1)
    assert decode_splits(cabkgc_hf.load(tmp_path / "more").graph) == decode_splits(
        CabKgcProcessor.from_data(INPUT_TRIPLES, **COLD_START_OPTIONS).graph
    )


def test_cold_start_query_suggests_split_by_option(cabkgc, tmp_path):
    command = (
        "predict",
        graphs.write_tsv(tmp_path / "facts.tsv", INPUT_TRIPLES),
        "--no-names",
        "--relation=treats",
    )
    stdout = cabkgc(*command, "--tail", COLD_START_DISEASES[0])[1]
    assert "disease 0 is the tail of no [treats] fact" in stdout and "--split-by tail" in stdout
    assert "note" not in json.loads(cabkgc(*command, "--tail", "disease 1", "--json")[1])


def test_temporal_split_and_reranker_fold_are_chronological(train_quickly):
    model = train_quickly(DATED_TRIPLES, split_by="time", target_relation="speaks")
    graph = cabkgc_hf.load(model).graph
    (held_out_mask,) = create_folds(graph, graph.splits["validation"], 2, 0)
    train = graph.splits["train"]
    periods = (
        train[~held_out_mask],
        train[held_out_mask],
        graph.splits["validation"],
        graph.splits["test"],
    )
    days = [
        [DAY_BY_TRIPLE[triple] for triple in decode_triples(graph, triples)] for triples in periods
    ]
    assert all(max(days[index]) < min(days[index + 1]) for index in range(3))
    assert cabkgc_hf.evaluate(model)["protocol"]["facts"] == 12
    with pytest.raises(CabKgcError, match="keeps no dates"):
        cabkgc_hf.train(DATED_TRIPLES, model.parent / "more", start_from=model)


@pytest.mark.parametrize(
    "save_table",
    [
        lambda table, path: table.to_parquet(path := path.with_suffix(".parquet")) or path,
        lambda table, path: table.to_excel(path := path.with_suffix(".xlsx"), index=False) or path,
        lambda table, path: (
            table.astype(str).to_json(path := path.with_suffix(".json"), orient="records") or path
        ),
        lambda table, path: table.to_csv(path, sep="\t", header=False, index=False) or path,
        lambda table, path: (
            table.assign(Date=[*DAY_BY_TRIPLE.values()]).to_csv(path, index=False) or path
        ),
        *(
            lambda table, path, date_format=date_format: (
                table.assign(Date=[day.strftime(date_format) for day in table["Date"]]).to_csv(
                    path, sep=";", index=False
                )
                or path
            )
            for date_format in ("%d.%m.%Y", "%m/%d/%y", "%b %d, %Y", "%Y-%m-%dT12:00:00+02:00")
        ),
    ],
)
def test_date_and_file_formats_yield_same_split(save_table, tmp_path):
    def load_splits(data):
        return decode_splits(
            CabKgcProcessor.from_data(data, split_by="time", name_encoder=None).graph
        )

    assert load_splits(save_table(DATED_TRIPLES, tmp_path / "facts.csv")) == load_splits(
        DATED_TRIPLES
    )


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (DATED_TRIPLES.iloc[:, :3], ["--split-by=time"], "Add a column of dates"),
        (
            DATED_TRIPLES.assign(year=2020),
            ["--split-by=time"],
            "Choose among 'Date', 'year' with --time-column",
        ),
        (DATED_TRIPLES.assign(year=2020), ["--time-column=YEAR"], "1 distinct time"),
        (DATED_TRIPLES, ["--time-column=when"], "no column 'when'"),
        (DATED_TRIPLES, ["--time-column=date", "--split-by=head"], "no effect"),
        (DATED_TRIPLES.assign(Date="03/04/2020"), ["--split-by=time"], "the day or the month"),
        (DATED_TRIPLES.assign(Date="soon"), ["--split-by=time"], "'soon', which is no date"),
        *(
            (DATED_TRIPLES.assign(Date=text), ["--split-by=time"], f"'{text}', which is no date")
            for text in ("Mar-19", "25/12/68", "31012020", "12.2019")
        ),
        (
            DATED_TRIPLES.rename(columns={"Date": "score"}),
            ["--split-by=time"],
            "Choose among 'score'",
        ),
        (DATED_TRIPLES, ["--split-by=tail", "--target-relation=language"], "Too few entities"),
    ],
)
def test_invalid_split_error_names_cause(cabkgc, tmp_path, table, options, message):
    table.to_csv(tmp_path / "facts.csv", index=False)
    status, _, stderr = cabkgc(
        "train", tmp_path / "facts.csv", "--output", tmp_path / "model", *options
    )
    assert status == 1 and message in stderr


@pytest.mark.parametrize("one_end", [False, True])
def test_auroc_and_average_precision_match_scikit_learn(one_end):
    test = [triple for triple in TRIPLES if triple[1] == "treats"][::25]
    model = cabkgc_hf.load(
        {"train": sorted(set(TRIPLES) - set(test)), "test": test}, name_encoder=None
    )
    diseases = [f"disease {index}" for index in range(120)]
    pairs = {(head, "treats", tail) for head, _, _ in test for tail in diseases}
    pairs = sorted(pairs - set(TRIPLES)) + test
    probabilities = [result["probability"] for result in model.score(pairs, one_end=one_end)]
    labels = [pair in test for pair in pairs]
    report = model.evaluate(auroc=True, candidates=diseases, one_end=one_end)
    assert report["protocol"]["pairs"] == len(pairs)
    assert report["auroc"] == pytest.approx(roc_auc_score(labels, probabilities), abs=1e-4)
    assert report["average_precision"] == pytest.approx(
        average_precision_score(labels, probabilities), abs=1e-4
    )


def test_year_sorts_among_compact_dates_and_cutoffs_are_logged(cabkgc, tmp_path):
    timestamps = [
        "NA",
        *["20190305"] * (len(DATED_TRIPLES) - 76),
        *["2020"] * 37,
        *["20210101"] * 38,
    ]
    DATED_TRIPLES.assign(Date=timestamps).to_csv(tmp_path / "facts.csv", index=False)
    stderr = cabkgc("evaluate", tmp_path / "facts.csv", "--split-by=time", "--no-names")[2]
    assert "begin at 2020, and the test facts at 20210101" in stderr
