import json

from cabkgc_cli.main import main
from cabkgc_hf.evaluation.edas.ranking import edas


def test_edas_command_matches_function_and_reports_errors(tmp_path, capsys):
    table_path, report_path = tmp_path / "table.csv", tmp_path / "run.json"
    table_path.write_text("method,dataset,mrr,hits@10\na,codex-s,0.4,0.6\nb,codex-s,0.5,0.7\n")
    metrics = {"mrr": 0.45, "hits@10": 0.66}
    protocol = {"model": "mine", "data": "codex-s"}
    report_path.write_text(json.dumps({"tail": metrics, "both": metrics, "protocol": protocol}))
    command = [
        "edas",
        str(table_path),
        str(report_path),
        "--weight",
        "mrr=3",
        "--name",
        "[bold]ours",
    ]
    assert main([*command, "--json"]) == 0
    expected = edas(table_path, report_path, weights={"mrr": 3}, names="[bold]ours")
    assert json.loads(capsys.readouterr().out) == expected
    assert main(command) == 0
    line = next(line for line in capsys.readouterr().out.splitlines() if "[bold]ours" in line)
    assert f"{expected[1]['score']:.4f}" in line
    assert "both" in line
    assert main([*command, "--metric", "mmr"]) == 1
    assert "'mmr' is no metric" in capsys.readouterr().err
