"""The page at /, and /docs, in headless Chromium."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from kernelgen_client.fetching.protocol import MODEL_HEADER
from support import needs
from support.graphs import Net, branches, config_of, floats
from support.pages import (
    DESKTOP,
    PHONE,
    QUIET,
    build,
    click,
    edited,
    fill,
    fits,
    follow,
    has_focus,
    is_in_view,
    marked,
    paste,
    shown_manifest,
    shows,
    sign_in,
)
from support.services import Service, environment, matmul

TOKEN = {"Authorization": "Bearer secret"}
RUDE = "<img src=x>"
GRAPH_EXAMPLE = "Feed-forward block (a graph)"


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
    """A test fails if the page throws, breaks its content security policy, or asks another host for anything."""
    faults, own = [], (service.url, "data:", "blob:")

    def note(fault):
        faults.append(fault)

    def note_violation(message):
        if "Content Security Policy" in message.text:
            note(message.text)

    tab.on("pageerror", note)
    tab.on("console", note_violation)
    tab.route(lambda url: not url.startswith(own), lambda route: note(route.request.url) or route.abort())
    tab.set_viewport_size(DESKTOP)
    tab.goto(service.url)
    sign_in(tab)
    shows(tab, "#rate", "on disk")
    yield tab
    tab.remove_listener("pageerror", note)
    tab.remove_listener("console", note_violation)
    tab.evaluate("sessionStorage.clear()")
    tab.unroute_all(behavior="ignoreErrors")
    assert not faults


def as_a_stranger(page, address):
    page.evaluate("sessionStorage.clear()")
    page.goto("about:blank")
    page.goto(address)


def test_the_instructions_lead_from_an_onnx_file_to_a_result(page, service, tmp_path):
    shows(page, "#intro", "ONNX")
    shows(page, "#settings", service.public_key)
    assert "secret" not in page.content()
    net = Net()
    onnx.save(net.model(net.Neg(net.input("x", [3]))), tmp_path / "model.onnx")
    settings, command, program = (page.inner_text(each) for each in ("#settings", "#compile", "#run"))
    (tmp_path / "app.py").write_text(f"inputs = {{'x': [1.0, 2.0, 3.0]}}\n{program}\nprint(outputs[0])")
    script = "\n".join([settings.replace("your-token", "secret"), command, "python app.py"])
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = environment(PATH=path, KERNELGEN_CACHE_DIR=tmp_path / "cache", XDG_CONFIG_HOME=tmp_path / "config")
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.stdout.endswith("[-1. -2. -3.]\n"), done.stderr
    assert not (tmp_path / "config").exists()  # the service signs, so no key is made

    page.evaluate("dispatchEvent(new Event('focus'))")  # back from the terminal
    follow(page, "model.onnx", "#models")
    shows(page, "#title", "model.onnx")


def test_typing_building_viewing_and_reopening_a_kernel(page):
    page.get_by_label("Target").select_option("neon")
    typed = '{"op": "matmul",\n"m": 2, "n": 4, "k": 77}'
    click(page, "build a single kernel")
    page.keyboard.press("Control+A")
    page.keyboard.type(typed)
    assert edited(page).split() == typed.split()  # the editor indents
    for key in ("Tab", "Tab", "Enter"):  # past the target, to Build
        page.keyboard.press(key)
    shows(page, "#view", "fmla")
    shows(page, "#status", "built in")
    manifest = shown_manifest(page)
    click(page, "Schedule")
    assert json.loads(page.inner_text("#view")) == manifest["schedule"]

    page.get_by_label("Config").press("Control+Enter")
    shows(page, "#status", "from the cache")
    shows(page, "#rate", re.compile(r"hit rate \d+% of \d"))
    fill(page, "Config", "")
    assert page.locator("#outdated").is_visible()
    follow(page, manifest["key"][:12])
    shows(page, "#status", "from the cache")
    assert json.loads(edited(page)) == manifest["config"]
    assert has_focus(page, "#title")
    assert not page.locator("#outdated").is_visible()
    assert not page.locator("#pinned").is_visible()


def test_every_example_builds(page):
    for name in page.locator("#example option:not([hidden])").all_inner_texts():
        page.get_by_label("Example").select_option(name)
        with page.expect_response(lambda response: response.request.method == "POST") as answer:
            page.keyboard.press("Control+Enter")
        assert answer.value.ok, answer.value.text()
    shows(page, "#title", GRAPH_EXAMPLE)
    page.locator("#name").fill("mine é")
    page.keyboard.press("Enter")
    shows(page, "#title", f"mine é, {GRAPH_EXAMPLE}")


def test_undo_takes_back_an_example_whole(page):
    first = edited(page)
    page.get_by_label("Config").press("Control+Z")
    assert edited(page) == first
    fill(page, "Config", "half a thought")
    page.get_by_label("Example").select_option("LSTM")
    example = edited(page)
    page.keyboard.type("x")
    for key, text in (("Control+Z", example), ("Control+Z", "half a thought"), ("Control+Shift+Z", example)):
        page.keyboard.press(key)
        assert edited(page) == text
        assert page.locator("#back").is_visible() == (text == example)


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


def test_a_link_always_shows_its_build_and_typed_text_is_never_lost(page):
    page.get_by_label("Target").select_option("sse41")
    build(page, matmul(3))
    manifest, address = shown_manifest(page), page.url

    fill(page, "Config", "half a thought")
    page.reload()
    assert (shown_manifest(page), edited(page), page.url) == (manifest, "half a thought", address)
    page.get_by_label("Example").select_option("LSTM")
    assert shown_manifest(page) == manifest
    click(page, "Edit this build")
    assert edited(page) == json.dumps(matmul(3))
    click(page, "Restore my text")
    assert edited(page) == "half a thought"

    page.goto(address)  # the very address that the tab has
    page.locator("#outdated").wait_for(state="hidden")
    assert (shown_manifest(page), edited(page)) == (manifest, json.dumps(matmul(3)))
    follow(page, manifest["key"][:12])
    page.wait_for_url(lambda url: "config" in url and url != address)
    page.go_back()
    assert (shown_manifest(page), edited(page), page.url) == (manifest, json.dumps(matmul(3)), address)
    click(page, "Restore my text")
    assert edited(page) == "half a thought"


@pytest.mark.parametrize("by_key", [False, True])
def test_the_right_token_opens_the_link_that_asked_for_it_on_a_phone(page, service, by_key):
    build(page, matmul(3))
    manifest = shown_manifest(page)
    assert "secret" not in page.url
    page.set_viewport_size(PHONE)
    as_a_stranger(page, f"{service.url}/#key={manifest['key']}" if by_key else page.url)
    assert has_focus(page, "#token")
    for token, advice in (("", "needs a token. Ask"), ("wrong", "not accept this token"), ("é…", "printable ASCII")):
        sign_in(page, token)
        shows(page, "#token-problem", advice)
        assert is_in_view(page, "#token-problem") and is_in_view(page, "#token")
    sign_in(page)
    assert has_focus(page, "#title")
    assert shown_manifest(page) == manifest
    assert fits(page) and not page.locator("#token-problem").is_visible()


def test_an_error_is_shown_at_its_place(page):
    build(page, '{"op": "matmul", "m": 1, "n": 1, "k": 1,\n "post_ops": [{"op": "relu"},\n {"op": "rleu"}]}')
    click(page, "line 3, column 3, post_ops[1].op")
    assert marked(page) == ['"op": "rleu"']
    page.locator("#editor .wrong").wait_for()
    page.keyboard.type("!")
    assert (edited(page).endswith('{!"op": "rleu"}]}'), marked(page)) == (True, [])

    build(page, {"op": "matmul", "m": 1, "n": 1, "k": 1, RUDE: 1})
    shows(page, "#problems", RUDE)
    page.locator("#editor .ace_error").hover()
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
        build(page, text)
        assert page.text_content("#problems").startswith(message)


def test_only_the_nodes_at_fault_are_marked(page):
    net = Net()
    good = net.Neg(net.input("x", [3]))
    inner = branches(net, net.input("flag", [], bool), lambda side: side.Imagined(good), lambda side: side.Abs(good))
    config = config_of(net.model(net.Softmax(good, axis=4), inner))
    build(page, config)
    shows(page, "#problems", "2 nodes cannot be built")
    assert [json.loads(text)["op"] for text in marked(page)] == ["Imagined", "Softmax"]

    config["nodes"] = config["nodes"][:1]
    build(page, config)
    shows(page, "#problems", "nothing defines")
    assert marked(page) == ['"nodes"']


def test_the_syntax_check_agrees_with_the_browsers_parser(page):
    disagreements = """async () => {
        const { mistake } = await import("./static/syntax.js");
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
    assert page.inner_text("#view").startswith("Nothing was built")


def test_a_tuned_kernel_keeps_its_schedule(page, service):
    config = {"op": "matmul", "m": 16, "n": 64, "k": 16}
    offer = service.http.post("/v1/tuning/candidates", json={"config": config, "target": "sse41", "cpu": "any"})
    default, tuned = offer.json()["candidates"][:2]
    service.post(config, schedule=tuned["schedule"])
    fill(page, "Search", tuned["key"][:6])
    follow(page, tuned["key"][:12])
    page.locator("#pinned").wait_for()
    click(page, "Build")
    assert shown_manifest(page)["key"] == tuned["key"]
    page.evaluate("sessionStorage.removeItem('editor')")  # the address alone has it
    page.reload()
    assert shown_manifest(page)["key"] == tuned["key"]
    click(page, "Use the default")
    click(page, "Build")
    assert shown_manifest(page)["key"] == default["key"]


def test_the_list_is_paged_and_searched_and_fits_a_phone(page, service):
    for channels in range(1, 13):
        assert service.post({"op": "shuffle", "shape": [1, channels], "groups": 1}).is_success
    page.set_viewport_size(PHONE)
    fill(page, "Search", "shuffle")
    shows(page, "#kernels .range", "1–10 of 12")
    assert fits(page)
    click(page, "Older", "#kernels")
    shows(page, "#kernels .range", "11–12 of 12")
    assert (page.locator("#kernels tbody tr").count(), page.locator("#kernels .older").is_disabled()) == (2, True)
    page.locator("#kernels a:focus").wait_for()
    fill(page, "Search", "shuffle shape=[1,1] sse41")
    shows(page, "#kernels .range", "1–1 of 1")

    def after_a_change_of_key(route):
        route.fulfill(json=route.fetch().json() | {"kernels": [], "matches": 0, "count": 0, "unusable": 22})

    page.route("**/v1/kernels?*", after_a_change_of_key)
    fill(page, "Search", "")
    shows(page, "#cache-note", "22 entries from another signing key")
    shows(page, "#kernels .range", "None yet")


def test_a_model_has_a_name_steps_memory_and_kernels_that_link_back(page, service):
    page.get_by_label("Example").select_option(GRAPH_EXAMPLE)
    typed = edited(page)
    config = json.loads(typed) | {"winograd": False}
    config["nodes"][1]["name"] = RUDE
    config["nodes"] += [{"op": "Neg", "inputs": ["x"], "outputs": [f"unused{number}"]} for number in range(500)]
    manifest = service.post(config, "avx2", {MODEL_HEADER: RUDE}).json()
    page.set_viewport_size(PHONE)
    fill(page, "Search", "<img")
    shows(page, "#models tbody tr", re.compile(f"{RUDE}avx2winograd=false505"))
    page.locator("#models a").press("Enter")
    shows(page, "#title", RUDE)
    shows(page, "#facts", "Targetavx2Optionswinograd=false")
    shows(page, "#view", "505 nodes in 3 steps")
    assert has_focus(page, "#title")
    assert (edited(page), page.url) == (typed, f"{service.url}/#key={manifest['key']}")
    assert page.locator("#steps summary").all_inner_texts() == ["LayerNormalization", "MatMul Relu", "MatMul Add"]
    page.locator("#steps summary").nth(1).click()
    shows(page, "#steps details div", f"MatMul {RUDE}")
    assert page.locator("img").count() == 0 and fits(page)

    narrow, wide = page.locator("#plan [data-kind]").all()
    assert wide.text_content() == "131 kB, from step 1 (matmul) to step 2"
    assert [float(box.get_attribute("height")) for box in (narrow, wide)] == pytest.approx([200, 800])
    wide.click()
    shows(page, "#steps .chosen", "MatMul Relu")
    assert has_focus(page, "#steps .chosen a")

    page.locator("#steps a").first.click()
    shows(page, "#title", "nest kernel")
    shows(page, "#view", "vmov")
    assert has_focus(page, "#title") and not page.locator("#model").is_visible()
    follow(page, RUDE, "#facts")
    shows(page, "#view", "505 nodes in 3 steps")
    follow(page, "← All models and kernels", "#result")
    assert has_focus(page, "#models a")


def test_an_if_shows_its_nodes_and_its_memory(page, service):
    net = Net()
    x = net.input("x", [4, 16])
    sides = (lambda side: side.Neg(side.Softmax(x)), lambda side: side.Identity(x))
    manifest = service.post(config_of(net.model(branches(net, net.input("flag", [], bool), *sides)))).json()
    page.goto(f"{service.url}/#key={manifest['key']}")
    shows(page, "#view", re.compile(r"4 nodes in.*1\sSoftmax"))
    shows(page, "#steps summary", "Softmax Neg in If #0 then_branch")
    shows(page, "#plan .growing", "256 B")

    # As the last release stored it
    del manifest["model"]["memory"]["growing"], manifest["model"]["remarks"]
    manifest["model"]["steps"] = [{"kind": "copy", "kernel": 0, "nodes": nodes} for nodes in ([0], [-1], [-1, 0])]
    page.route(f"**/v1/kernels/{manifest['key']}", lambda route: route.fulfill(json=manifest))
    page.goto(f"{service.url}/#key={manifest['key']}")
    shows(page, "#view", "in 3 steps")
    assert page.locator("#steps td:last-child").all_inner_texts() == ["If", "–", "If"]


def test_a_models_link_keeps_every_digit(page, service):
    net = Net()
    sliced = net.Slice(net.input("x", [8]), [-1], [-(2**63) + 1], [0], [-1])
    config = config_of(net.model(net.Mul(net.LeakyRelu(sliced, alpha=2.0), np.float32(-0.0))))
    manifest = service.post(config).json()
    page.goto(f"{service.url}/#key={manifest['key']}")
    page.wait_for_url(re.compile("config="))
    assert "-9223372036854775807" in edited(page)
    page.reload()
    assert shown_manifest(page) | {"cached": False} == manifest


def test_what_is_no_model_is_not_listed_as_one_and_says_what_it_is(page, service):
    net = Net()
    config = config_of(net.model(net.MatMul(net.input("layer", [2, 4]), floats(4, 5))))
    model, loader = (service.post(config, target).json()["key"] for target in ("neon", "neon@sse41"))
    net = Net()
    needy = config_of(net.model(net.ReduceSum(net.input("layer", [2, 4]), net.input("axes", [1], np.int64))))
    incomplete = service.post(needy).json()["key"]
    fill(page, "Search", "inputs=layer")
    shows(page, "#models .range", "1–1 of 1")
    shows(page, "#kernels .range", "1–1 of 1")
    follow(page, loader[:12])
    shows(page, "#view", "packs a model's weights for neon")
    shows(page, "#facts", f"Used byUnnamed {model[:12]} for neon")

    for key, text in ((incomplete, re.compile("no code yet.*axes")), (model[:20], "no code with this key")):
        page.goto(f"{service.url}/#key={key}")
        shows(page, "#view", text)
        assert has_focus(page, "#title") and not page.locator("#model").is_visible()


def test_a_service_that_is_down_or_hangs(page):
    paste(page, matmul(3))
    page.clock.install()
    for answer in (lambda route: route.abort(), lambda route: route.fulfill(status=502, body="<html>")):
        page.route("**/v1/kernels", answer, times=1)
        click(page, "Build")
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


def test_the_policy_is_strict_and_no_file_outlasts_an_upgrade(service):
    policy = service.http.get("/").headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'self';") and "unsafe" not in policy
    for path in ("/", "/static/app.js", "/static/ace/ace.js"):
        assert service.http.get(path).headers["Cache-Control"] == "no-cache"


def test_the_api_browser_needs_no_cdn(page):
    page.get_by_role("link", name="HTTP API").click()
    shows(page, ".opblock", "/v1/tuning/candidates")
