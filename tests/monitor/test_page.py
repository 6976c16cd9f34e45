"""The live page, in real browsers: what it shows of a run, and when it must not say that all is well."""

import os
import re
import signal

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import in_thread, numbered, posix_only, run_script, start_script, until
from tests.monitor import pages
from tests.monitor.helpers import fetch
from tests.monitor.pages import expect, expect_state, fill, overflows

pytestmark = pytest.mark.system
browser, visit = pages.browser, pages.visit
# What such a test checks does not depend on the browser, and Firefox is slow.
in_one_browser = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


@pytest.fixture
def quick_broker():
    """It reports a misspelt name after 2 s."""
    with tb.serve(lease=6) as broker:
        yield broker


def test_it_follows_a_run_from_an_empty_broker(visit, quick_broker, connect):
    broker = quick_broker
    page = visit(broker.http)
    expect(page.locator("#flow")).to_contain_text("Nothing here yet")
    expect(page.locator("#diagnosis")).to_contain_text("Nothing is wrong")
    python, shell = page.locator(".welcome code").all_inner_texts()
    assert f"--connect {broker.address}" in shell
    exec(python, script := {})  # The lines that it offers must work.
    expect(page.locator(".resource")).to_contain_text("1 key")
    with script["client"] as first:
        first.reset()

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


def test_names_are_text(visit, quick_broker, connect):
    broker = quick_broker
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
    expect(page.locator("tbody .name").first).to_have_text(shown)
    expect(page.locator("td.why")).to_contain_text("closed")
    assert page.locator("main script, main img").count() == 0
    assert page.evaluate("window.ran") is None


@in_one_browser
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
        page.reload()
        expect(page.locator("#diagnosis")).to_contain_text(re.compile("Data lost.*restarted.*--data-dir"))
        expect(page.locator("#diagnosis")).not_to_contain_text("Nothing is wrong")
        page.get_by_role("button", name="Dismiss").click()
        expect(page.locator("#diagnosis")).to_contain_text("Nothing is wrong")


@in_one_browser
def test_a_page_opened_after_a_restart_tells_lost_data_from_restored(visit, vacant_address, connect, tmp_path):
    with tb.serve(bind=vacant_address, data_dir=tmp_path):
        client = connect(vacant_address)
        client.weights("policy").publish(0)
    with tb.serve(bind=vacant_address, data_dir=tmp_path) as broker:
        page = visit(http := broker.http)
        expect(page.locator(".resource")).to_contain_text(re.compile("published ?before the broker started"))
        expect(page.locator("#diagnosis")).to_contain_text("Nothing is wrong")
    with tb.serve(bind=vacant_address, http=http.removeprefix("http://")):
        expect(visit(http).locator("#diagnosis")).to_contain_text("Data lost")
        client.reset()  # The tab that saw the data must not raise the alarm again by itself.
        expect(page.locator("#diagnosis")).to_contain_text("Nothing is wrong now")


def test_a_page_opened_late_shows_what_went_wrong_and_the_pointer_gives_the_time(visit, connect):
    with tb.serve(lease=1.5) as broker:
        client = connect(broker.address)
        queue = client.queue("rollouts", capacity=8)
        waiting = in_thread(queue.pop)
        until(lambda: fetch(broker.http, "/history").json["findings"])  # Only the broker itself has looked.
        queue.put(1)
        waiting.result()
        page = visit(broker.http)
        expect(page.locator("#diagnosis")).to_contain_text(re.compile("Nothing is wrong now.*1 problem"))
        time = r"\d\d:\d\d:\d\d"
        expect(page.locator(".troubles")).to_contain_text(re.compile(f"{time} to {time}.*Learner starved.*rollouts"))
        page.locator(".u-over").first.hover(position={"x": 1, "y": 20})
        earliest = fetch(broker.http, "/history").json["moments"][0][0]
        shown = page.evaluate("time => new Date(1000 * time).toTimeString().slice(0, 8)", earliest)
        expect(page.locator("figure time")).to_have_text([shown] * 8)


