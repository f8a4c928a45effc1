"""The report in headless Chromium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tandem.report import page as report_page
from tandem.report.page import render
from tests.commands import wait_for
from tests.made_up_runs import HOSTILE, make_agent_run, make_run

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def chromium():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Debian's chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in ("headless=new", "no-sandbox", "disable-dev-shm-usage", "window-size=1300,1000", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def look(chromium, tmp_path):
    def open_page(*folders, **options):
        (page := tmp_path / "page.html").write_text(render(folders, **options))
        chromium.get(page.as_uri())
        return lambda selector: chromium.find_elements(By.CSS_SELECTOR, selector)

    yield open_page
    assert chromium.get_log("browser") == []
    assert chromium.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_run_is_shown_and_its_text_stays_text(look, chromium, tmp_path):
    find = look(make_run(tmp_path / "<b>run", 5))
    assert (chromium.title, find("img"), len(find("script"))) == ("<b>run", [], 2)
    assert find("#overview td")[5].text == "0.2 → 1"
    assert "generating 30 s (32.6%)" in find("#time")[0].text
    assert [cell.text for cell in find("#attempts td:nth-child(4)")] == ["1 to 3", "3 to 5"]
    assert len(find("svg[aria-label=reward] .restart")) == 1
    assert [chip.text for chip in find(".group[open] summary .reward")] == ["1", "0", "failed"]
    assert find(".group[open] pre")[2].text == HOSTILE.replace("\x1b", "\\x1b")
    Select(find("select[aria-label=batch]")[0]).select_by_visible_text("step 2")
    assert find(".group[open] pre")[3].text.startswith("of step 2 word")
    webdriver.ActionChains(chromium).move_to_element_with_offset(find("svg[aria-label=reward]")[0], 50, 0).perform()
    assert "".join(find("figcaption > span")[0].text.split()) == "step30.6"


def test_a_run_of_10000_steps_beside_a_short_one(look, tmp_path):
    find = look(make_run(tmp_path / "long", 10_000), make_run(tmp_path / "short", 5, lr=0.5))
    curves = [each.get_attribute("points").split() for each in find("svg[aria-label=reward] polyline")]
    assert list(map(len, curves)) == [1000, 5]
    assert [cell.text for cell in find("#settings > .card td")] == ["optimizer.lr", "1e-06", "0.5"]
    Select(find("select[aria-label=run]")[0]).select_by_visible_text("short")
    assert len(find("select[aria-label=batch] option")) == 1 + 5


def test_a_run_that_has_just_started(look, tmp_path):
    folder = make_run(tmp_path / "new", 5)
    shutil.rmtree(folder.rollouts)
    folder.metrics.unlink()
    assert "No step has been trained yet." in look(folder)("#curves")[0].text


def test_an_agents_samples_are_searched_filtered_and_followed_in_a_run_of_10000_steps(look, chromium, tmp_path):
    find = look(make_agent_run(tmp_path / "run", 10_000))

    def choose(name, text):
        Select(find(f"select[aria-label={name}]")[0]).select_by_visible_text(text)

    def texts(selector):
        return [each.text for each in find(selector)]

    escaped = HOSTILE.replace("\x1b", "\\x1b")
    assert len(find("#sources svg")) == 6
    assert texts("#found") == ["6 samples in 3 groups"]
    assert texts(".group[open] .call") == ['search({"for": "<b>needle"})', 'search({"for": "hay"})']
    assert (texts(".group[open] .turn pre")[1], texts(".group[open] .part")[:2]) == (
        escaped,
        ["accuracy 0", "<i>style 0.5"],
    )
    assert "<img src=x" in texts(".group[open] .metadata")[0]
    assert texts("#timeline .faults td") == ["4", "16.0 min", "Killed, or its machine was lost."]

    find("input[aria-label=search]")[0].send_keys("AT STEP 512 OF")
    assert texts("#found") == ["6 samples in 3 groups"]
    choose("source", "games")
    assert texts("#found") == ["2 samples in 1 group"]
    find("input[aria-label=search]")[0].clear()
    find("input[aria-label=search]")[0].send_keys("<b>needle")
    choose("batch", "step 1024")
    assert texts("#found") == ["1 sample in 1 group"]
    choose("outcome", "solved")
    assert texts("#found") == ["0 samples in 0 groups"]
    choose("outcome", "unsolved")

    find(".group[open] .follow")[0].click()
    assert texts("#history")[0].startswith("row 3 of games: drawn 1000 times, and 995 of 2000 samples were solved.")
    assert len(find("#groups svg polyline")[0].get_attribute("points").split()) == 500
    assert len(find(".group")) > 1
    assert all("row 3 of games" in each for each in texts(".group > summary"))
    assert texts("#prompts > div > .card td")[:4] == ["code", "10", "1 (10%)", "1 (10%)"]
    find("#never > summary")[0].click()
    find("#never .follow")[0].click()
    assert texts("#history")[0].startswith("row 0 of code: drawn 1000 times, and 0 of 2000")
    assert (chromium.title, find("img"), find("i"), len(find("script"))) == ("run", [], [], 2)


def test_a_live_page_reloads_and_keeps_what_the_reader_chose(look, chromium, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "REFRESH_SECONDS", 1)
    find = look(make_run(tmp_path / "early/run", 5), is_live=True)
    chromium.execute_script("choose({search: 'of step 2 ', batch: 'all batches'})")
    (tmp_path / "later.html").write_text(render([make_run(tmp_path / "late/run", 7)]))
    (tmp_path / "later.html").replace(tmp_path / "page.html")
    wait_for(lambda: "7 of 7" in chromium.execute_script("return document.body?.innerText ?? ''"), 30)
    assert find("#found")[0].text == "8 samples in 8 groups"


def test_a_sweeps_curves_are_means_over_seeds(look, tmp_path):
    folders = [make_run(tmp_path / str(number), 5 + number) for number in range(4)]
    for number, folder in enumerate(folders):
        folder.config_file.write_text(f"{{optimizer: {{lr: {number // 2}}}, run: {{seed: {number % 2}}}}}")
    find = look(*folders)
    assert [cell.text for cell in find("#seeds td")][:4] == [
        "optimizer.lr 0",
        "2 of 2",
        "0.250 ± 0.000",
        "1.000 ± 0.000",
    ]
    assert len(find("svg[aria-label=reward] polyline")) == len(find("svg[aria-label=reward] polygon")) == 2
