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
        {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "[::1]:5000", "Origin": "http://[::1]:5000"},
    ],
    ids=str,
)
def test_programs_and_the_coordinators_own_pages_are_let_in(keyless, headers):
    assert keyless.post("/jobs", {"prompt": "Hi"}, headers=headers).status_code == 202


def test_the_pages_files_open_from_anywhere_but_in_no_frame_and_nothing_else_is_served_beside_them(keyless):
    foreign = {"Sec-Fetch-Site": "cross-site"}
    for path, kind in [("/", "text/html"), ("/page/main.js", "text/javascript")]:
        response = keyless.get(path, headers=foreign)
        assert response.headers["Content-Type"].startswith(kind)
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        assert keyless.get(path, headers={"If-None-Match": response.headers["ETag"]}).status_code == 304
    for path in ("/page/absent.js", "/page/..%2Faccess.py"):
        assert (keyless.get(path).status_code, keyless.get(path, headers=foreign).status_code) == (404, 403)
