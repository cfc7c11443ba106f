"""The console in real Chromium."""

import asyncio
import threading
import time

from playwright.async_api import expect

from bus.protocols import Record
from tests.agents.support import CHAT_PATH, build_agent_request
from tests.edge.console.outcomes import build_result_record, build_usage_record, create_key_headers
from tests.support import pipeline_config
from tests.support.pipeline_config import REPLIES, TWO_PART_QUESTION, respond_in_sequence
from tests.support.running import run_command, wait_until
from tests.support.scripted import MockResponse

UNMATCHED_REPLY = "Onwards into the source tree."
XSS_PAYLOAD = '<img src=x onerror="window.pwned=1"><script>window.pwned=1</script>[a](javascript:alert(1))'


def find_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def navigate_to(page, name):
    await page.get_by_role("navigation").get_by_role("link", name=name).click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(name)


async def send_message(page, question, model=None):
    if model:
        await page.get_by_label("Model").select_option(model)
    await page.get_by_label("Message").fill(question)
    await page.keyboard.press("Enter")


async def test_playground_streams_answer_and_opens_trace(gateway, upstream, page):
    release = threading.Event()
    upstream.script = pipeline_config.build_script(judge=MockResponse("One two three.", release_event=release))
    await page.goto(gateway.url)
    await navigate_to(page, "Playground")
    await send_message(page, TWO_PART_QUESTION, "team")
    await expect(page.locator(".turn.assistant")).to_have_text("One")
    await expect(page.locator(".card", has_text="Steps")).to_contain_text("science")
    release.set()
    await expect(page.locator(".turn.assistant")).to_have_text("One two three.")

    await page.get_by_role("link", name="Open the request").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("Request")
    await expect(page.locator(".span.stage strong")).to_have_text(["classify", "plan", "expert", "judge"])
    await expect(page.locator(".span.call", has_text="@lab")).to_have_count(4)
    await expect(page.locator("[data-stage=plan] .inset").first).to_contain_text("Explain the colour of the sky")
    await expect(page.locator("[data-stage=expert] .prose", has_text=REPLIES["science"])).to_be_visible()
    expert, judge = [await page.locator(f"[data-stage={s}] .stage i").bounding_box() for s in ("expert", "judge")]
    assert expert["x"] < judge["x"]


async def test_next_request_uses_edited_template(gateway, upstream, page):
    await page.goto(f"{gateway.url}/#/templates/solo")
    await expect(page.get_by_label("System prompt")).to_be_disabled()
    await page.get_by_role("link", name="Copy").click()
    await page.get_by_label("Name", exact=True).fill("mine")
    model = page.get_by_label("Model", exact=True)
    await model.fill("science@nowhere")
    await expect(page.get_by_role("alert").filter(has_text="nowhere")).to_be_visible()
    await expect(model).to_have_attribute("aria-invalid", "true")
    await model.fill("science@lab")
    await find_button(page, "Save").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("mine")

    await page.get_by_label("System prompt").fill("Answer as a lighthouse keeper.")
    await find_button(page, "Save").click()
    await expect(page.locator(".savebar small")).to_have_text("Saved")
    await page.get_by_role("link", name="Try it").click()
    await send_message(page, "Why is the sky blue?")
    await expect(page.locator(".turn.assistant")).to_have_text(REPLIES["science"])
    assert "Answer as a lighthouse keeper." in upstream.requests[0].text


async def test_editor_confirms_before_discarding_changes(edge_only, page):
    dialog_types = []

    async def dismiss_dialog(dialog):
        dialog_types.append(dialog.type)
        await dialog.dismiss()

    page.on("dialog", dismiss_dialog)
    await page.goto(f"{edge_only.url}/#/templates?copy=solo")
    await page.get_by_label("Judge model").fill("judge@nowhere")
    await find_button(page, "Save").click()
    await expect(page.get_by_role("alert").filter(has_text="nowhere")).to_be_visible()
    await page.get_by_role("link", name="Requests").click()
    await wait_until(lambda: dialog_types == ["confirm"])
    await expect(page).to_have_url(f"{edge_only.url}/#/templates?copy=solo")
    await page.evaluate("setTimeout(() => location.reload())")
    await wait_until(lambda: dialog_types == ["confirm", "beforeunload"])
    await expect(page.get_by_label("Judge model")).to_have_value("judge@nowhere")

    await page.get_by_label("Judge model").fill("judge@lab")
    await find_button(page, "Save").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("solo-copy")
    await navigate_to(page, "Requests")
    assert len(dialog_types) == 2


