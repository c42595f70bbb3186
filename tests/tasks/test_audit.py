import csv
import json
import random

import graphs
import numpy as np
import openpyxl
import pytest
from processes import run_python

import cabkgc_hf
from cabkgc_hf import CabKgcError, audit
from cabkgc_hf.data.files import read_triples
from cabkgc_hf.tasks.error_detection.probabilities import compute_posterior_log_odds

CLEAN_TRIPLES = graphs.make_people_triples(300)
LANGUAGE_BY_PERSON = {head: tail for head, relation, tail in CLEAN_TRIPLES if relation == "speaks"}
WRONG_LANGUAGE = dict(
    zip(
        graphs.LANGUAGE_BY_COUNTRY.values(),
        [*graphs.LANGUAGE_BY_COUNTRY.values()][::-1],
        strict=True,
    )
)
REPLACED_TAIL_ERRORS = {
    (f"p{n}", "speaks", WRONG_LANGUAGE[LANGUAGE_BY_PERSON[f"p{n}"]]) for n in range(8)
}
EXTRA_TAIL_ERRORS = {
    (f"p{n}", "speaks", WRONG_LANGUAGE[LANGUAGE_BY_PERSON[f"p{n}"]]) for n in range(20, 26)
}
TYPE_ERRORS = {("town 3", "speaks", "french"), ("p40", "born_in", "polish")}
ERRORS = REPLACED_TAIL_ERRORS | EXTRA_TAIL_ERRORS | TYPE_ERRORS
NOISY_TRIPLES = [
    triple
    for triple in CLEAN_TRIPLES
    if triple[:2] not in {error[:2] for error in REPLACED_TAIL_ERRORS}
] + sorted(ERRORS)


def get_triple(row):
    return row["head"], row["relation"], row["tail"]


@pytest.fixture(scope="module")
def noisy_model():
    return cabkgc_hf.load(NOISY_TRIPLES, name_encoder=None)


@pytest.fixture(scope="module")
def audit_rows(noisy_model):
    return noisy_model.audit(top=60)["facts"]


