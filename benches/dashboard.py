"""Clicks through the dashboard of a real farm in Chromium, and saves screenshots if it is given a folder.

Needs `chromium` on PATH, and `playwright`, `onnx`, `pillow` and `nats-py`.
"""

import argparse
import asyncio
import json
import os
import shutil
import socket
import tempfile
from itertools import count
from pathlib import Path
from urllib.parse import quote

from farm import MODEL, Farm, farm
from PIL import Image
from playwright.async_api import Page, async_playwright, expect

FRAMES, BROKEN, MADE_UP = range(1001, 2201), (1017, 1102, 1103, 1760), 200
# An id cannot hold `>` or a space. This one also has what an address must escape.
MARKED_ID, MARKUP = '<img/src="x"&amp;?#%', "<img src=x><b>bold"


async def add_pictures(live: Farm, show: Path) -> None:
    graph = "g (float[1,3,h,w] x) => (float[1,3,h,w] y) { y = Relu(x) }"
    live.add_graph("denoise", graph, "--range=0:1", "--transfer=none")
    Image.effect_mandelbrot((256, 144), (-2, -1, 1, 1), 50).convert("RGB").save(show / "good.png")
    (show / "bad.png").write_bytes((show / "good.png").read_bytes()[:200])
    for frame in FRAMES:
        (show / f"in.{frame}.png").hardlink_to(show / ("bad.png" if frame in BROKEN else "good.png"))


