import runpy
from pathlib import Path

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "compare_with_edas.py"


def test_example_ranks_its_run_first(capsys):
    runpy.run_path(str(EXAMPLE_PATH), run_name="__main__")
    without_run, with_run = capsys.readouterr().out.split("With the run")
    assert "1  text" in without_run
    assert "1  my run" in with_run
