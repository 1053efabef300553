"""The page at /, and /docs, in headless Chromium."""

import json
import re

import pytest

from support import needs
from support.services import Service, matmul

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TOKEN = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("page"), tokens="secret") as service:
        service.http.headers.update(TOKEN)
        yield service


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since opening it takes longer than most of them."""
    needs.module("playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=needs.program("chromium"), args=QUIET).new_page()


@pytest.fixture
def page(tab, service):
    faults, own = [], (service.url, "data:", "blob:")

    def note(fault):
        faults.append(fault)

    tab.on("pageerror", note)
    tab.route(lambda url: not url.startswith(own), lambda route: note(route.request.url) or route.abort())
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.goto(service.url)
    sign_in(tab)
    yield tab
    tab.remove_listener("pageerror", note)
    tab.evaluate("sessionStorage.clear()")
    tab.unroute_all(behavior="ignoreErrors")
    assert not faults


def sign_in(page, token="secret"):
    page.get_by_label("Token").fill(token)  # the field appears when the service asks for one
    page.get_by_label("Token").blur()


def shows(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()


def click(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name).click()


def build(page, config):
    page.get_by_label("Config").fill(config if isinstance(config, str) else json.dumps(config))
    click(page, "Build")


def shown_manifest(page):
    shows(page, "#status", "bytes")
    click(page, "Manifest")
    return json.loads(page.inner_text("#view"))


def test_building_viewing_and_reopening_a_kernel(page):
    page.get_by_label("Target").select_option("neon")
    build(page, matmul(77))
    shows(page, "#view", "fmla")
    shows(page, "#status", "built in")
    manifest = shown_manifest(page)
    click(page, "Schedule")
    assert json.loads(page.inner_text("#view")) == manifest["schedule"]

    page.get_by_label("Config").press("Control+Enter")
    shows(page, "#status", "from the cache")
    shows(page, "#rate", re.compile(r"hit rate \d+% of \d"))
    page.get_by_label("Config").fill("")
    assert page.locator("#outdated").is_visible()
    click(page, manifest["key"][:12])
    shows(page, "#status", "from the cache")
    assert json.loads(page.input_value("#config")) == manifest["config"]
    assert not page.locator("#outdated").is_visible()
    assert not page.locator("#pinned").is_visible()


def test_every_example_builds(page):
    for name in page.locator("#example option:not([hidden])").all_inner_texts():
        page.get_by_label("Example").select_option(name)
        with page.expect_response(lambda response: response.request.method == "POST") as answer:
            page.get_by_label("Config").press("Control+Enter")
        assert answer.value.ok, answer.value.text()


def test_downloads(page, service):
    def downloads(names):
        path = f"/v1/kernels/{shown_manifest(page)['key']}"
        for button, (form, name) in zip(page.locator("#downloads button:visible").all(), names.items(), strict=True):
            with page.expect_download() as download:
                button.click()
            assert download.value.suggested_filename == f"kernel.{name}"
            assert download.value.path().read_bytes() == service.http.get(f"{path}/{form}").content

    build(page, matmul(3))
    downloads({"object": "o", "header": "h", "asm": "s", "ir": "ll", "artifact": "kgen"})
    page.get_by_label("Target").select_option("sm_80")
    click(page, "Build")
    downloads({"asm": "ptx", "ir": "ll", "artifact": "kgen"})


def test_a_build_has_an_address_and_typed_text_is_never_lost(page):
    page.get_by_label("Target").select_option("sse41")
    build(page, matmul(3))
    manifest, address = shown_manifest(page), page.url
    page.reload()
    assert shown_manifest(page) == manifest

    page.get_by_label("Config").fill("half a thought")
    page.reload()
    assert page.input_value("#config") == "half a thought"
    page.get_by_label("Example").select_option("LSTM")
    click(page, manifest["key"][:12])
    shows(page, "#status", "from the cache")
    click(page, "Restore my text")
    assert page.input_value("#config") == "half a thought"
    page.go_back()
    assert (shown_manifest(page), page.input_value("#config")) == (manifest, json.dumps(matmul(3)))

    assert "secret" not in address
    page.evaluate("sessionStorage.clear()")  # as for somebody else
    page.reload()
    shows(page, "#problems", "needs a token. Ask whoever runs it")
    for token, advice in (("wrong", "does not accept this token. Check"), ("sécret…", "only printable ASCII")):
        sign_in(page, token)
        shows(page, "#cache-note", advice)
    sign_in(page)
    click(page, "Build")
    assert (shown_manifest(page), page.url) == (manifest, address)


def test_an_error_is_shown_at_its_place(page):
    build(page, '{"op": "matmul", "m": 1, "n": 1, "k": 1,\n "post_ops": [{"op": "relu"},\n {"op": "rleu"}]}')
    shows(page, "#problems", "line 3, column 3, post_ops[1].op")
    assert page.locator("mark").all_text_contents() == ['"op": "rleu"']

    build(page, '{"op": "matmul", "m": 1, "n": 1, "k": 1, "<img src=x>": 1}')
    shows(page, "#problems", "<img src=x>")
    assert page.locator("img").count() == 0

    for text, message in {
        '{"op": "matmul",\n "m" 1}': "line 2, column 6: expected a colon, found 1",
        '{"m": [1, 2,\n]}': "line 1, column 12: JSON allows no comma before ]",
        '{\n\n"const": True}': "line 3, column 10: JSON spells True as true",
        '{"m": None}': "line 1, column 7: JSON spells None as null",
        "{'m': 1}": "line 1, column 2: JSON strings take straight double quotes",
        '{"m": {}': "line 1, column 8: the text ends here; expected a comma or }",
        "": "line 1, column 1: the text ends here",
    }.items():
        page.get_by_label("Config").fill(text)
        page.get_by_label("Config").press("Control+Enter")
        assert page.inner_text("#problems").startswith(message)


def test_the_syntax_check_agrees_with_the_browsers_parser(page):
    disagreements = """async () => {
        const { mistake } = await import("./page/syntax.js");
        const words = ["{", "}", "[", "]", ":", ",", '"a"', "1 ", '"'];
        const parses = (text) => { try { return JSON.parse(text) !== undefined; } catch { return false; } };
        const valid = [...'{"a":[1,{},[]],"b\\\\"":{"c":-1e3}}'];
        const edited = valid.flatMap((_, at) => [0, 1].flatMap((cut) =>
            ["", ...words].map((word) => valid.toSpliced(at, cut, word).join(""))));
        return edited.filter((text) => parses(text) !== !mistake(text));
    }"""
    assert page.evaluate(disagreements) == []


def test_an_older_result_never_stands_beside_a_newer_error(page):
    build(page, matmul(3))
    shows(page, "#view", "vfmadd")
    held = []
    page.route("**/v1/kernels", lambda route: held.append(route), times=1)
    with page.expect_request("**/v1/kernels"):
        click(page, "Build")
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):  # so it cannot arrive late
        build(page, matmul(-1))
    shows(page, "#problems", "k: ")
    assert (page.inner_text("#status"), page.locator("#downloads").is_visible()) == ("", False)
    assert page.inner_text("#view").startswith("No kernel")


def test_a_tuned_kernel_keeps_its_schedule(page, service):
    config = {"op": "matmul", "m": 16, "n": 64, "k": 16}
    offer = service.http.post("/v1/tuning/candidates", json={"config": config, "target": "sse41", "cpu": "any"})
    default, tuned = offer.json()["candidates"][:2]
    service.post(config, schedule=tuned["schedule"])
    page.get_by_label("Search").fill(tuned["key"])
    click(page, tuned["key"][:12])
    shows(page, "#pinned", "tuned schedule")
    click(page, "Build")
    assert shown_manifest(page)["key"] == tuned["key"]
    page.evaluate("sessionStorage.removeItem('editor')")  # the address alone has it
    page.reload()
    assert shown_manifest(page)["key"] == tuned["key"]
    click(page, "Use the default")
    click(page, "Build")
    assert shown_manifest(page)["key"] == default["key"]


def test_a_service_that_is_down_or_hangs(page):
    page.clock.install()
    for answer in (lambda route: route.abort(), lambda route: route.fulfill(status=502, body="<html>")):
        page.route("**/v1/kernels", answer, times=1)
        build(page, matmul(3))
        shows(page, "#problems", "does not answer. Check that it runs")

    held = []
    page.route("**/v1/kernels", lambda route: held.append(route))
    click(page, "Build")
    for _ in range(3):  # a slow build is waited for while the service lives
        with page.expect_request_finished(lambda request: request.url.endswith("healthz")):
            page.clock.run_for(4000)
    assert page.inner_text("#view") == "Building…"
    page.route("**/healthz", lambda route: held.append(route))
    page.clock.run_for(8000)
    shows(page, "#problems", "does not answer")


def test_the_list_is_paged_and_searched_and_fits_a_phone(page, service):
    for channels in range(1, 23):
        assert service.post({"op": "shuffle", "shape": [1, channels], "groups": 1}).is_success
    page.set_viewport_size({"width": 320, "height": 700})
    page.get_by_label("Search").fill("shuffle")
    shows(page, "#range", "1–20 of 22")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    click(page, "Older")
    shows(page, "#range", "21–22 of 22")
    assert (page.locator("#kernels tr").count(), page.locator("#older").is_disabled()) == (2, True)
    page.get_by_label("Search").fill("shuffle shape=[1,7]")
    shows(page, "#range", "1–1 of 1")

    def after_a_change_of_key(route):
        route.fulfill(json=route.fetch().json() | {"kernels": [], "matches": 0, "count": 0, "unusable": 22})

    page.route("**/v1/kernels?*", after_a_change_of_key)
    page.get_by_label("Search").fill("")
    shows(page, "#cache-note", "22 entries from another signing key")
    shows(page, "#rate", "0 kernels")


def test_a_model_shows_its_steps_its_memory_and_its_kernels(page, service):
    page.get_by_label("Example").select_option("A graph: feed-forward block")
    typed = page.input_value("#config")
    config = json.loads(typed)
    config["nodes"][1]["name"] = "<img src=x>"
    config["nodes"] += [{"op": "Neg", "inputs": ["x"], "outputs": [f"unused{number}"]} for number in range(500)]
    manifest = service.post(config, "avx2").json()
    page.set_viewport_size({"width": 320, "height": 700})
    page.get_by_label("Search").fill("graph nodes=505")
    click(page, manifest["key"][:12])
    shows(page, "#view", "505 nodes in 3 steps")
    assert (page.input_value("#config"), page.url) == (typed, f"{service.url}/#key={manifest['key']}")
    assert page.locator("#steps summary").all_inner_texts() == ["LayerNormalization", "MatMul Relu", "MatMul Add"]
    page.locator("#steps summary").nth(1).click()
    shows(page, "#steps details div", "MatMul <img src=x>")
    assert (page.locator("img").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 320)

    narrow, wide = page.locator("#plan [data-kind]").all()
    assert wide.text_content() == "131 kB, from step 1 (matmul) to step 2"
    assert [float(box.get_attribute("height")) for box in (narrow, wide)] == pytest.approx([200, 800])
    wide.click()
    shows(page, "#steps .chosen", "MatMul Relu")

    page.locator("#steps a").first.click()
    shows(page, "#status", "a model's own nest kernel")
    shows(page, "#view", "vmov")
    assert not page.locator("#model").is_visible()
    page.go_back()
    page.reload()
    shows(page, "#view", "505 nodes in 3 steps")


def test_a_graph_with_no_code_says_what_it_needs(page):
    inputs = [{"name": "x", "shape": [2, 4]}, {"name": "axes", "dtype": "s64", "shape": [1]}]
    node = {"op": "ReduceSum", "inputs": ["x", "axes"], "outputs": ["y"]}
    build(page, {"op": "graph", "opset": 17, "inputs": inputs, "nodes": [node], "outputs": ["y"]})
    shows(page, "#view", re.compile(r"no code yet.*axes", re.DOTALL))
    assert not page.locator("#model").is_visible()


def test_the_api_browser_needs_no_cdn(page):
    page.get_by_role("link", name="HTTP API").click()
    shows(page, ".opblock", "/v1/tuning/candidates")
