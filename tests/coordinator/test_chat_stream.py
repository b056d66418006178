from towline.coordinator.protocol.replies import ChatOpener


def test_choices_open_in_order_and_each_names_its_role_once():
    opener = ChatOpener()
    choices = [{"index": n, "delta": {"content": "x"}, "logprobs": None, "finish_reason": None} for n in (1, 0, 1)]
    assert [(part["index"], part["delta"]) for choice in choices for part in opener.parts(choice)] == [
        (0, {"role": "assistant", "content": ""}),
        (1, {"role": "assistant", "content": "x"}),
        (0, {"content": "x"}),
        (1, {"content": "x"}),
    ]
