import threading
from collections import defaultdict

from towline.comm.messages import Delta, Ending, ResultsAck, Token
from towline.worker.outbox import Outbox


def test_long_output_goes_in_bounded_posts_whole_and_behind_short_output():
    lengths = {("long", 0): 2500, ("long", 1): 2500, ("short", 0): 3}
    made = {key: [Token(id, -1.0, [(0, -1.0)] * 19) for id in range(length)] for key, length in lengths.items()}
    posts, stored, open_, done = [], defaultdict(list), set(made), threading.Event()

    def deliver(results):
        posts.append(results.deltas)
        for delta in results.deltas:
            assert delta.number == len(stored[delta.job, delta.index])
            stored[delta.job, delta.index] += delta.tokens
            if delta.ending:
                open_.remove((delta.job, delta.index))
        if not open_:
            done.set()
        posted = {delta.job for delta in results.deltas}
        return ResultsAck([(job, index, len(stored[job, index])) for job, index in open_ if job in posted], [])

    outbox = Outbox(1, deliver, done)
    outbox.put([Delta(*key, 0, tokens, Ending("length", len(tokens))) for key, tokens in made.items()], [], [])
    outbox.run()
    assert stored == made
    assert posts[0][0].job == "short"
    assert max(sum(len(delta.tokens) for delta in post) for post in posts) == 1000
