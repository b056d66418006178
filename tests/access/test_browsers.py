"""Without keys, the headers that browsers send are all that keeps other sites' pages out."""

import pytest

ROUTES = [("POST", "/jobs"), ("GET", "/jobs"), ("POST", "/workers/join"), ("POST", "/cluster/stop")]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example", "Content-Type": "text/plain"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example:5000", "Origin": "http://rebound.example:5000", "Sec-Fetch-Site": "same-origin"},
        {"Host": "rebound.example:5000"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "localhost.rebound.example"},
    ],
    ids=str,
)
def test_a_page_from_another_origin_is_refused(keyless, headers):
    before = keyless.view()["jobs"]
    for method, path in ROUTES:
        response = keyless.request(method, path, headers, data=b'{"prompt": "Hi"}')
        assert (response.status_code, response.json()["error"]["code"][:8]) == (403, "foreign_")
        assert "Access-Control-Allow-Origin" not in response.headers
    assert keyless.view()["jobs"] == before


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Authorization": "Bearer"},
        {"Authorization": "Bearer anything"},
        {"Sec-Fetch-Site": "none"},
        {"Host": "localhost:8080", "Origin": "http://localhost:8080", "Sec-Fetch-Site": "same-origin"},
        {"Host": "[::1]:5000", "Origin": "http://[::1]:5000"},
    ],
    ids=str,
)
def test_programs_and_the_coordinators_own_pages_are_let_in(keyless, headers):
    assert keyless.post("/jobs", {"prompt": "Hi"}, headers=headers).status_code == 202