async def keep_embedding(live: Farm) -> None:
    for turn in count():
        texts = ({"texts": [f"sentence {n} of turn {turn}"]} for n in range(4 + abs(turn // 10 % 24 - 12)))
        await asyncio.gather(*(live.ask(f"run.{MODEL}", text) for text in texts), asyncio.sleep(0.1))


async def keep_advertising(live: Farm) -> None:
    [real] = (await live.ask("workers"))["workers"]
    card = {"index": 0, "name": "NVIDIA L40", "uuid": "GPU-0", "compute_capability": [8, 9]}
    card |= {"memory_total": 48 << 30, "memory_free": 30 << 30}
    rest = {"model": "denoise", "digest": "sha256:" + "0" * 64, "code": "unavailable", "retry_in_s": 20}
    while True:
        for n in range(MADE_UP):
            advert = real | {"id": f"node{n}", "host": f"node{n}", "pool": "comp", "jobs_per_s": n % 5 * 1.5}
            advert |= {"state": "ready", "slots": real["slots"] | {"total": 4, "active": n % 5, "free": 4 - n % 5}}
            advert |= {"flavour": "cuda12", "cards": [card]} if n % 3 else {}
            advert |= {"gpu_problem": "the driver is too old"} if n % 60 == 3 else {}
            advert |= {"resting": [rest | {"reason": MARKUP}]} if n % 50 == 7 else {}
            await live.client.publish("ortyard.farm.adverts", json.dumps(advert).encode())
        await asyncio.sleep(1)


async def shoot(page: Page, folder: Path | None, name: str) -> None:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for scheme in "dark", "light":
            await page.emulate_media(color_scheme="dark" if scheme == "dark" else "light")
            await page.wait_for_timeout(300)
            await page.screenshot(path=folder / f"{name}-{scheme}.png")


async def check_range(page: Page, live: Farm, show: Path, shots: Path | None) -> None:
    job = {"path": f"{show}/in.####.png", "out": f"{show}/out.####.png", "frames": f"{FRAMES[0]}-{FRAMES[-1]}"}
    assert (await live.ask("submit.denoise", job, Id="shot-010"))["state"] == "queued"
    await page.goto("#/queues")
    if shots:
        await page.wait_for_timeout(54_000)
    await expect(page.locator(".legend").first).to_contain_text("denoise")
    await shoot(page, shots, "queues")
    await page.goto("#/jobs/shot-010")
    await expect(page.locator("h1 .badge")).to_have_text("failed", timeout=300_000)
    await expect(page.locator(".legend li")).to_have_text([f"succeeded{len(FRAMES) - len(BROKEN):,}", "failed4"])
    for _ in range(FRAMES.index(BROKEN[0]) + 1):
        await page.locator("canvas").press("ArrowRight")
    await expect(page.locator("aside")).to_contain_text(f"Frame {BROKEN[0]}failed")
    await expect(page.locator("aside")).to_contain_text(socket.gethostname())
    await shoot(page, shots, "range")
    await page.locator("aside h3 a").click()
    await expect(page.locator(".notice")).to_contain_text(f"in.{BROKEN[0]}.png")
    await page.go_back()
    (show / "bad.png").write_bytes((show / "good.png").read_bytes())
    await page.get_by_role("button", name="Retry shot-010", exact=True).click()
    await expect(page.locator(".legend li")).to_have_text([f"succeeded{len(BROKEN)}"])


async def check_jobs(page: Page, live: Farm, show: Path, shots: Path | None) -> None:
    await live.ask("submit.denoise", {"path": f"{show}/{MARKUP}.png", "out": f"{show}/x.png"}, Id=MARKED_ID)
    await page.goto(f"#/jobs/{quote(MARKED_ID, safe='')}")
    await expect(page.locator(".notice")).to_contain_text(MARKUP)
    await expect(page.locator("h1 .mono")).to_have_text(MARKED_ID)
    await expect(page.locator("main img")).to_have_count(0)
    await shoot(page, shots, "job")
    for n in range(60):
        await live.ask(f"submit.{MODEL}", {"texts": [f"text {n}"]}, Id=f"parked-{n}", Pool="nowhere")
    await page.get_by_role("link", name="Jobs").click()
    await page.get_by_role("button", name="Older").click()
    await expect(page.get_by_role("link", name=MARKED_ID)).to_be_visible()
    await shoot(page, shots, "jobs")
    await page.get_by_role("button", name="Cancel parked-0").click()
    assert (await live.ask("job.wait.parked-0"))["state"] == "cancelled"
    await page.get_by_label("State").select_option("cancelled")
    await expect(page.locator("tbody a")).to_have_text(["parked-0"])
    await page.get_by_role("button", name="Retry parked-0").click()
    await expect(page.locator("h1 .badge")).to_have_text("queued")
    await page.get_by_role("link", name="Models").click()
    await expect(page.locator("tbody tr")).to_have_count(2)
    await shoot(page, shots, "models")


async def check_workers(page: Page, worker: str, shots: Path | None) -> None:
    await page.get_by_role("link", name="Queues").click()
    await expect(page.locator(".square")).to_have_count(MADE_UP + 1)
    await shoot(page, shots, "queues-200")
    await page.get_by_role("link", name="Workers").click()
    await expect(page.get_by_text(MARKUP)).to_have_count(4)
    await shoot(page, shots, "workers")
    await page.get_by_label("Search").fill(worker[:-1])
    # What is typed after a refresh goes on from what was typed before it.
    await page.wait_for_timeout(3000)
    await page.keyboard.type(worker[-1])
    await expect(page.get_by_label("Search")).to_have_value(worker)
    for order, state in ("Drain", "drained"), ("Resume", "ready"), ("Drain now", "drained"), ("Resume", "ready"):
        await page.get_by_role("button", name=f"{order} {worker}").click()
        await expect(page.locator("tbody .badge")).to_have_text(state)


async def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("screenshots", nargs="?", type=Path)
    shots = parser.parse_args().screenshots
    chromium = shutil.which("chromium") or parser.error("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with tempfile.TemporaryDirectory() as folder:
        async with async_playwright() as driver, farm(["--http-port", "0", "--allow-path", folder]) as live:
            await add_pictures(live, show := Path(folder))
            browser = await driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
            page = await browser.new_page(
                base_url=f"http://{live.http_address()}/", viewport={"width": 1280, "height": 860}
            )
            errors: list[str] = []
            page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
            page.on("pageerror", lambda error: errors.append(str(error)))
            [worker] = (await live.ask("workers"))["workers"]
            async with asyncio.TaskGroup() as tasks:
                load = tasks.create_task(keep_embedding(live))
                await check_range(page, live, show, shots)
                await check_jobs(page, live, show, shots)
                load.cancel()
                adverts = tasks.create_task(keep_advertising(live))
                await check_workers(page, worker["id"], shots)
                adverts.cancel()
            assert not errors, errors
        print("ok")


if __name__ == "__main__":
    asyncio.run(main())
