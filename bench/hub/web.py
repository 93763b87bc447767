"""Times a claim until a browser has drawn it: python -m bench.hub.web [--rounds N]"""

import argparse
import shutil
import statistics
import time

from playwright.sync_api import sync_playwright

from bench.hub.cluster import open_harness, run_cluster
from tests.hub.web import seed_data
from tests.hub.web.fake_agents import GOAL, FakeAgents

# Resolves with the time of the first frame in which `selector` matches `count` elements.
_WAIT_FOR_RENDER_SCRIPT = """([selector, count]) => { window.shown = new Promise((resolve) => {
    const observer = new MutationObserver(() => {
        if (document.querySelectorAll(selector).length !== count) return;
        observer.disconnect();
        requestAnimationFrame(() => resolve(Date.now()));
    });
    observer.observe(document.body, {subtree: true, childList: true, attributes: true});
}) }"""


def time_claim_rendering(hub_server, fake_agents, rounds):
    """Time from just before an agent sends its claim until the browser renders the step as claimed."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page()
        page.goto(seed_data.create_sign_in_link(hub_server))
        page.wait_for_url("**/swarm")
        for prefix in ("/swarm", "/swarm/board"):
            times = []
            while len(times) < rounds:
                task = hub_server.admin.post("/task/swarm-submit", title=GOAL, strategy="pdri")["task_id"]
                fake_agents.run_task("planner")
                page.goto(f"{hub_server.url}{prefix}/{task}")
                page.locator("#connection[data-state=live]").wait_for()
                for count, step in enumerate(fake_agents.agents[0].get("/task/list")["tasks"], 1):
                    time.sleep(0.2)
                    page.evaluate(_WAIT_FOR_RENDER_SCRIPT, [".step.is-working", count])
                    started_at = time.time()
                    fake_agents.agents[0].claim_task(step["task_id"])
                    times.append(page.evaluate("shown") - started_at * 1000)
                hub_server.admin.post("/task/cancel", task_id=task)
            yield prefix + "/{task_id}", times


def print_report(heading, timed):
    print(f"\n| {heading} | Median ms | 95th percentile |\n|---|---|---|")
    for name, times in timed:
        median, p95 = statistics.median(times), statistics.quantiles(times, n=20, method="inclusive")[-1]
        print(f"| `{name}` | {median:.0f} | {p95:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    with run_cluster("") as cluster, open_harness(cluster) as hub_server:
        print_report(
            "From a claim until it is drawn",
            time_claim_rendering(hub_server, FakeAgents(hub_server), options.rounds),
        )


if __name__ == "__main__":
    main()
