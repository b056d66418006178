import hashlib
import random
import socket
import sqlite3
from contextlib import closing
from urllib.parse import unquote

import openai
import psutil
import pytest

from tests.support.batches import openai_client
from tests.support.cluster import Cluster, wait_for
from towline.coordinator.errors import ApiError
from towline.coordinator.store.files import File, FileStore

MB = 2**20
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("files")) as cluster:
        yield cluster.start_coordinator()


@pytest.fixture
def client(alone):
    with openai_client(alone) as client:
        yield client
        for file in client.files.list():
            client.files.delete(file.id)


def upload(client, content, name="requests.jsonl", **options):
    return client.files.create(file=(name, content), purpose="batch", **options)


def form(name=b"a.jsonl", end=b"\r\n--edge--\r\n"):
    purpose = b'--edge\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    return purpose + b'--edge\r\nContent-Disposition: form-data; name="file"; filename="' + name + b'"\r\n\r\n{}' + end


def stored_chunks(cluster, id):
    with closing(sqlite3.connect(cluster.state / "towline.db")) as db:
        return db.execute("SELECT count(*) FROM file_chunks WHERE file = ?", [id]).fetchone()[0]


@pytest.mark.parametrize("size", [0, 1, MB, 2 * MB + 17])
def test_a_file_comes_back_byte_for_byte(client, size):
    content = random.Random(size).randbytes(size)
    file = upload(client, content)
    assert (file.bytes, file.filename, file.purpose, file.expires_at) == (size, "requests.jsonl", "batch", None)
    assert client.files.retrieve(file.id) == file
    assert client.files.content(file.id).content == content


def test_files_are_listed_in_pages_even_while_they_are_deleted(client):
    ids = [upload(client, b"{}").id for _ in range(5)]
    assert [file.id for file in client.files.list(limit=2)] == ids[::-1]
    assert [file.id for file in client.files.list(limit=2, order="asc", purpose="batch")] == ids
    assert client.files.list(purpose="batch_output").data == []
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == ids[::-1]


def test_a_deleted_file_is_gone_and_its_room_is_freed(alone, client):
    file = upload(client, bytes(6 * MB))
    assert stored_chunks(alone, file.id) == 6
    assert client.files.delete(file.id).deleted
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError, match=file.id):
            call(file.id)
    wait_for(lambda: not stored_chunks(alone, file.id), "the chunks to go")


def test_deleting_a_file_does_not_cut_a_download_short(alone, client):
    file, other = upload(client, bytes(40 * MB)), upload(client, b"{}")
    with alone.get(f"/v1/files/{file.id}/content", stream=True) as download:
        client.files.delete(file.id)
        client.files.delete(other.id)
        wait_for(lambda: not stored_chunks(alone, other.id), "a sweep")
        assert stored_chunks(alone, file.id) == 40
        assert len(download.content) == 40 * MB


@pytest.mark.parametrize("name", ["../../escape.jsonl", "/etc/name", "résumé 数据;.jsonl", "a\tb\0c\x7f'.jsonl"])
def test_a_name_is_only_text(alone, client, name):
    id = alone.post("/v1/files", data=form(name.encode()), headers=FORM).json()["id"]
    assert client.files.retrieve(id).filename == name
    header = alone.get(f"/v1/files/{id}/content").headers["Content-Disposition"]
    quoted = header.removeprefix("attachment; filename*=UTF-8''")
    assert unquote(quoted) == name
    assert all(character.isalnum() or character in "%._-" for character in quoted)
    assert {path.name.split("-")[0] for path in alone.state.iterdir()} == {"lock", "running.json", "towline.db"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"data": b"{}"}, "multipart/form-data"),
        ({"data": b"{}", "headers": {"Content-Type": "multipart/form-data"}}, "boundary"),
        ({"data": b"nonsense", "headers": FORM}, "cannot be read"),
        ({"data": form(end=b""), "headers": FORM}, "breaks off"),
        ({"data": form(name=b"n" * 256), "headers": FORM}, "255 characters"),
        ({"files": {"file": b"{}"}}, "`purpose` is required"),
        ({"files": {"file": b"{}"}, "data": {"purpose": "vision"}}, "`purpose` should be 'batch'"),
        ({"files": {"file": (None, "{}")}, "data": {"purpose": "batch"}}, "`file` is required"),
        ({"files": [("file", b"{}"), ("file", b"{}")], "data": {"purpose": "batch"}}, "Too many files"),
        ({"files": {"file": b"{}"}, "data": {"purpose": "batch", "expires_after[seconds]": "5"}}, "3600"),
    ],
)
def test_a_bad_upload_is_refused_with_its_cause(alone, client, options, complaint):
    response = alone.post("/v1/files", **options)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]
    assert client.files.list().data == []


def test_an_upload_that_breaks_off_leaves_no_file(alone, client):
    lines = ["POST /v1/files HTTP/1.1", "Host: x", f"Content-Type: {FORM['Content-Type']}", f"Content-Length: {9 * MB}"]
    with socket.create_connection(("127.0.0.1", alone.port)) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + form(end=bytes(3 * MB)))
    assert [upload(client, b"{}")] == client.files.list().data


def test_200_mb_pass_through_in_flat_memory_and_one_byte_more_is_refused(alone, client, tmp_path):
    path = tmp_path / "large.jsonl"
    process = psutil.Process(alone.coordinator.process.pid)
    before = process.memory_info().rss
    with path.open("w+b") as large:
        large.truncate(200 * MB)
        file = upload(client, large)
        digest, most = hashlib.sha1(), 0
        with alone.get(f"/v1/files/{file.id}/content", stream=True) as download:
            for piece in download.iter_content(4 * MB):
                digest.update(piece)
                most = max(most, process.memory_info().rss)
        large.seek(0)
        assert digest.digest() == hashlib.file_digest(large, "sha1").digest()
        assert most - before < 50 * MB
        for size in (200 * MB + 1, 210 * MB):
            large.truncate(size)
            large.seek(0)
            with pytest.raises(openai.APIStatusError, match="200 MB") as refusal:
                upload(client, large)
            assert refusal.value.status_code == 413


def test_an_upload_can_ask_to_expire(client):
    file = upload(client, b"{}", expires_after={"anchor": "created_at", "seconds": 3600})
    assert file.expires_at == file.created_at + 3600


def test_expired_and_half_written_files_are_swept_and_others_are_not(engine):
    store = FileStore(engine)
    for id in ("kept", "expiring", "half"):
        store.begin(id)
        store.write(id, 0, b"data")
    store.finish(File("kept", "a", "batch", 4, created=10, expires=None))
    store.finish(File("expiring", "a", "batch", 4, created=10, expires=20))
    assert [file.id for file in store.page(None, None, True, 10, now=19)] == ["kept", "expiring"]
    with pytest.raises(ApiError, match="no file"):
        store.find("expiring", now=20)
    while store.sweep(now=20):
        pass
    assert [store.read(id, 0) for id in ("kept", "expiring", "half")] == [b"data", b"", b""]
