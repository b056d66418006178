import tempfile

from towline.worker.identity import lock_id


def test_an_ids_lock_has_one_holder_at_a_time_and_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with lock_id("rack/1") as first, lock_id("rack/1") as second, lock_id("rack/2") as other:
        assert second is None
        assert len({first, other} - {None}) == 2
    with lock_id("rack/1") as again:
        assert again == first


def test_a_worker_goes_without_the_lock_where_it_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with lock_id("a") as name:
        assert name is None