@in_one_browser
def test_a_warm_up_shows_its_progress_and_a_quota_its_use(visit, connect, namespace):
    with tb.serve(quotas={namespace: "5MB"}, lease=300) as broker:  # A slow browser must not see a finding.
        replay = connect(broker.address).replay("experience", capacity=20_000, min_size=20_000)
        replay.insert(numbered(0, 250))
        waiting = in_thread(replay.sample, 1)
        page = visit(broker.http)
        diagnosis = page.locator("#diagnosis")
        expect(diagnosis).to_contain_text(re.compile(r"250 of min_size 20,000: the last insert was \d"))
        until(lambda: replay.insert(numbered(0, 1)) or re.search(r"ready in about \d", diagnosis.inner_text()))
        expect(page.locator(".usage")).to_contain_text("B of quota 5 MB")
        replay.insert(numbered(250, 20_000))
        waiting.result()
        expect(diagnosis).to_contain_text("Nothing is wrong")


@in_one_browser
def test_weights_say_what_deltas_have_saved_once_they_have(visit, broker, connect):
    weights, tensor = connect(broker.address, shm=False).weights("policy"), np.zeros(1 << 20, np.float32)
    weights.publish(tensor, delta=True)
    page = visit(broker.http)
    expect(page.locator(".amount")).to_have_text("version 1")
    assert "saved" not in page.inner_text(".resource")
    tensor[0] = 1
    weights.publish(tensor, delta=True)
    expect(page.locator(".resource")).to_contain_text(re.compile(r"saved by deltas4\.\d+ MB"))


@in_one_browser
def test_a_crash_is_shown_with_its_exception_and_each_client_with_its_key(visit, connect, tmp_path):
    run_script("import sys; from tensorbroker.cli import main; main(['keygen', sys.argv[1]])", tmp_path)
    with tb.serve(keys=tmp_path) as broker:
        page = visit(broker.http)
        expect(page.locator(".welcome")).to_contain_text('key="client.key"')
        with pytest.raises(KeyError), tb.connect(broker.address, key=tmp_path / "client.key") as client:
            client.store()["k"] = 1
            raise KeyError
        page.get_by_role("button", name="Left 1").click()
        expect(page.locator("td.why")).to_have_text("crashedKeyError")
        expect(page.get_by_role("cell", name="client", exact=True)).to_be_visible()


@posix_only
@in_one_browser
def test_a_frozen_broker_is_not_shown_as_live(visit, broker):
    page = visit(broker.http)
    expect_state(page, "Live")
    page.evaluate("(_, { timeout } = AbortSignal) => { AbortSignal.timeout = (ms) => timeout(ms / 5); }")
    os.kill(broker.pid, signal.SIGSTOP)
    try:
        expect(page.locator("#outage")).to_contain_text("silent for 5 s")
    finally:
        os.kill(broker.pid, signal.SIGCONT)
    expect_state(page, "Live")


@in_one_browser
def test_a_relay_shows_its_upstream_and_says_when_that_is_gone(visit, broker, connect):
    with tb.serve(upstream=broker.address) as relay, connect(relay.address) as client:
        fill(client)
        page = visit(relay.http)
        expect(page.locator("#diagnosis")).to_contain_text("This is a relay")
        expect(page.locator("#flow")).to_contain_text(re.compile(f"1 connected.*{re.escape(broker.address)}"))
        expect(page.locator("figure:visible h3")).to_contain_text(["Socket traffic"])
        assert not re.search(r"NaN|undefined|null|Items|went wrong", page.inner_text("body"))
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
        for wrong in "wröng ✗", "x" * 300_000:
            page.get_by_label("token").fill(wrong)
            page.keyboard.press("Enter")
            page.reload()
            expect(page.get_by_role("alert")).to_contain_text("refused")
            expect(page.locator("main")).to_be_hidden()
        page.get_by_label("token").fill(token)
        page.keyboard.press("Enter")
        expect_state(page, "Live")


def test_a_locked_page_goes_on_noticing_the_broker(visit, vacant_address):
    http = vacant_address.removeprefix("tcp://")
    with tb.serve(http=http, http_token="a-token-of-some-length") as broker:
        page = visit(broker.http, "#token=" + "x" * 40_000)
        expect_state(page, "Locked")
    expect_state(page, "Broker gone")
    with tb.serve(http=http):
        expect_state(page, "Live")


@in_one_browser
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


@in_one_browser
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


@in_one_browser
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
