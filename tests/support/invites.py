"""Invites of a real coordinator."""

from dataclasses import dataclass, field

from towline.comm.invite import parse_invite


@dataclass(frozen=True)
class Made:
    id: str
    text: str = field(repr=False)

    def bearer(self, machine="a machine"):
        """What a worker on that machine would send."""
        return parse_invite(self.text, "The answer").bearer(machine.encode())


def make_invite(cluster, **body):
    answer = cluster.post("/invites", body)
    assert answer.status_code == 201, answer.text
    return Made(answer.json()["id"], answer.json()["invite"])
