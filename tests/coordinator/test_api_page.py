import re
from pathlib import Path


def test_the_api_page_lists_exactly_the_public_routes(served):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    paths = served.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert set(re.findall(r"`([A-Z]+ /[^`]*)`", page)) == routes | {"GET /", "GET /openapi.json"}