def test_planted_errors_rank_first_and_clean_graph_has_low_error_probability(audit_rows):
    assert {get_triple(row) for row in audit_rows[: len(ERRORS) + 3]} >= ERRORS
    error_probabilities = [row["doubt"] for row in audit_rows]
    assert (
        error_probabilities == sorted(error_probabilities, reverse=True)
        and error_probabilities[len(ERRORS) // 3] > 0.5
    )
    clean_result = audit(CLEAN_TRIPLES, name_encoder=None, top=1)
    assert clean_result["facts"][0]["doubt"] < 0.3 and clean_result["expected_errors"] < 0.01 * len(
        CLEAN_TRIPLES
    )


def test_each_error_has_counter_evidence_and_correction(audit_rows):
    rows_by_triple = {get_triple(row): row for row in audit_rows}
    for triple in REPLACED_TAIL_ERRORS | EXTRA_TAIL_ERRORS:
        assert (rows_by_triple[triple]["suggestion"], rows_by_triple[triple]["suggestion_for"]) == (
            LANGUAGE_BY_PERSON[triple[0]],
            "tail",
        )
    for triple in REPLACED_TAIL_ERRORS:
        assert rows_by_triple[triple]["reasons"][0]["text"].startswith(
            f"The graph points to {LANGUAGE_BY_PERSON[triple[0]]}"
        )
    assert rows_by_triple[min(EXTRA_TAIL_ERRORS)]["reasons"][0]["text"] == (
        f"The graph also says p20 [speaks] {LANGUAGE_BY_PERSON['p20']}, and 295 of the 301 "
        "heads of that relation have just one tail."
    )
    for row in audit_rows:
        assert 1 <= len(row["reasons"]) <= 3
        assert {tuple(triple) for reason in row["reasons"] for triple in reason["facts"]} <= set(
            NOISY_TRIPLES
        )


def test_audit_of_saved_model_matches_audit_of_its_triples(audit_rows, train_quickly):
    result_rows = audit(train_quickly(NOISY_TRIPLES, evidence=False), top=60)["facts"]
    assert [row["doubt"] for row in result_rows] == pytest.approx(
        [row["doubt"] for row in audit_rows], abs=1e-3
    )


def test_error_probabilities_are_independent_of_split(audit_rows):
    splits = {
        "train": NOISY_TRIPLES[::2],
        "validation": NOISY_TRIPLES[1::4],
        "test": NOISY_TRIPLES[3::4],
    }
    result = audit(splits, name_encoder=None, top=60, explain=False)
    assert result["audited"] == len(NOISY_TRIPLES)
    assert {get_triple(row) for row in result["facts"]} >= ERRORS
    assert [row["doubt"] for row in result["facts"]] == pytest.approx(
        [row["doubt"] for row in audit_rows], abs=0.02
    )


@pytest.mark.parametrize(
    ("entity_count", "relation_count", "triple_count"),
    [(200, 5, 1000), (3000, 1, 10_000), (2000, 60, 2000), (20, 3, 300)],
    ids=["small", "large", "sparse", "dense-with-self-loops"],
)
def test_random_graph_has_few_expected_errors(entity_count, relation_count, triple_count):
    triples = graphs.make_random_triples(entity_count, relation_count, triple_count)
    result = audit(triples, name_encoder=None, top=1, explain=False)
    assert result["expected_errors"] < 0.02 * len(triples)


def test_random_relation_does_not_inflate_expected_errors():
    random_triples = graphs.make_random_triples(900, 1, 3000)
    result = audit(CLEAN_TRIPLES + random_triples, name_encoder=None, top=1, explain=False)
    assert result["expected_errors"] < 0.02 * result["audited"]


def test_many_rare_relations_do_not_raise_the_error_rate():
    # The detector's log ratios on ReVerb45K: near 3 in rare relations, and -2 in frequent ones.
    generator = np.random.default_rng(0)
    relations = np.concatenate([np.zeros(1000, int), 1 + np.arange(9000) // 3])
    log_ratios = generator.normal(np.where(relations, 3, -2), 1.5)
    heads = np.arange(len(relations))
    triples = np.column_stack([heads, 2 * relations, heads + 1])
    log_odds = compute_posterior_log_odds(log_ratios, triples, np.ones(relations.max() + 1))
    assert np.mean(1 / (1 + np.exp(-log_odds))) < 0.02


def test_expected_errors_estimates_the_planted_error_count():
    generator, tails = random.Random(0), sorted({tail for _, _, tail in CLEAN_TRIPLES[:16]})
    candidates = {
        (f"p{n}", generator.choice(["speaks", "born_in"]), generator.choice(tails))
        for n in range(55)
    }
    errors = candidates - set(CLEAN_TRIPLES)
    result = audit(
        CLEAN_TRIPLES + sorted(errors), name_encoder=None, top=len(errors), explain=False
    )
    assert 0.5 * len(errors) < result["expected_errors"] < 1.2 * len(errors)
    confident = {get_triple(row) for row in result["facts"] if row["doubt"] > 0.5}
    assert len(confident & errors) > 0.4 * len(errors)


def test_relations_and_per_entity_filter_results(noisy_model):
    result_rows = noisy_model.audit(relations="speaks", per_entity=2, top=50)["facts"]
    assert {row["relation"] for row in result_rows} == {"speaks"} and len(result_rows) == 8
    with pytest.raises(CabKgcError, match="Unknown relation 'speks'"):
        noisy_model.audit(relations="speks")


def test_review_removes_rejected_triples_and_excludes_reviewed_ones(cabkgc, tmp_path):
    triples_file, audit_file = (
        graphs.write_tsv(tmp_path / "facts.tsv", NOISY_TRIPLES),
        tmp_path / "doubts.xlsx",
    )
    status, stdout, _ = cabkgc(
        "audit", triples_file, "--no-names", "--output", audit_file, "--top", 30
    )
    assert status == 0 and "Wrote 30 facts" in stdout
    workbook = openpyxl.load_workbook(audit_file)
    sheet = workbook.active
    assert [cell.value for cell in sheet[1]][6:] == [
        *("doubt", "suggestion", "suggestion_name", "suggestion_for"),
        *("reason_1", "reason_2", "reason_3", "verdict"),
    ]
    (choices,) = sheet.data_validations.dataValidation
    assert (choices.formula1, str(choices.sqref)) == ('"accept,reject"', "N2:N31")
    assert sheet.auto_filter.ref == "A1:N31" and sheet["K2"].alignment.wrap_text
    reviewed_triples = [tuple(cell.value for cell in row[:3]) for row in sheet[2:26]]
    for row_index, triple in enumerate(reviewed_triples, 2):
        sheet[f"N{row_index}"] = "reject" if triple in ERRORS else "accept"
    workbook.save(audit_file)
    assert (
        "holds verdicts" in cabkgc("audit", triples_file, "--output", audit_file, "--overwrite")[2]
    )

    assert (
        cabkgc("add", triples_file, audit_file, "--no-names", "--output", tmp_path / "model")[0]
        == 0
    )
    second_result = audit(tmp_path / "model", top=10**4, explain=False)
    assert {get_triple(row) for row in second_result["facts"]} == set(NOISY_TRIPLES) - set(
        reviewed_triples
    )
    assert second_result["audited"] == len(NOISY_TRIPLES) - len(ERRORS)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".nt"])
def test_overwrite_replaces_only_previous_audit_output(noisy_model, audit_rows, tmp_path, suffix):
    audit_file, completion_file = tmp_path / f"doubts{suffix}", tmp_path / f"missing{suffix}"
    for _ in range(2):
        assert noisy_model.audit(audit_file, top=5, overwrite=True)["written"] == 5
    assert list(map(get_triple, read_triples(audit_file).to_pylist())) == list(
        map(get_triple, audit_rows[:5])
    )
    noisy_model.complete(completion_file, top=5)
    with pytest.raises(CabKgcError, match="not a list as `cabkgc audit` wrote it"):
        noisy_model.audit(completion_file, overwrite=True)
    with pytest.raises(CabKgcError, match="also the file of facts"):
        audit(audit_file, audit_file, overwrite=True)


@pytest.mark.parametrize("triples", [[("a", "r", "b")], [("a", "r", "a"), ("b", "s", "a")]])
def test_audit_of_tiny_graph(triples):
    result = audit(triples, name_encoder=None)
    assert len(result["facts"]) == len(triples) and result["facts"][0]["doubt"] < 0.5


@pytest.mark.parametrize(
    ("command", "score_column"), [("audit", "doubt"), ("complete", "probability")]
)
@pytest.mark.slow
def test_distributed_output_matches_single_process(noisy_model, tmp_path, command, score_column):
    noisy_model.save(tmp_path / "model")
    launcher = (
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    arguments = command, tmp_path / "model", "--output", tmp_path / "list.csv", "--top=20", "--json"
    stdout = run_python("-m", *launcher, "-m", "cabkgc_hf", *arguments).stdout
    assert json.loads(stdout)["written"] == 20
    with (tmp_path / "list.csv").open(encoding="utf-8-sig") as file:
        written_scores = [float(row[score_column]) for row in csv.DictReader(file)]
    single_process_rows = getattr(noisy_model, command)(top=20)["facts"]
    assert written_scores == pytest.approx(
        [row[score_column] for row in single_process_rows], abs=2e-3
    )
