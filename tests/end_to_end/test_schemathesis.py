import os
import subprocess
import sys

from tests.support.cluster import wait_for

# Without a real name, nearly every request would end at the look-up of its model.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"
"""


def test_no_request_that_our_openapi_document_suggests_gets_a_500(cluster, tiny_model, tmp_path):
    cluster.start(tiny_model, 1, "--served-name", "tiny")
    (tmp_path / "hooks.py").write_text(HOOKS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{cluster.url}/openapi.json"]
    command += ["--checks=not_a_server_error", "--exclude-path=/cluster/stop", "--seed=1", "--max-examples=20"]
    command += ["--phases=fuzzing", "--generation-database=none", "--request-timeout=120"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks"})
    assert result.returncode == 0
    assert wait_for(lambda: cluster.view()["jobs"]["finished"])
    assert cluster.view()["incidents"] == []
