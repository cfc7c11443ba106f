"""Version conflicts and unreadable rows in real Chromium."""

from playwright.async_api import expect

from tests.support import pipeline_config


def find_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_stale_key_edit_keeps_input_and_other_admins_change(edge_only, page):
    edge_only.http.headers["x-api-key"] = secret = edge_only.edge.authenticator.local_token
    key = (await edge_only.http.post("/v1/keys", json={"owner": "ann", "admin": True})).json()
    await page.add_init_script(f"sessionStorage.setItem('moebus.key.v1', '{secret}')")
    await page.goto(f"{edge_only.url}/#/keys")
    await find_button(page, "Edit").click()
    await page.get_by_label("Label").fill("notebook")
    await edge_only.http.put(f"/v1/keys/{key['id']}", json={"owner": "ann", "admin": False, "usd_per_day": 5})
    await find_button(page, "Save").click()
    await expect(page.get_by_role("alert").filter(has_text="admin, usd_per_day")).to_be_visible()
    await expect(page.get_by_label("Label")).to_have_value("notebook")
    await find_button(page, "Save").click()
    await expect(page.get_by_role("dialog")).to_have_count(0)
    (saved,) = (await edge_only.http.get("/v1/keys")).json()["data"]
    assert (saved["name"], saved["admin"], saved["usd_per_day"]) == ("notebook", False, 5)


async def test_stale_template_edit_is_merged_and_unreadable_row_is_deleted(edge_only, page):
    template = pipeline_config.build_template(experts={"general": {"models": [{"model": "general@lab"}]}})
    await edge_only.http.put("/v1/templates/mine", json=template)
    await page.goto(f"{edge_only.url}/#/templates/mine")
    await page.get_by_label("System prompt").fill("Be brief.")
    await edge_only.http.put("/v1/templates/mine", json=template | {"description": "Theirs"})
    await find_button(page, "Save").click()
    await expect(page.get_by_role("alert").filter(has_text="(description)")).to_be_visible()
    await expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    await find_button(page, "Save").dblclick()
    await expect(page.get_by_role("status").get_by_text("Saved", exact=True)).to_be_visible()
    saved = (await edge_only.http.get("/v1/templates/mine")).json()["document"]
    assert (saved["description"], saved["experts"]["general"]["system_prompt"]) == ("Theirs", "Be brief.")

    await edge_only.edge.services.store.set_field("table:template", "broken/ann", b"{")
    await page.goto(f"{edge_only.url}/#/templates")
    await find_button(page, "Delete").click()
    await find_button(page.get_by_role("dialog"), "Delete").click()
    await expect(page.get_by_role("heading", name="Unreadable")).to_have_count(0)
    assert (await edge_only.http.get("/v1/templates")).json()["unreadable"] == []
