"""The playground's chat, and jobs with tools and reasoning, on the wired model."""

import json

from playwright.sync_api import expect

from tests.browser.steps import PHONE, go, is_uncovered, row
from tests.support.wired import AFTER_RESULT, GREETING, PARALLEL_CALLS, THINKING, TOOLS

MARKUP = "<img src=x onerror=alert(1)>"


def press(cluster, page, button):
    """Returns the job that this starts, once the page shows its end."""
    with page.expect_response(lambda it: it.request.method == "POST") as answer:
        page.get_by_role("button", name=button).click()
    id = answer.value.json()["id"]
    expect(page.locator("#answer header", has_text=id).locator(".badge")).to_have_text("finished")
    return cluster.job(id)


def say(cluster, page, text):
    page.get_by_role("textbox", name="Prompt", exact=True).fill(text)
    return press(cluster, page, "Run")


def test_a_conversation_keeps_its_reasoning_and_its_settings_through_a_reload(wired, visit):
    page = visit(wired, "#jobs")
    models = wired.get("/v1/models").json()
    models["data"][0]["recommended_sampling"] = {"temperature": 0.6, "top_k": 20}
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    go(page, "Playground")
    expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.6")
    page.get_by_text("System prompt and tools").click()
    page.get_by_label("System prompt").fill("Be brief.")
    job = say(wired, page, THINKING.prompt)
    assert (job["request"]["temperature"], job["request"]["top_k"]) == (0.6, 20)
    expect(page.locator(".run .reasoning .text")).to_have_text(THINKING.reasoning)
    expect(page.locator(".passage")).to_have_text(THINKING.content)
    page.get_by_role("button", name="Show tokens").click()
    expect(page.locator(".token")).to_have_count(len(job["result"]["choices"][0]["logprobs"]["content"]))

    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("Temperature").fill("0")
    page.reload()
    expect(page.locator(".passage")).to_have_text(THINKING.content)
    request = say(wired, page, THINKING.prompt)["request"]
    system, (question,) = {"role": "system", "content": "Be brief."}, THINKING.messages
    reply = {"role": "assistant", "content": THINKING.content, "reasoning_content": THINKING.reasoning}
    assert (request["messages"], request["temperature"]) == ([system, question, reply, question], 0)
    expect(page.locator(".run .reasoning")).to_have_count(0)
    expect(page.locator(".thread .quote > .text")).to_have_text([THINKING.prompt, THINKING.content, THINKING.prompt])
    page.get_by_label("Send as").select_option("Completion")
    expect(page.locator(".thread .quote")).to_have_count(0)
    say(wired, page, "Once upon")
    page.get_by_label("Send as").select_option("Chat")
    expect(page.locator(".passage")).to_have_text(THINKING.content)
    assert press(wired, page, "Retry")["request"] == request

    page.get_by_role("button", name="New chat").click()
    assert say(wired, page, GREETING.prompt)["request"]["messages"] == [system, *GREETING.messages]


def test_on_a_phone_calls_get_typed_results_and_the_drawer_shows_it_all_as_text(wired, visit):
    page = visit(wired, "#playground", **PHONE)
    page.get_by_text("System prompt and tools").click()
    page.get_by_label("Tools, as JSON").fill("[{")
    page.get_by_role("textbox", name="Prompt", exact=True).fill(PARALLEL_CALLS.prompt)
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#answer").get_by_role("alert")).to_contain_text("The tools are not valid JSON")

    tools = [*TOOLS, {"type": "function", "function": {"name": "other", "description": MARKUP}}]
    page.get_by_label("Tools, as JSON").fill(json.dumps(tools))
    first = press(wired, page, "Run")
    arguments = [json.dumps(given, ensure_ascii=False) for _, given in PARALLEL_CALLS.calls]
    expect(page.locator(".call pre")).to_have_text(arguments)
    page.get_by_label("Result of get_weather, call 1").fill("Sun")
    page.reload()
    page.get_by_label("Result of get_weather, call 2").fill(MARKUP)
    second = press(wired, page, "Run")
    ids = [call["id"] for call in first["result"]["choices"][0]["message"]["tool_calls"]]
    results = [(message["tool_call_id"], message["content"]) for message in second["request"]["messages"][2:]]
    assert results == [(ids[0], "Sun"), (ids[1], MARKUP)]
    expect(page.locator(".passage")).to_have_text(AFTER_RESULT.content)
    assert is_uncovered(page.locator(".token").first) and is_uncovered(page.get_by_role("button", name="Stop"))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]

    go(page, "Jobs")
    row(page, second["id"]).get_by_role("link", name=f"Result of get_weather: {MARKUP}").click()
    expect(page.locator("dialog .call pre")).to_have_text(arguments)
    expect(page.locator("dialog [data-role=tool]")).to_have_text([f"result of get_weather{it}" for _, it in results])
    expect(page.locator("dialog .tools li").last).to_have_text(f"other{MARKUP}")
    expect(page.locator("main img, dialog img")).to_have_count(0)
    page.goto(f"{wired.url}/#jobs?open={first['id']}")
    expect(page.locator("dialog .output .call pre")).to_have_text(arguments)

    call = {"function": {"name": "f", "arguments": {"n": 2**53 + 1}}}
    history = [{"role": "assistant", "content": "Hm.", "tool_calls": calls} for calls in ("", [call])]
    id = wired.post("/jobs", {"messages": [*history, *GREETING.messages]}).json()["id"]
    page.goto(f"{wired.url}/#jobs?open={id}")
    expect(page.locator("dialog .prompts .call pre")).to_have_text(f'{{"n":{2**53 + 1}}}')
