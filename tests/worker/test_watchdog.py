from towline.worker.watchdog import Watchdog


def seconds_until_stalled(watchdog, start=0):
    return next((second for second in range(1, 1000) if watchdog.is_stalled(start + second)), None)


def test_only_an_engine_at_work_can_be_late():
    watchdog = Watchdog(timeout=5)
    assert seconds_until_stalled(watchdog) is None
    watchdog.work()
    assert seconds_until_stalled(watchdog, 1000) == 7


def test_a_process_that_was_stopped_as_a_whole_is_not_taken_for_hung():
    watchdog = Watchdog(timeout=5)
    watchdog.work()
    assert not any(watchdog.is_stalled(now) for now in (1, 2, 3600))


def test_the_limit_grows_with_steps_that_are_slow_but_end():
    watchdog = Watchdog(timeout=None)
    watchdog.min_limit = 30
    watchdog.work()
    assert not any(watchdog.is_stalled(now) for now in range(21))
    watchdog.work()
    assert seconds_until_stalled(watchdog, 20) == 202


def test_loading_has_longer_and_does_not_lengthen_the_limit_of_steps():
    watchdog = Watchdog(timeout=None)
    watchdog.min_limit = 30
    watchdog.work(loading=True)
    assert seconds_until_stalled(watchdog) == 602
    watchdog.work()
    assert seconds_until_stalled(watchdog, 602) == 32
