import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.data.files import read_ids, read_triples
from cabkgc_hf.errors import CabKgcError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ascii_row_count", [0, 20_000])
def test_excel_encodings_are_detected(write, encoding, ascii_row_count):
    text = "a,r,b\r\n" * ascii_row_count + "Zoë Müller,lives in,Genève\r\n"
    assert read_triples(write(text.encode(encoding))).to_pylist()[-1] == {
        "head": "Zoë Müller",
        "relation": "lives in",
        "tail": "Genève",
    }


@pytest.mark.parametrize(
    "name",
    [
        *("Genève", "Molière", "Müller", "São João", "Tromsø", "Acme™", "5 µg", "37 °C", "5 €"),
        "Þingvellir við Hafnarfjörð",
    ],
)
def test_cp1252_text_is_not_misdetected(write, name):
    assert read_ids(write(f"{name}\r\n".encode("cp1252"))) == [name]


@given(st.text("\u00d7µ²é°Éß→\u03b1İ½ñ", min_size=1, max_size=3))
def test_unusual_utf8_text_is_not_misdetected(tmp_path_factory, characters):
    path = tmp_path_factory.mktemp("ids") / "ids.txt"
    path.write_text(f"aB{characters}C\n", encoding="utf-8")
    assert read_ids(path) == [f"aB{characters}C"]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Москва", "cp1251"),
        ("http://example.org/places/of/the/world/Москва", "cp1251"),
        ("東京", "shift_jis"),
        ("北京 中国的首都", "gbk"),
        ("Уфа", "cp1251"),
        ("Łódź leży w Polsce", "cp1250"),
        ("Antonín Dvořák", "cp1250"),
        ("Beşiktaş ve Boğaziçi köprüsü", "cp1254"),
        ("ירושלים", "cp1255"),
    ],
)
def test_other_encodings_require_explicit_encoding(write, name, encoding):
    path = write(("a\n" * 5000 + f"{name}\n").encode(encoding))
    with pytest.raises(CabKgcError, match="--encoding"):
        read_ids(path)
    assert read_ids(path, encoding)[-1] == name


def test_mixed_and_unknown_encodings_are_rejected(write):
    with pytest.raises(CabKgcError, match="not UTF-8"):
        read_ids(write("Köln\n".encode() + "Genève\n".encode("cp1252")))
    with pytest.raises(CabKgcError, match="no encoding 'latin-99'"):
        read_ids(write("a\n"), "latin-99")


def test_xlsx_carriage_return_escape_is_decoded(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Paris_x000D_\n"])
    workbook.save(tmp_path / "ids.xlsx")
    assert read_ids(tmp_path / "ids.xlsx") == ["Paris"]
