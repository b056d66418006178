"""Batches as a user makes and reads them, with the `openai` package."""

import json

from openai import OpenAI

from .cluster import wait_for

ENDED = ("completed", "failed", "expired", "cancelled")


def openai_client(cluster):
    return OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", default_headers=cluster.headers, max_retries=0)


def request_line(custom_id, url="/v1/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "tiny"} | body}
    return json.dumps(request, ensure_ascii=False).encode()


def numbered_requests(count, **body):
    return b"".join(request_line(f"r{n}", prompt=f"Request {n} says", **body) + b"\n" for n in range(count))


def start_batch(client, content, endpoint="/v1/completions", completion_window="24h", **options):
    file = client.files.create(file=("requests.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
    )


def batch_when(client, batch, condition):
    return wait_for(lambda: condition(now := client.batches.retrieve(batch.id)) and now, f"a change in {batch.id}")


def ended(client, batch):
    return batch_when(client, batch, lambda now: now.status in ENDED)


def read_lines(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).text.splitlines()] if file_id else []
