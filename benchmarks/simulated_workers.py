"""Workers without a model, which speak the real protocol to a real coordinator, hundreds to a process."""

import asyncio
import itertools
import random
import re
from collections import defaultdict

from msgspec import msgpack
from msgspec.structs import replace

from tests.support.messages import make_worker
from towline.comm.cache_size import CacheCost
from towline.comm.messages import (
    MEDIA_TYPE,
    PROTOCOL,
    Capacity,
    Delta,
    Ending,
    Instruction,
    Link,
    ModelStatus,
    Poll,
    Profile,
    Report,
    Results,
    ResultsAck,
    Token,
)

_TOKEN = Token(ord("a"), -1.0, [])


class Line:
    """As little of an HTTP client as will do, since it shares the processor with what it measures."""

    def __init__(self, port):
        self._port = port
        self._streams = None

    async def send(self, method, path, body=b""):
        """Returns the reader, after the reply's head, and the body's length if that is given."""
        self._streams = reader, writer = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nContent-Type: {MEDIA_TYPE}\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        reply = await reader.readuntil(b"\r\n\r\n")
        length = int(found[1]) if (found := re.search(rb"content-length: (\d+)", reply)) else 0
        assert reply.startswith(b"HTTP/1.1 2"), (path, reply, await reader.readexactly(length))
        return reader, length

    async def post(self, route, message):
        reader, length = await self.send("POST", f"/workers/{route}", msgpack.encode(message))
        return await reader.readexactly(length)

    def close(self):
        if self._streams:
            self._streams[1].close()
        self._streams = None


class Fleet:
    """Each pipeline runs all that it is leased, at `rate` tokens a second for each sequence."""

    def __init__(self, port, model, metadata, stages, batch_size, rate):
        self._port = port
        self._model = model
        self._metadata = metadata
        self._stages = stages
        self._capacity = Capacity(batch_size, 10**6)
        self._lap_seconds = 1 / rate
        self._held = defaultdict(dict)  # by epoch and job: its one sequence, as far as it has come
        self._profile = Profile(
            memory=2**34,
            layer_bytes=[2**28] * metadata.num_layers,
            embedding_bytes=2**28,
            head_bytes=2**28,
            tied_bytes=0,
            layer_caches=[CacheCost(1024)] * metadata.num_layers,
            score_bytes=1024,
            min_cache_tokens=1024,
            layer_seconds=0.01,
            head_seconds=0.01,
            step_bytes=2**16,
        )

    async def work(self, number):
        id, line, assignment, note = f"w{number}", Line(self._port), None, ""
        address = f"127.1.{number // 250}.{1 + number % 250}"  # never dialled
        info = make_worker(id, model=self._model, stages=self._stages, address=address, public_key=f"key of {id}")
        await line.post(f"join?protocol={PROTOCOL}", info)
        report = Report(worker=id, incarnation=info.incarnation, serial=0, state="spare")
        report = replace(report, model_statuses=self._holding(None))
        async with asyncio.TaskGroup() as tasks:
            for serial in itertools.count(1):
                rank0_epoch = assignment.epoch if assignment and assignment.rank == 0 else None
                held = self._held[rank0_epoch] if rank0_epoch else {}
                poll = Poll(report, list(held), note, rank0_epoch=rank0_epoch)
                told = msgpack.decode(await line.post("poll", poll), type=Instruction)
                report, note = self._follow(replace(report, serial=serial), told), told.note
                held |= {lease.job: lease.sequences[0] for lease in told.leases}
                for job in told.dropped:
                    held.pop(job, None)
                assignment = told.assignment if told.action == "run" else assignment
                if told.action == "run" and assignment and assignment.rank == assignment.world_size - 1:
                    tasks.create_task(self._generate(assignment.epoch))

    def _follow(self, report, told):
        if told.peers is not None:
            links = [Link(peer.id, 0.0005, 1e9) for peer in told.peers]
            report = replace(report, peers=[peer.public_key for peer in told.peers], links=links)
        if told.prepare is not None:
            report = replace(report, preparing=(told.model, told.prepare), model_statuses=self._holding(told.prepare))
        if told.action != "run":
            return report
        if (assignment := told.assignment) is None:
            self._held.pop(report.epoch, None)
            return replace(report, state="spare", epoch=None, capacity=None)
        capacity = self._capacity if assignment.rank == 0 else None
        return replace(
            report,
            state="ready",
            epoch=assignment.epoch,
            model_statuses=self._holding(assignment.layers),
            capacity=capacity,
        )

    def _holding(self, layers):
        return {self._model: ModelStatus(self._metadata.fingerprint, self._profile, layers)}

    async def _generate(self, epoch):
        line, held, clock = Line(self._port), self._held[epoch], asyncio.get_running_loop().time
        due = clock() + random.Random(epoch).random() * self._lap_seconds
        while epoch in self._held:
            due = max(due + self._lap_seconds, clock())
            await asyncio.sleep(due - clock())
            if deltas := [_next_delta(job, sequence) for job, sequence in held.items()]:
                receipt = msgpack.decode(await line.post("results", Results(epoch, deltas, [])), type=ResultsAck)
                held |= {job: replace(held[job], delivered=n) for job, _, n in receipt.wanted if job in held}
                for job in receipt.settled:
                    held.pop(job, None)
            else:
                line.close()  # before the coordinator closes it for being idle


def _next_delta(job, sequence):
    last = sequence.delivered + 1 == sequence.max_tokens
    return Delta(job, 0, sequence.delivered, [_TOKEN], Ending("length", sequence.max_tokens) if last else None)
