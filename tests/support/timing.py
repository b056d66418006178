"""A profile run's timing, for tests that are not about it."""

import time
import timeit

from towline.pipeline.profile_timing import Speed


def time_briefly(work):
    """In place of `time_work`, which runs for up to 1.5 seconds to tell throttling from a busy neighbour."""
    return Speed(min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=3)), 1.0)
