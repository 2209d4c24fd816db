"""The page in headless Chromium, against a real run."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from peergrad.dht import DHT
from peergrad.optim import Synchronous
from peergrad.remote import Pipeline

pytestmark = pytest.mark.examples

MARKUP = "<img src=x onerror=alert(1)><b>"
# Chromium must contact nobody but the monitor.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "`chromium` is not on the PATH; see CONTRIBUTING.md"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser.new_page()
        browser.close()


def test_the_page_follows_a_run_and_keeps_the_peers_text_as_text(run, page):
    from playwright.sync_api import expect

    monitor, requested, faults = run.monitor(), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.goto(monitor.url)
    expect(page.locator("#state")).to_contain_text("Not begun")

    first, second = trainers = [run.join(name=name, min_peers=2) for name in (MARKUP, "second")]
    for step in 3, 6, 9:
        run.train(trainers, until=step)
        expect(page.locator("#step")).to_have_text(str(step))
    first.opt.publish(**{"loss": 1.0, MARKUP: 7.0, "constructor": float("nan")})
    second.opt.publish(loss=2.0)
    expect(page.locator("#loss")).to_have_text("1.5")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#state")).to_contain_text("Training.")
    expect(page.locator("#eta")).to_contain_text("0 of 8 samples")
    expect(page.locator("#peers bdi")).to_have_text([MARKUP, "second"])
    expect(page.locator("#peers tr").first).to_contain_text("direct")
    expect(page.locator("#rounds tr")).to_have_count(9)
    expect(page.locator("#rounds tr").first.locator(".bar")).to_have_count(5)
    expect(page.locator(".chart h2")).to_contain_text(["Loss", "Samples a second", MARKUP])
    lines = page.locator(".chart path")
    for index in range(3):  # The loss, and the two rates.
        expect(lines.nth(index)).to_have_attribute("d", re.compile(r"^M[\d. ]+h0[LMh\d. ]*L"))
    page.locator(".chart svg").first.hover()
    expect(page.locator(".chart .legend").first).to_contain_text("step")

    run.join(name="late")  # It takes no batch.
    run.train(trainers, until=11)
    expect(page.locator("#exclusions tr")).to_have_text([re.compile("late.*not ready in time")])

    second.opt.close()
    expect(page.locator("#peers tr").last).to_contain_text("gone")
    expect(page.locator("#peer-count")).to_have_text("2")
    assert page.locator("main img, main b").count() == 0
    assert faults == []
    assert all(url.startswith(monitor.url) for url in requested)

    monitor.process.terminate()
    expect(page.locator("#state")).to_contain_text("does not answer")
    expect(page).to_have_title("The monitor does not answer")
    expect(page.locator("#peers tr")).to_have_count(3)


def test_the_page_draws_a_pipelines_stages(run, page):
    from playwright.sync_api import expect

    def join(name):
        return Pipeline(
            stack.enter_context(DHT(run.seed.addresses)),
            run_id="my run",
            stages=[lambda: torch.nn.Linear(2, 2)] * 2,
            loss=torch.nn.functional.mse_loss,
            optimizer=lambda module: torch.optim.SGD(module.parameters(), 0.01),
            strategy=Synchronous(target_batch_size=4),
            name=name,
        )

    page.goto(run.monitor().url)
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        first = join(MARKUP)
        expect(page.locator("#stages .vacant")).to_have_text("Stage 1No replica")
        expect(page.locator("#state")).to_contain_text("stage 1 has no replica")
        batches = [(torch.ones(2, 2), torch.ones(2, 2))] * 2
        list(threads.map(lambda each: each.step(batches), pipelines := [first, join("second")]))
        expect(page.locator("#stages bdi")).to_have_text([MARKUP, "second"])
        expect(page.locator("#limit")).to_contain_text(re.compile("Stage [01] .* the run"))
        expect(page.locator("#stages .slowest")).to_have_count(1)
        list(threads.map(Pipeline.close, pipelines))
