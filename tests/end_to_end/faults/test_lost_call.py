"""A stage dies in the middle of a call's arguments, and each API's client sees one whole call."""

import json
from concurrent.futures import ThreadPoolExecutor

from anthropic import Anthropic

from tests.support.batches import openai_client
from tests.support.cluster import wait_for
from tests.support.replies import calls_of, joined_chat
from tests.support.rig import Rig
from tests.support.wired import LONG_CALL, TOOLS, wired_tokenizer
from towline.client.routes import Routes, follow

TOOL = TOOLS[1]["function"]
REQUEST = {"model": "tiny", "messages": LONG_CALL.messages, "max_tokens": 200}


def by_chat(rig):
    with openai_client(rig) as client, client.chat.completions.stream(**REQUEST, tools=TOOLS[1:]) as stream:
        calls = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
        message = stream.get_final_completion().choices[0].message
    return message.content, tuple((call.name, json.loads(call.arguments)) for call in calls)


def by_job(rig, id=None):
    events = follow(Routes(rig.url), id or rig.submit(**REQUEST, tools=TOOLS[1:]))
    (choice,) = joined_chat(event.data for event in events if event.name == "tokens")["choices"]
    return choice["message"]["content"], calls_of(choice["message"])


def by_messages(rig):
    tools = [{"name": TOOL["name"], "description": TOOL["description"], "input_schema": TOOL["parameters"]}]
    with Anthropic(base_url=rig.url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(**REQUEST, tools=tools) as stream:
            text, *calls = stream.get_final_message().content
        return text.text, tuple((call.name, call.input) for call in calls)


def by_responses(rig):
    request = {"model": "tiny", "input": LONG_CALL.prompt, "tools": [{"type": "function", "strict": False} | TOOL]}
    with openai_client(rig) as client, client.responses.stream(**request) as stream:
        response = stream.get_final_response()
    return response.output_text, tuple((call.name, json.loads(call.arguments)) for call in response.output[1:])


def test_every_client_sees_one_whole_call_and_a_cancelled_job_has_its_half_as_text(tmp_path, wired_model):
    clients, tokenizer = [by_chat, by_job, by_messages, by_responses], wired_tokenizer()
    before_arguments = len(tokenizer.encode(LONG_CALL.text.partition('"path"')[0]))
    length = len(tokenizer.encode(LONG_CALL.text))
    with ThreadPoolExecutor(len(clients)) as pool, Rig(tmp_path, wired_model, None, stages=2) as rig:
        # With the default --silence-timeout, which is waited out if the kill falls between two polls.
        first, last = rig.start_coordinator().muster()

        def running():
            jobs = rig.get("/jobs?status=running").json()["data"]
            return [job["progress"] for job in jobs] if len(jobs) > len(clients) else []

        first.trap.hold(0)  # so that all start together
        doomed = rig.submit(**REQUEST, tools=TOOLS[1:])
        outcomes = [pool.submit(client, rig) for client in clients]
        prompt = min(progress["prompt_tokens"] for progress in wait_for(running, "every job to run"))
        last.trap.hold(prompt + length - 20)
        first.trap.release()
        last.trap.wait_until_sprung()
        wait_for(lambda: min(each["completion_tokens"] for each in running()) > before_arguments, "the arguments")
        assert max(each["completion_tokens"] for each in running()) < length - 10
        assert rig.post(f"/jobs/{doomed}/cancel").json()["status"] == "cancelled"
        last.kill()
        assert [outcome.result(120) for outcome in outcomes] == [(LONG_CALL.content, LONG_CALL.calls)] * len(clients)
        assert rig.pipeline(1)["workers"] == [first.id]
        text, calls = by_job(rig, doomed)
        assert LONG_CALL.text.startswith(text) and '"path"' in text and not calls
