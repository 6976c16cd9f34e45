"""The live page, in Chromium."""

import os
import re
import shutil
import signal

import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, in_thread, numbered, posix_only, start_script

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

pytestmark = pytest.mark.system

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=OFFLINE, chromium_sandbox=not is_root)


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if a script does, if the CSP refuses anything, or if the page asks another host."""
    problems = []
    with browser.new_context(reduced_motion="reduce") as context:

        def visit(origin, rest=""):
            page = context.new_page()
            page.on("pageerror", problems.append)
            page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
            page.on("request", lambda request: request.url.startswith(f"{origin}/") or problems.append(request.url))
            page.on("response", lambda response: response.status == 404 and problems.append(response.url))
            page.goto(f"{origin}/{rest}")
            return page

        yield visit
    assert problems == []


def fill(client, name="experience"):
    replay = client.replay(name, capacity=2000)
    replay.insert(numbered(0, 1234))
    replay.sample(100)


def expect_state(page, state):
    expect(page.get_by_role("status")).to_have_text(state)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_it_follows_a_run_from_an_empty_broker(visit, broker, connect):
    page = visit(broker.http)
    expect(page.locator("#flow")).to_contain_text("Nothing here yet")
    expect(page.locator("#diagnosis")).to_contain_text("Nothing is wrong")

    client = connect(broker.address)
    fill(client)
    client.queue("rollouts", capacity=8).put(1)
    client.weights("policy").publish(0, version=7)
    client.store("board")["k"] = 1
    expect(page.locator(".resource h3")).to_have_text(["experience", "rollouts", "policy", "board"])
    expect(page.locator(".amount")).to_have_text(["1,234 of 2,000 items", "1 of 8 items", "version 7", "1 key"])
    expect(page.locator(".limits")).to_contain_text("4 of 10,000")
    expect(page.locator("figure", has_text="Items held")).to_contain_text("tables 1.23K")
    assert page.locator("figure:visible canvas").count() == 8
    assert not re.search(r"NaN|undefined|null|\[object", page.inner_text("body"))

    in_thread(client.replay("experiense").sample, 1)
    expect(page.locator("#diagnosis")).to_contain_text(re.compile("experiense.*experience"))
    expect(page.locator(".flagged", has_text="experiense")).to_contain_text("not created")
    expect(page).to_have_title(re.compile(r"\d problem"))


def test_names_are_text(visit, broker, connect):
    name = "<script>window.ran=1</script><img src=x onerror='window.ran=1'>\"&amp;[/bold]\n\x1b[2J\u202e"
    shown = name.replace("\n", r"\n").replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    connect(broker.address, namespace="__proto__").store("constructor")["k"] = 1
    with connect(broker.address, namespace=name, name=name) as leaver:
        fill(leaver, name)
    client = connect(broker.address, namespace=name, name=name)
    client.weights(name).publish(0)
    in_thread(client.queue(name).pop)

    page = visit(broker.http)
    expect(page.locator("#diagnosis")).to_contain_text("<script>window.ran=1</script>")
    expect(page.locator(".namespace", has_text="__proto__")).to_contain_text("constructor")
    page.get_by_label("Namespace").select_option(label=shown)
    expect(page.locator(".resource h3")).to_have_text([shown] * 3)
    expect(page.locator("td.who")).to_have_text([shown])
    page.get_by_role("button", name="Left 1").click()
    expect(page.locator("tbody tr")).to_contain_text([f"{shown}{shown}"])
    expect(page.locator("td.why")).to_contain_text("closed")
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("window.ran") is None


def test_it_says_when_the_broker_is_gone_and_recovers(visit, vacant_address, connect):
    http = vacant_address.removeprefix("tcp://")
    with tb.serve(http=http) as broker:
        with connect(broker.address) as client:
            fill(client)
        page = visit(broker.http)
        expect_state(page, "Live")
    expect_state(page, "Broker gone")
    expect(page.locator("#outage")).to_contain_text("does not answer")
    expect(page.locator("#flow")).to_contain_text("experience")
    with tb.serve(http=http) as broker:
        expect(page.locator("#about")).to_contain_text(f"pid {broker.pid}")
        expect_state(page, "Live")
        expect(page.locator("#outage")).to_be_hidden()
        expect(page.locator("#flow")).to_contain_text("Nothing here yet")


@posix_only
def test_a_frozen_broker_is_not_shown_as_live(visit, broker):
    page = visit(broker.http)
    expect_state(page, "Live")
    os.kill(broker.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#outage")).to_contain_text("silent for 5 s")
    finally:
        os.kill(broker.pid, signal.SIGCONT)
    expect_state(page, "Live")


def test_a_relay_shows_its_upstream_and_says_when_that_is_gone(visit, broker, connect):
    with tb.serve(upstream=broker.address) as relay, connect(relay.address) as client:
        fill(client)
        page = visit(relay.http)
        expect(page.locator("#diagnosis")).to_contain_text("This is a relay")
        expect(page.locator("#flow")).to_contain_text(re.compile(f"1 connected.*{re.escape(broker.address)}"))
        expect(page.locator("figure:visible h3")).to_contain_text(["Socket traffic"])
        assert not re.search(r"NaN|undefined|null|Items", page.inner_text("body"))
        broker.close()
        expect(page.locator("#diagnosis")).to_contain_text("cannot reach")
        expect_state(page, "Live")


def test_the_token_comes_from_the_address_or_a_form(visit):
    token = "a+token/of=some&length"
    with tb.serve(http_token=token) as broker:
        page = visit(broker.http, f"#token={token}")
        expect_state(page, "Live")
        assert page.url == f"{broker.http}/"
        page.reload()
        expect_state(page, "Live")

        page = visit(broker.http)
        page.get_by_label("token").fill("wröng ✗")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("token").fill(token)
        page.keyboard.press("Enter")
        expect_state(page, "Live")


def test_clients_come_in_pages_and_those_that_left_say_why(visit, broker, connect):
    clients = []
    for number in range(22):
        clients.append(connect(broker.address, name=f"actor-{number}"))
        clients[-1].store()["k"] = number
    page = visit(broker.http)
    expect(page.locator(".pager")).to_contain_text(re.compile("1.20 of 22"))
    page.get_by_role("button", name="Next").click()
    expect(page.locator("td.who")).to_have_text(["actor-20", "actor-21"])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    for client in clients[:2]:
        client.close()
    expect(page.locator("td.who")).to_have_count(20)  # the page that it was on is no more

    script = """
        import sys, tensorbroker as tb
        client = tb.connect(sys.argv[1], name="killed")
        client.store()["k"] = 1
        print("ready")
        sys.stdin.read()
    """
    with start_script(script, broker.address) as process:
        process.stdout.readline()
    page.get_by_role("button", name="Left 3").click()
    expect(page.locator("td.why .tag")).to_have_text([re.compile("disconnected|silent"), "closed", "closed"])


def test_many_namespaces_and_tables_fold_and_fit_a_narrow_window(visit, broker, connect):
    for number in range(15):
        client = connect(broker.address, namespace=f"run-{number}-" + "x" * 200, name="n" * 200)
        fill(client)
    for number in range(9):
        fill(client, f"table-{number}-" + "x" * 200)
    client.weights("policy").publish(0)
    page = visit(broker.http)
    page.set_viewport_size({"width": 340, "height": 700})
    expect(page.locator(".tile")).to_have_count(12)
    assert not overflows(page)
    page.get_by_role("button", name="Show 3 more").click()
    page.locator(".tile", has_text="run-14-").click()
    expect(page.locator(".resource .tag")).to_have_text(["table"] * 4 + ["weights"])
    page.reload()
    page.get_by_role("button", name="Show 6 more").click()
    expect(page.locator(".resource")).to_have_count(11)
    expect(page.locator("td.who")).to_have_count(1)
    assert not overflows(page)


def test_it_follows_the_theme_and_keeps_a_selection_across_ticks(visit, broker, connect):
    client = connect(broker.address)
    fill(client)
    page = visit(broker.http)
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 249)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 18, 25)")
    page.locator(".resource h3").select_text()
    fill(client)
    expect(page.locator(".amount")).to_have_text("2,000 of 2,000 items")
    assert page.evaluate("getSelection().toString()") == "experience"
