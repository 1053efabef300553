"""The page at /, in headless Chromium."""

import json

import pytest

from support import needs
from support.services import Service, matmul

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("page"), tokens="secret") as service:
        yield service


@pytest.fixture(scope="module")
def browser():
    needs.module("playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=needs.program("chromium"), args=QUIET)


@pytest.fixture
def page(browser, service):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith((service.url, "data:")) or faults.append(request.url))
    page.goto(service.url)
    page.get_by_label("Token").fill("secret")  # the field appears when the service asks for one
    yield page
    page.close()
    assert not faults


def shows(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()


def build(page, text):
    page.get_by_label("Config").fill(text)
    page.get_by_role("button", name="Build").click()


def test_building_viewing_and_reopening_a_kernel(page):
    page.get_by_label("Target").select_option("neon")
    build(page, json.dumps(matmul(77)))
    shows(page, "#view", "fmla")
    shows(page, "#status", "built in")
    page.get_by_role("button", name="Manifest").click()
    manifest = json.loads(page.inner_text("#view"))
    page.get_by_role("button", name="Schedule").click()
    assert json.loads(page.inner_text("#view")) == manifest["schedule"]

    page.get_by_label("Config").press("Control+Enter")
    shows(page, "#status", "from the cache")
    shows(page, "#rate", "hit rate 50% of 2")
    page.get_by_label("Config").fill("")
    page.get_by_role("button", name=manifest["key"][:12]).click()
    page.wait_for_function("() => document.getElementById('config').value")
    assert json.loads(page.input_value("#config")) == manifest["config"]


def test_every_example_builds(page):
    for name in page.locator("#example option").all_inner_texts():
        page.get_by_label("Example").select_option(name)
        with page.expect_response(lambda response: response.request.method == "POST") as answer:
            page.get_by_role("button", name="Build").click()
        assert answer.value.ok, answer.value.text()


def test_an_error_is_shown_at_its_field(page):
    build(page, '{"op": "matmul", "m": 1, "n": 1, "k": 1,\n "post_ops": [{"op": "relu"},\n {"op": "rleu"}]}')
    shows(page, "#problems", "line 3, post_ops[1].op")
    assert page.locator("mark").all_text_contents() == ['"op": "rleu"']

    build(page, '{"op": "matmul", "m": 1, "n": 1, "k": 1, "<img src=x>": 1}')
    shows(page, "#problems", "<img src=x>")
    assert page.locator("img").count() == 0

    build(page, '{"op": "matmul",\n "m" 1}')
    shows(page, "#problems", "line 2")
