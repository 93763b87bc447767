import json

import httpx2
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program

TOOL = "function run(input) { if (!input) throw Error('<b>empty</b>'); return input.toUpperCase(); }"
SLOW_TOOL = """function run(input) {
  for (const start = Date.now(); input === "slow" && Date.now() - start < 2000; );
  return input;
}"""


def test_page_encrypts_and_decrypts_with_webcrypto_and_resumes_after_a_reload(start_command, owner):
    url = start_command("page").stdout.readline().split()[-1]
    files = {"<i>a</i>.txt": "private olá 😀", "empty.txt": ""}
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=require_program("chromium")) as browser,
    ):
        page = browser.new_page()
        page.goto(url)
        page.get_by_label("Tool").fill(TOOL)
        page.get_by_label("Files").set_input_files(
            [
                {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
                for name, text in files.items()
            ]
        )
        with page.expect_request("**/run") as request_info:
            page.get_by_role("button", name="Encrypt and run").click()
        expect(page.get_by_role("status")).to_have_text("Done: 1 succeeded, 1 failed.", timeout=60_000)
        error = "Error: <b>empty</b> (near line 1)"
        assert page.locator("td").all_inner_texts() == [
            "<i>a</i>.txt",
            '"PRIVATE OLÁ 😀"',
            "empty.txt",
            error,
        ]
        assert "private" not in request_info.value.post_data
        with page.expect_download() as download_info:
            page.get_by_role("link").click()
        lines = download_info.value.path().read_text(encoding="utf-8").splitlines()
        assert json.loads(lines[0]) == {"file": "<i>a</i>.txt", "result": "PRIVATE OLÁ 😀"}

        balance, rows = owner.get_balance(), page.locator("td").all_inner_texts()
        page.reload()
        expect(page.locator("td")).to_have_text(rows)

        page.get_by_label("Tool").fill(SLOW_TOOL)
        page.get_by_label("Files").set_input_files(
            [{"name": name, "mimeType": "text/plain", "buffer": name.encode()} for name in ("quick", "slow")]
        )
        page.get_by_role("button", name="Encrypt and run").click()
        expect(page.locator("td")).to_have_text(["quick", '"quick"'], timeout=60_000)
        page.reload()
        expect(page.get_by_role("status")).to_have_text("Done: 2 succeeded, 0 failed.", timeout=60_000)
        assert page.locator("td").all_inner_texts() == ["quick", '"quick"', "slow", '"slow"']
        assert owner.get_balance() == balance - 2

    with httpx2.Client(base_url=url.partition("#")[0], trust_env=False, verify=False) as http:
        assert http.post("/run", headers={"authorization": "Bearer guess"}).status_code == 403
        assert http.get("/", headers={"host": "other.example"}).status_code == 404
