"""The report in headless Chromium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tandem.report.page import render
from tests.made_up_runs import HOSTILE, make_run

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
    def open_page(*folders):
        (page := tmp_path / "page.html").write_text(render(folders))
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
    assert len(find("select[aria-label=batch] option")) == 5


def test_a_run_that_has_just_started(look, tmp_path):
    folder = make_run(tmp_path / "new", 5)
    shutil.rmtree(folder.rollouts)
    folder.metrics.unlink()
    assert "No step has been trained yet." in look(folder)("#curves")[0].text
