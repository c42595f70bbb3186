import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
import requests

from cabkgc_hf.server.access import MAX_REQUEST_BYTES


@pytest.fixture
def server(people):
    with people.serve(port=0, block=False) as server:
        yield server


@pytest.fixture
def send_request(server):
    def request(path, body=None, **options):
        with requests.Session() as session:
            session.trust_env, session.headers["Authorization"] = False, f"Bearer {server.token}"
            method = "GET" if body is None and "data" not in options else "POST"
            return session.request(method, server.url + path, json=body, **options)

    return request


def approximate_floats(results):
    return json.loads(
        json.dumps(results), parse_float=lambda text: pytest.approx(float(text), abs=2e-3)
    )


def test_api_results_match_python_functions(send_request, people):
    queries = [
        {"head": "p0", "relation": "speaks"},
        ["?", "speaks", "French"],
        ["p1", None, "french"],
        ["x", "knows"],
    ]
    options = {"top_k": 3, "explain": True, "include_known": True}
    results = send_request("/api/predict", {"queries": queries} | options).json()
    assert (
        results == approximate_floats(people.predict(queries, **options))
        and "Unknown entity" in results[3]["error"]
    )
    triples = [["p0", "knows", "p9"], {"head": "p0", "relation": "speaks", "tail": "french"}]
    assert send_request("/api/score", {"triples": triples}).json() == approximate_floats(
        people.score(triples)
    )
    (answer,) = send_request("/api/predict", {"queries": queries[:1], "candidates": ["p5"]}).json()[
        0
    ]["answers"]
    assert answer["entity"] == "p5"
    assert send_request("/api/search?q=anna+novak&limit=1").json()[0]["entity"] == "p0"
    assert send_request("/api/score", {"triples": []}).json() == []
    schema = send_request("/openapi.json").json()
    assert set(schema["paths"]) == {
        f"/api/{name}" for name in ("predict", "score", "search", "health")
    }
    assert "probability" in schema["components"]["schemas"]["Answer"]["properties"]


def test_batched_requests_receive_their_respective_results(send_request, people):
    bodies = [
        {"queries": [[f"p{index}", "knows"]] * (1 + index % 2), "top_k": 2 + index % 3}
        for index in range(40)
    ]
    bodies[7] = {"queries": [["nobody", "knows"]], "top_k": 3}
    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(lambda body: send_request("/api/predict", body), bodies))
    assert responses.pop(7).status_code == 422 and bodies.pop(7)
    assert [response.json() for response in responses] == [
        approximate_floats(people.predict(**body)) for body in bodies
    ]


QUERIES = [["p0", "knows"]]


@pytest.mark.parametrize(
    ("body", "status", "expected_error"),
    [
        ({}, 422, "queries: Field required"),
        ([], 422, "body: "),
        ({"queries": "/some/file.tsv"}, 422, "queries: Input should be a valid list"),
        (
            {"queries": QUERIES, "candidates": "/some/file.tsv"},
            422,
            "candidates: Input should be a valid list",
        ),
        ({"queries": QUERIES, "topk": 3}, 422, "topk: Extra inputs"),
        ({"queries": QUERIES, "top_k": 0}, 422, "top_k: Input should be greater"),
        ({"queries": QUERIES, "types": "city"}, 422, "no entity types"),
        ({"queries": [["p0", "knos"]]}, 422, "Did you mean 'knows'"),
        ({"queries": [{"head": "p0"}]}, 422, "exactly two"),
        ({"queries": QUERIES[0]}, 422, "queries.0: Each row should be a list or an object"),
        ({"queries": [["p0", 1.5]]}, 422, "queries.0.1: Input should be a valid string"),
        ({"queries": [["p0"]]}, 422, "at least 2 items"),
        ({"queries": [["\ud800", "knows"]]}, 422, "ud800"),
        ({"queries": QUERIES * 2001}, 413, "limits are 20,000"),
        ({"queries": QUERIES * 201, "explain": True}, 413, "limits are 2,000"),
    ],
)
def test_invalid_request_returns_status_and_error_message(
    send_request, body, status, expected_error
):
    response = send_request("/api/predict", body)
    assert response.status_code == status and expected_error in response.json()["error"]


def test_malformed_or_oversized_body_is_rejected(send_request, server):
    assert "not valid JSON" in send_request("/api/score", data="{").json()["error"]
    for body in (b"\xff\xfe\xfd", b"[" * 10**5, b'{"triples": [[NaN, 1, 2]]}'):
        assert send_request("/api/score", data=body).status_code in (400, 422)
    assert (
        send_request("/api/score", data=iter([b" " * (MAX_REQUEST_BYTES + 1)])).status_code == 413
    )
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.request(
        "POST", f"/api/score?token={server.token}", headers={"Content-Length": str(10**10)}
    )
    assert connection.getresponse().status == 413  # before any of the body is sent
    connection.close()
