"""The viewer, the table of scans and printing, in headless Firefox."""

import base64
import shutil

import pytest
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from pdf_assertions import assert_pdf_content


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs firefox on PATH")
    log_path = tmp_path_factory.mktemp("firefox") / "log"
    # Route Firefox's background requests to a closed local port.
    preferences = {
        "network.proxy.type": 1,
        "network.proxy.socks": "127.0.0.1",
        "network.proxy.socks_port": 9,
    }
    browser = Marionette(bin=executable, headless=True, gecko_log=str(log_path), prefs=preferences)
    browser.start_session()
    yield browser
    browser.quit(in_app=False)


def find_element(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def wait_for_text(browser, selector, text):
    Wait(browser, timeout=30).until(lambda _: text in find_element(browser, selector).text)


def test_viewer_responds_to_click_and_arrow_key(firefox, reports_directory):
    firefox.navigate((reports_directory / "sub-01.html").as_uri())
    wait_for_text(firefox, "output", "about +0.3, toward AD")
    assert find_element(firefox, "output").text.startswith("Left hippocampus")
    (canvas := find_element(firefox, ".plane:nth-child(2) canvas")).click()
    wait_for_text(firefox, "output", "about 0")
    before = find_element(firefox, "output").text
    canvas.send_keys(Keys.ARROW_UP)
    assert find_element(firefox, "output").text != before


def test_table_filter_is_restored_on_back_navigation(firefox, reports_directory):
    firefox.navigate((reports_directory / "group.html").as_uri())
    find_element(firefox, "[aria-label='Filter by Scan']").send_keys("sub-01")
    find_element(firefox, ".sortable tbody tr:not([hidden]) a").click()
    wait_for_text(firefox, "h1", "sub-01")
    firefox.go_back()
    wait_for_text(firefox, ".matches", "1 of 70 scans match")


@pytest.mark.parametrize("name", ["sub-01", "sub-03", "group"])
def test_pdf_has_expected_content(firefox, reports_directory, name, tmp_path):
    firefox.navigate("about:blank")
    firefox.navigate((reports_directory / f"{name}.html").as_uri())
    pdf = firefox._send_message("WebDriver:Print", {"background": True}, key="value")
    assert_pdf_content(name, base64.b64decode(pdf), tmp_path, filtered=False)
