import doctest
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["kgc_ranking", "kgc_filtered", "edas"])
def test_metric_card_doctests_pass(name, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    card = (REPOSITORY_ROOT / "metrics" / name / "README.md").read_text(encoding="utf-8")
    example = doctest.DocTestParser().get_doctest(card.replace("```", ""), {}, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0