async def test_user_and_model_html_is_escaped(gateway, upstream, page):
    upstream.script = pipeline_config.build_script(science=XSS_PAYLOAD, judge=XSS_PAYLOAD)
    await gateway.edge.bus.publish([build_result_record(XSS_PAYLOAD, "Whose?", owner=XSS_PAYLOAD)])

    async def assert_escaped(selector):
        await expect(page.locator(selector).filter(has_text=XSS_PAYLOAD).first).to_be_visible()
        await expect(page.locator("main :is(img, script, [href^=javascript])")).to_have_count(0)

    await page.goto(f"{gateway.url}/#/playground")
    await send_message(page, f"{TWO_PART_QUESTION} {XSS_PAYLOAD}", "team")
    await assert_escaped(".turn.user")
    await assert_escaped(".turn.assistant")
    await page.get_by_role("link", name="Open the request").click()
    await assert_escaped("[data-stage=expert] details[open] .prose")
    await navigate_to(page, "Overview")
    await assert_escaped("td a")
    await navigate_to(page, "Requests")
    await assert_escaped("td a")
    await page.get_by_role("link", name="Whose?").click()
    await assert_escaped("code")
    assert await page.evaluate("window.pwned") is None


async def test_first_key_requires_login_and_scopes_data_to_owner(edge_only, page):
    await page.goto(f"{edge_only.url}/#/keys")
    await find_button(page, "New key").click()
    await find_button(page, "Create").click()
    secret = await page.locator("dialog pre").text_content()
    await find_button(page, "Done").click()
    await expect(page.get_by_role("row").filter(has_text=secret.split("-")[1])).to_contain_text("admin")
    assert secret not in await page.content()
    await find_button(page, "Sign out").click()

    ann = await create_key_headers(edge_only, "ann", tokens_per_day=5000)
    await edge_only.edge.bus.publish(
        [build_result_record("1", "Mine", owner="ann"), build_result_record("2", "Not mine", owner="bob")]
    )
    await page.get_by_label("API key").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("That key is not valid.")
    await page.get_by_label("API key").fill(ann["authorization"].removeprefix("Bearer "))
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("This page needs an admin key.")).to_be_visible()
    await expect(page.get_by_role("link", name="Keys")).to_have_count(0)
    await navigate_to(page, "Overview")
    await expect(page.locator(".card", has_text="Your key")).to_contain_text("0 of 5,000")
    await navigate_to(page, "Knowledge")
    await expect(page.get_by_text("moebus learn --owner ann PATH")).to_be_visible()
    await navigate_to(page, "Requests")
    await expect(page.locator("td.main")).to_have_text(["Mine"])
    async with page.expect_download() as export:
        await find_button(page, "Export CSV").click()
    assert (await (await export.value).path()).read_text().count("\n") == 2


async def tab_to(page, target):
    await expect(target).to_be_visible()
    for _ in range(60):
        if await target.evaluate("element => element === document.activeElement"):
            return
        await page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


async def test_stop_sample_is_promoted_by_keyboard(gateway, upstream, page):
    async def count_turn_calls():
        upstream.script, upstream.requests = respond_in_sequence(UNMATCHED_REPLY), []
        await gateway.http.post(CHAT_PATH, json=build_agent_request())
        return len(upstream.requests)

    async def has_two_samples():
        return len((await gateway.http.get("/v1/endings")).json()["data"]) == 2

    async def press_enter_on(target):
        await tab_to(page, target)
        await page.keyboard.press("Enter")

    assert [await count_turn_calls(), await count_turn_calls()] == [1, 1]
    await wait_until(has_two_samples)
    await page.goto(f"{gateway.url}/#/endings")
    await press_enter_on(find_button(page, "Edit first").first)
    await expect(page.get_by_role("dialog")).to_contain_text("Caught")
    await page.keyboard.press("Escape")
    await expect(find_button(page, "Edit first").first).to_be_focused()
    await press_enter_on(find_button(page, "Promote").first)
    await expect(page.get_by_text("Nothing to review")).to_be_visible()
    assert await count_turn_calls() == 2

    await press_enter_on(page.get_by_role("link", name="Stop patterns"))
    await tab_to(page, page.get_by_label("Sample text"))
    await page.keyboard.type(UNMATCHED_REPLY)
    await expect(page.locator("main .notice.good")).to_contain_text(UNMATCHED_REPLY[:-1])
    await press_enter_on(find_button(page, "Turn off").first)
    await expect(find_button(page, "Turn on")).to_be_focused()
    await expect(page.get_by_text("Not caught")).to_be_visible()


