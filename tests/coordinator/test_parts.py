import pytest

from towline.comm.messages import Part
from towline.coordinator.api.workers import Parts
from towline.coordinator.errors import ApiError


def status_of(call, *arguments):
    with pytest.raises(ApiError) as refusal:
        call(*arguments)
    return refusal.value.problem.status


def test_messages_of_several_senders_come_out_whole_and_a_new_try_replaces_an_old_one():
    parts = Parts(8)
    parts.add(Part("a", "first", 0), b"xxx", 0)
    parts.add(Part("b", "first", 0), b"12", 0)
    parts.add(Part("a", "second", 0), b"abc", 0)
    assert parts.finish(Part("a", "second", 3), b"def", 0) == b"abcdef"
    assert parts.finish(Part("b", "first", 2), b"34", 0) == b"1234"


@pytest.mark.parametrize("part", [Part("b", "first", 3), Part("a", "second", 3), Part("a", "first", 6)])
def test_a_part_that_does_not_follow_on_asks_for_the_message_again(part):
    parts = Parts(100)
    parts.add(Part("a", "first", 0), b"abc", 0)
    assert status_of(parts.finish, part, b"def", 0) == 503


def test_what_is_held_is_bounded_and_an_abandoned_message_gives_its_room_back():
    parts = Parts(8)
    assert status_of(parts.add, Part("a", "first", 0), bytes(9), 0) == 413
    parts.add(Part("a", "second", 0), bytes(6), 0)
    parts.drop_abandoned(10)
    assert status_of(parts.add, Part("b", "first", 0), bytes(6), 10) == 503
    parts.drop_abandoned(1000)
    assert parts.finish(Part("b", "second", 0), bytes(6), 1000) == bytes(6)
