"""Users of a coordinator that has keys."""

from copy import copy

from tests.support.cluster import Cluster
from towline.comm.secrets import API_KEY, JOIN_TOKEN

OPERATOR_KEY, WORKERS_TOKEN = "operator-51c07e", "join-9d2be4"


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def guarded_cluster(state):
    """Its own requests are an operator's."""
    return Cluster(state, env={API_KEY: OPERATOR_KEY, JOIN_TOKEN: WORKERS_TOKEN}, headers=bearer(OPERATOR_KEY))


def with_key(cluster, key):
    """The cluster as the holder of that key calls it."""
    holder = copy(cluster)
    holder.key, holder.headers = key, bearer(key)
    return holder


def add_user(cluster, name, **fields):
    response = cluster.post("/keys", {"name": name, **fields})
    assert response.status_code == 201, response.text
    return with_key(cluster, response.json()["key"])


def upload(caller, content=b"{}\n"):
    return caller.post("/v1/files", data={"purpose": "batch"}, files={"file": ("a.jsonl", content)}).json()["id"]


def create_batch(caller, file):
    return caller.post("/v1/batches", {"input_file_id": file, "endpoint": "/v1/completions", "completion_window": "1h"})


def start_response(caller, **fields):
    return caller.post("/v1/responses", {"input": "Hi", "background": True, "max_output_tokens": 2} | fields)
