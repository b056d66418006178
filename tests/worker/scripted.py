"""A coordinator that says only what a test tells it to, for one worker."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue

from msgspec import msgpack

from tests.support.cluster import wait_for
from towline.comm import messages
from towline.comm.messages import Instruction, Lease, SamplingParams, SequenceState
from towline.coordinator.cluster.assignments import assign


class ScriptedCoordinator(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.info = self.report = None
        self.reports = []
        self.tokens, self.ended = {}, set()  # by job
        self.instructions = SimpleQueue()
        self._epoch = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def say(self, action="continue", **fields):
        self.instructions.put(Instruction(action=action, **fields))

    def until(self, condition):
        """Returns the first report from now on that meets it."""

        def met():
            report = self.report
            return report and condition(report) and report

        return wait_for(met, "a report", seconds=60)

    def request(self, *models):
        """Returns the report in which each is open or refused."""
        keys = [model.key for model in models]
        self.say(requested=list(models))
        return self.until(lambda r: r.requested == keys and {*r.model_statuses, *r.refusals} == set(keys))

    def assign(self, key, layers):
        """Returns the report in which the epoch is ready or has failed."""
        self._epoch += 1
        self.say("run", model=key, assignment=assign("p0", self._epoch, [self.info], [layers], [], {}, 10)[0])
        return self.until(lambda r: r.epoch == self._epoch and r.state in ("ready", "failed"))

    def stand_by(self):
        self.say("run")
        self.until(lambda r: r.epoch is None)

    def generate(self, prompt, count):
        job = f"job-{len(self.tokens)}"
        self.tokens[job] = []
        sequence = SequenceState(index=0, choice=0, prompt=prompt, max_tokens=count)
        self.say(leases=[Lease(job, SamplingParams(seed=0, temperature=0), [sequence])])
        wait_for(lambda: job in self.ended, "the job to end", seconds=60)
        return self.tokens[job]

    def take(self, report):
        self.reports.append(report)
        self.report = max(self.reports[-8:], key=lambda each: each.serial)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, route = self.server, self.path.partition("?")[0].rpartition("/")[2]
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), None
        if route == "join":
            server.info, answer = msgpack.decode(body, type=messages.WorkerInfo), messages.JoinResponse({})
        elif route == "report":
            server.take(msgpack.decode(body, type=messages.Report))
        elif route == "poll":
            server.take(msgpack.decode(body, type=messages.Poll).report)
            answer = Instruction(action="continue")
            with suppress(Empty):
                answer = server.instructions.get(timeout=1)
        elif route == "results":
            deltas = msgpack.decode(body, type=messages.Results).deltas
            for delta in deltas:
                server.tokens[delta.job][delta.number :] = [token.id for token in delta.tokens]
                server.ended |= {delta.job} if delta.ending else set()
            jobs = {delta.job for delta in deltas}
            wanted = [(job, 0, len(server.tokens[job])) for job in jobs - server.ended]
            answer = messages.ResultsAck(wanted, list(jobs & server.ended))
        data = msgpack.encode(answer)
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", messages.MEDIA_TYPE)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
