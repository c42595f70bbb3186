"""Small files that would overflow the stack or exhaust memory are rejected or read safely."""

import gzip
import json
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.readers.nesting import MAX_DEPTH, MAX_XML_DEPTH

DEPTH = 50_000
ROW_COUNT = 200_000
LONG_TEXT = "x" * 20_000
CHILD_SCRIPT = """
import json, resource, sys
from pathlib import Path
import openpyxl, psutil, pyarrow.parquet, pyoxigraph
from cabkgc_hf.data.files import read_triples
from cabkgc_hf.errors import CabKgcError

max_bytes = psutil.Process().memory_info().data + (2 << 30)
resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        result = f"{len(read_triples(path))} triples"
    except CabKgcError as error:
        result = str(error)
    print(json.dumps([path.name, result]), flush=True)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA caps mmap on Linux")


def read_in_capped_process(directory):
    command = [sys.executable, "-c", CHILD_SCRIPT, directory]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return dict(map(json.loads, process.stdout.splitlines()))


def nest_turtle(opening, closing, depth=DEPTH):
    return f"<a:s> <a:p> <a:o> .\n<a:s> <a:p> {opening * depth} <a:o> {closing * depth} .\n"


def nest_rdf_xml(depth):
    opening = '<r:Description><e:p r:parseType="Triple"><!-- </a></a> -->' * depth
    return (
        '<r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:e="a:" r:version="1.2">'
        f"{opening}<r:Description><e:p/></r:Description>{'</e:p></r:Description>' * depth}</r:RDF>"
    )


def nest_json(depth):
    return '{"@id": "a:\\"}}", "a:p": ' * (depth - 1) + "{}" + "}" * (depth - 1)


def write_parquet_with_tails(path, tails, **options):
    ids = pa.repeat("a", len(tails))
    table = pa.table({"head": ids, "relation": ids, "tail": tails})
    parquet.write_table(table, path, store_schema=False, compression="zstd", **options)


def repeat_as_dictionary(value, count=ROW_COUNT):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), pa.array([value]))


@linux_only
@pytest.mark.slow
def test_deep_nesting_never_crashes(tmp_path, write):
    term = nest_turtle("<<( <a:s> <a:p> ", " )>>")
    context = {f"t{index}": f"t{index + 1}:x" for index in range(DEPTH)}
    graphml = "<graphml><edge source='a' target='b'><data key='k'>{}</data></edge></graphml>"
    cases = {
        **{
            f"term.{extension}": (term, "triple terms")
            for extension in ("nt", "nq", "ttl", "trig", "n3")
        },
        "term.nt.gz": (gzip.compress(term.encode()), "triple terms"),
        "utf16.ttl": (term.encode("utf-16"), "triple terms"),
        "lines.ttl": (nest_turtle("<<( <a:s> <a:p>\n", ")>> # end\n\n"), "triple terms"),
        "term.rdf": (nest_rdf_xml(20_000), "more than 4,096 levels"),
        **{
            f"deep.{extension}": (nest_json(20_000), "more than 256 levels")
            for extension in ("jsonld", "json", "jsonl")
        },
        "cell.jsonl": (f'{{"h":"a","r":"r","t":{"[" * 600}{"]" * 600}}}', "more than 256 levels"),
        "context.jsonld": (json.dumps({"@context": context, "t0": {}}), "term definitions"),
        "blank.ttl": (nest_turtle("[ <a:p> ", "]"), f"{DEPTH + 2} triples"),
        "list.ttl": (nest_turtle("(", ")"), f"{2 * DEPTH + 2} triples"),
        "reified.ttl": (nest_turtle("<< <a:s> <a:p> ", " >>"), "2 triples"),
        "deep.graphml": (graphml.format("<a>" * DEPTH + "</a>" * DEPTH), "1 triples"),
        "max.nt": (nest_turtle("<<( <a:s> <a:p> ", " )>>", MAX_DEPTH), "1 triples"),
        "max.jsonld": (nest_json(MAX_DEPTH), f"{MAX_DEPTH - 1} triples"),
        "max.rdf": (nest_rdf_xml(MAX_XML_DEPTH // 2 - 2), "0 triples"),
    }
    for name, (content, _) in cases.items():
        write(content, name)
    results = read_in_capped_process(tmp_path)
    for name, (_, expected) in cases.items():
        assert expected in results[name], name


@linux_only
def test_repeated_values_never_exhaust_memory(tmp_path, write):
    texts = repeat_as_dictionary(LONG_TEXT)
    for name, first_value in {"short": "b", "null": None}.items():  # row 0 is not representative
        tails = pa.chunked_array(
            [pa.array([first_value], pa.string()).dictionary_encode().cast(texts.type), texts]
        )
        write_parquet_with_tails(tmp_path / f"{name}.parquet", tails.unify_dictionaries())
    write_parquet_with_tails(
        tmp_path / "list.parquet", pa.ListArray.from_arrays([0, ROW_COUNT], texts)
    )
    write_parquet_with_tails(tmp_path / "runs.parquet", repeat_as_dictionary("b", 6_000_000))
    block = pa.chunked_array([pa.repeat(LONG_TEXT, 500)] * 28)  # 280 MB
    write_parquet_with_tails(tmp_path / "compressed.parquet", block, use_dictionary=False)
    delta = {"use_dictionary": False, "column_encoding": {"tail": "DELTA_BYTE_ARRAY"}}
    write_parquet_with_tails(tmp_path / "delta.parquet", block, **delta)
    (tmp_path / "parts").mkdir()
    for index in range(20):
        write_parquet_with_tails(tmp_path / "parts" / f"{index}.parquet", texts[:10_000])
    write(f"@prefix : <a:{LONG_TEXT * 10}> . :s :p {':o,' * 20_000} :o .", "prefix.ttl")
    write_workbook_with_shared_string(tmp_path / "shared.xlsx")
    results = read_in_capped_process(tmp_path)
    assert len(results) == 9
    for name, result in results.items():
        assert "more than 256 MiB and more than 1,000 times its size" in result, name


def write_workbook_with_shared_string(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["a", "r", "b"])
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    row = "<row>" + '<c t="s"><v>0</v></c>' * 3 + "</row>"
    sheet = "xl/worksheets/sheet1.xml"
    parts[sheet] = parts[sheet].replace("</sheetData>", row * 2000 + "</sheetData>")
    prefix = "application/vnd.openxmlformats-officedocument.spreadsheetml"
    override = f'<Override PartName="/xl/strings.xml" ContentType="{prefix}.sharedStrings+xml"/>'
    types = "[Content_Types].xml"
    parts[types] = parts[types].replace("<Override", override + "<Override", 1)
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    parts["xl/strings.xml"] = f'<sst xmlns="{namespace}"><si><t>{LONG_TEXT * 50}</t></si></sst>'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)


def test_many_shallow_constructs_are_not_deep_nesting(write):
    count = 2 * MAX_XML_DEPTH
    terms = ["<<( <a:s> <a:p> <<( <a:s> <a:p> <a:o> )>> )>>"] * count
    turtle = f"<a:s> <a:p> <a:o>, {', '.join(terms)} .\n"
    turtle += "".join(f"# <a:s> <a:p> {term} .\n" for term in terms)
    context = {f"t{index}": "a:p" for index in range(count)}
    json_ld = json.dumps({"@context": context, "t0": {}, "t1": ['\\"[{'] * count + ["\\"]})
    xml = nest_rdf_xml(0).replace(
        "<e:p/>", '<e:p r:resource="a:o"/>' + "<e:q>x</e:q><e:q />" * count
    )
    for name, text in {"a.ttl": turtle, "a.jsonld": json_ld, "a.rdf": xml}.items():
        assert len(read_triples(write(text, name))) == 1


def test_well_compressed_parquet_with_nested_columns_is_read(tmp_path):
    indices = np.arange(ROW_COUNT)
    table = pa.table({"head": indices // 500, "relation": ["r"] * ROW_COUNT, "tail": indices % 500})
    nested = pa.map_(pa.string(), pa.list_(pa.struct([("text", pa.string())])))
    notes = pa.repeat(pa.scalar([("key", [{"text": "value"}])], nested), ROW_COUNT)
    path = tmp_path / "facts.parquet"
    parquet.write_table(table.append_column("notes", notes), path, row_group_size=50_000)
    assert len(read_triples(path)) == ROW_COUNT
