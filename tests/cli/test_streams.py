import io
import sys

import pytest

from cabkgc_cli.main import main


class FakeTerminal(io.BytesIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("buffer_class", "expected"),
    [(io.BytesIO, "Łódź".encode()), (FakeTerminal, b"\\u0141\xf3d\\u017a")],
)
def test_characters_outside_code_page_are_preserved(
    cabkgc, tmp_path, monkeypatch, buffer_class, expected
):
    """The cp1252 streams simulate those that Python creates for redirected output on Windows."""
    table = tmp_path / "results.csv"
    table.write_text("method,mrr\nŁódź,0.5\nother,0.4\n", encoding="utf-8")
    stdout, stderr = (
        io.TextIOWrapper(buffer_class(), "cp1252", write_through=True) for _ in range(2)
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        assert main(["edas", str(table)]) == 0
        assert main(["edas", str(table), "--metric", "Łódź"]) == 1
    assert expected in stdout.buffer.getvalue() and expected in stderr.buffer.getvalue()
