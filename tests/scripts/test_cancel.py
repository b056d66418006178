from tests.support.command import towline


def test_a_waiting_job_is_cancelled(served):
    id = served.submit(prompt="Hello", model="absent")
    assert towline(served, "cancel", id).out == f"{id} is cancelled.\n"
    assert served.job(id)["status"] == "cancelled"


def test_a_finished_job_keeps_its_result(served):
    result = served.result(id := served.submit(prompt="Hello", max_tokens=1))
    assert towline(served, "cancel", id).out == f"{id} had already finished.\n"
    assert served.result(id) == result


def test_an_unknown_job_is_an_error(served):
    outcome = towline(served, "cancel", "job-?#")
    assert (outcome.code, outcome.err) == (1, "Error: There is no job 'job-?#'.\n")
