"""An invented /proc/self and /sys/fs/cgroup, which this process then takes for its own."""

import os

from towline.pipeline import cgroups

V2 = [("cgroup2", "rw,nsdelegate", "/", "")]
V1 = [("cgroup", "rw,memory", "/", "memory"), ("cgroup", "rw,cpu,cpuacct", "/", "cpu,cpuacct")]


def invent_cgroups(monkeypatch, folder, own, files, mounts=V2, cores=range(64)):
    """`own` is the text of /proc/self/cgroup. A mount is its type, its options, its cgroup and its folder."""

    def escaped(path):
        return str(path).replace("\\", "\\134").replace(" ", "\\040")

    process, tree = folder / "proc", folder / "sys fs"
    lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for kind, options, root, point in mounts:
        lines.append(f"30 22 0:26 {escaped(root)} {escaped(tree / point)} rw shared:4 - {kind} {kind} {options}")
    written = {process / "cgroup": own, process / "mountinfo": "\n".join(lines)}
    for file, content in (written | {tree / name: content for name, content in files.items()}).items():
        file.parent.mkdir(parents=True, exist_ok=True)
        pairs = isinstance(content, dict) and "\n".join(f"{name} {value}" for name, value in content.items())
        file.write_text(f"{pairs or content}\n")
    monkeypatch.setattr(cgroups, "_PROCESS", process)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores))
