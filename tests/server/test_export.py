"""The explorer's download of the corrected file."""

import io
import zipfile

import cabkgc_hf


def post_verdict(http, server, triple, verdict):
    parameters = dict(zip(("head", "relation", "tail"), triple, strict=True), verdict=verdict)
    url = server.url.replace("/?", "/review/missing?")
    assert http.post(url, params=parameters, allow_redirects=False).status_code == 303


def test_download_is_the_users_own_directory(http, tmp_path):
    (source := tmp_path / "graph").mkdir()
    (source / "edges.csv").write_text("from;type;to;note\na;r;b;x\nb;r;c;y\nc;r;<d>;z\n")
    (source / "private.md").write_text("not part of the graph")
    with cabkgc_hf.explore(source, block=False, name_encoder=None) as server:
        post_verdict(http, server, ("a", "r", "b"), "reject")
        post_verdict(http, server, ("a", "r", "c"), "accept")
        url = server.url.replace("/?", "/export?")
        assert http.get(url.partition("?")[0]).status_code == 401
        assert "/export?token=" in http.get(server.url.replace("/?", "/review?")).text
        response = http.get(url)
    assert 'filename="corrected-graph.zip"' in response.headers["content-disposition"]
    archive = zipfile.ZipFile(io.BytesIO(response.content))
    assert archive.namelist() == ["corrected-graph/", "corrected-graph/edges.csv"]
    assert (
        archive.read("corrected-graph/edges.csv")
        == b"from;type;to;note\nb;r;c;y\nc;r;<d>;z\na;r;c;\n"
    )


def test_unexpressed_changes_are_shown_before_the_download(http, tmp_path):
    (source := tmp_path / "terms.obo").write_text("[Term]\nid: a\nis_a: <b>\nis_a: c\n")
    with cabkgc_hf.explore(source, block=False, name_encoder=None) as server:
        post_verdict(http, server, ("<b>", "is_a", "c"), "accept")
        url = server.url.replace("/?", "/export?")
        page = http.get(url).text
        assert "no stanza for its head" in page and "&lt;b&gt;" in page and "<b>" not in page
        assert http.get(url, params={"incomplete": 1}).content == source.read_bytes()


def test_download_of_a_model_is_a_table(explorer, people, http):
    triple = tuple(people.to_pandas().iloc[0, :3])
    post_verdict(http, explorer, triple, "reject")
    lines = http.get(explorer.url.replace("/?", "/export?")).content.decode().splitlines()
    assert len(lines) == len(people.graph.known_triples)
    assert not [line for line in lines if line.startswith(",".join(triple) + ",")]
