import pytest

from towline.scripts.console import CommandError
from towline.scripts.launchers.ssh import read_hostfile

CLEAN = "# the lab\nalpha slots=4\nme@10.0.0.2 slots=2  # borrowed\nfd00::3\n"


def read(tmp_path, content, slots_per_worker=1):
    (file := tmp_path / "hosts").write_bytes(content.encode() if isinstance(content, str) else content)
    return [(host.name, host.num_workers) for host in read_hostfile(file, slots_per_worker)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n",
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" slots=", "\tSlots = ").replace("\n", " \n\n  ").rstrip(),
    ],
)
def test_a_hostfile_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [("alpha", 4), ("me@10.0.0.2", 2), ("fd00::3", 1)]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("-v slots=1", "'-v' is not a host"),
        ("me@-v", "is not a host"),
        ("-me@beta", "is not a host"),
        ("beta;gamma", "is not a host"),
        ("slots=2", "is not a host"),
        ("beta:2222 slots=1", "ssh -p PORT"),
        ("beta slots=0", "not 'slots=0'"),
        ("beta slots=two", "not 'slots=two'"),
        ("beta 2", "only slots=N"),
        ("beta slots=2 gamma slots=2", "only slots=N"),
        ("Alpha slots=1", "also in .*line 1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, complaint):
    with pytest.raises(CommandError, match=f"hosts, line 3: .*{complaint}"):
        read(tmp_path, f"alpha slots=2\n\n{line}\n")


@pytest.mark.parametrize(("content", "complaint"), [("# none\n", "names no host"), (CLEAN.encode("utf-16"), "UTF-8")])
def test_a_file_with_no_hosts_to_read_is_refused(tmp_path, content, complaint):
    with pytest.raises(CommandError, match=complaint):
        read(tmp_path, content)


def test_a_sharded_worker_takes_several_slots(tmp_path):
    assert read(tmp_path, "alpha slots=4\nbeta slots=2", 2) == [("alpha", 2), ("beta", 1)]
    with pytest.raises(CommandError, match=r"line 2: beta has slots=3.*--tensor-parallel"):
        read(tmp_path, "alpha slots=4\nbeta slots=3", 2)