async def test_pages_fit_mobile_viewport_when_empty_and_populated(gateway, upstream, page):
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.emulate_media(color_scheme="dark")
    await page.goto(gateway.url)
    await expect(page.get_by_text("No requests in this time")).to_be_visible()

    async def check_pages(expected_texts):
        for name in await page.get_by_role("navigation").get_by_role("link").all_text_contents():
            await navigate_to(page, name)
            await expect(page.get_by_text("Loading…")).to_have_count(0)
            await expect(page.locator("main")).to_contain_text(expected_texts.pop(name, name))
            await expect(page.locator("main :is(img, script, [role=alert]:not(:empty))")).to_have_count(0)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, name
        assert expected_texts == {}

    await check_pages(
        {"Knowledge": "Nothing learned yet", "Replays": "No reports yet", "Dead letters": "No dead letters"}
    )

    long_text = f"{XSS_PAYLOAD} {'W' * 100}"
    upstream.script = pipeline_config.build_script(general=f"{long_text} end")
    fact = {"subject": "<b>Ann</b>", "relation": "<i>guards</i>", "object": "<u>Quillon</u>"}
    await gateway.http.post(
        "/v1/memory/import?owner=*", json={"source": XSS_PAYLOAD, "text": long_text, "facts": [fact]}
    )
    await gateway.http.put("/v1/templates/mine", json=pipeline_config.build_template(description=long_text))
    await gateway.http.post("/v1/patterns", json={"pattern": f"{XSS_PAYLOAD} never"})
    await gateway.http.post(CHAT_PATH, json=build_agent_request())
    await gateway.edge.bus.publish(
        [Record("plan.created", long_text.encode()), build_result_record("1", long_text, owner=XSS_PAYLOAD)]
    )
    for path in ("/v1/memory?owner=*", "/v1/endings", "/v1/dead-letters"):
        await wait_until(lambda path=path: response_contains(gateway, path, "pwned"))
    populated_pages = ("Overview", "Requests", "Templates", "Stop patterns", "Tool endings", "Dead letters")
    await check_pages(
        dict.fromkeys(populated_pages, XSS_PAYLOAD) | {"Knowledge": "<b>Ann</b> <i>guards</i> <u>Quillon</u>"}
    )
    assert await page.evaluate("window.pwned") is None


async def response_contains(gateway, path, text):
    return text in (await gateway.http.get(path)).text


async def test_answer_is_replayed_and_rated_bad(gateway, upstream, page, tmp_path):
    upstream.script = pipeline_config.build_script(general=XSS_PAYLOAD, judge="Another answer.")
    response = await gateway.http.post(CHAT_PATH, json=pipeline_config.build_chat_body(TWO_PART_QUESTION, "solo"))
    request_id = response.headers["x-request-id"]
    await wait_until(lambda: response_contains(gateway, "/v1/requests", request_id))
    assert (await asyncio.to_thread(run_command, tmp_path, "replay", "--template", "team")).returncode == 0
    await page.goto(f"{gateway.url}/#/replays")
    await page.locator("td.main a").click()
    await expect(page.frame_locator("iframe").locator("body")).to_contain_text("Another answer.")
    await expect(page.frame_locator("iframe").locator("img")).to_have_count(0)

    await page.goto(f"{gateway.url}/#/requests/{request_id}")
    await find_button(page, "Mark as bad").click()
    await page.get_by_role("dialog").get_by_role("button", name="Mark as bad").click()
    await expect(page.get_by_text("Marked as bad.")).to_be_visible()
    assert any(event.get("bad_feedback") for event in await gateway.read_events("ingest"))


async def test_request_shows_its_background_calls_and_its_unpriced_model(edge_only, page):
    at = time.time() - 5
    usage = [build_usage_record("r", at, 2.0), build_usage_record("r", at, None, started_at=1.0)]
    await edge_only.edge.bus.publish([build_result_record("r", at=at, cost=1.0), *usage])
    await page.goto(edge_only.url)
    await expect(page.get_by_text("$2.00 in background calls")).to_be_visible()
    await page.goto(f"{edge_only.url}/#/requests/r")
    await expect(page.get_by_text("≥ $3.00")).to_be_visible()
    await expect(page.get_by_text("a price is unknown: learner@lab")).to_be_visible()
    await expect(page.locator(".card", has_text="Background calls").locator("tbody tr")).to_have_count(2)
