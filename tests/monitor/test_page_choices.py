"""The live page, in real browsers: finding things, by pointer or keyboard, on a phone, and behind a proxy."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import tensorbroker as tb
from tests.helpers import in_thread, posix_only, until
from tests.monitor import pages
from tests.monitor.helpers import fetch
from tests.monitor.pages import expect, expect_state, fill, overflows

pytestmark = pytest.mark.system
browser, visit = pages.browser, pages.visit

SEEDS = [f"apex-PongNoFrameskip-v4-lr3e-4-seed{seed}" for seed in range(4)]
PHONE = {"width": 340, "height": 700}

CUT_NAMES = """() => [...document.querySelectorAll(".name")].filter((name) => {
    const [text, box] = [name.firstChild.getBoundingClientRect(), name.getBoundingClientRect()];
    return text.right > box.right + 1 || text.bottom > box.bottom + 1;
}).map((name) => name.textContent)"""

# A canvas lays the backgrounds behind a text over each other, and so turns any notation of a colour into bytes.
FAINT_TEXTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminanceUnder = (...colours) => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const linear = (byte) => (byte <= 10 ? byte / 3294.6 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const stylesOf = (element) => (element ? [...stylesOf(element.parentElement), getComputedStyle(element)] : []);
    return [...document.querySelectorAll("body *")].filter((element) => {
        if (!element.checkVisibility() || ![...element.childNodes].some((node) => node.data?.trim())) return false;
        const styles = stylesOf(element);
        const behind = luminanceUnder("white", ...styles.map((style) => style.backgroundColor));
        const ratio = luminanceUnder(styles.at(-1).color) / behind;
        return Math.max(ratio, 1 / ratio) < 4.5 || styles.some((style) => style.opacity < 1);
    }).map((element) => element.textContent);
}"""


@pytest.fixture
def seeds(broker, connect):
    """Four namespaces, whose tables hold 100, 101, 102 and 103 items."""
    clients = [connect(broker.address, namespace=name, name=name) for name in SEEDS]
    for seed, client in enumerate(clients):
        fill(client, count=100 + seed)
    return clients


def crash(broker, namespace):
    with contextlib.suppress(KeyError), tb.connect(broker.address, namespace=namespace) as client:
        client.store()["k"] = 1
        raise KeyError


def test_clients_are_searched_and_sorted_over_all_pages_and_the_address_keeps_the_choice(visit, broker, connect):
    for number in range(23):
        with connect(broker.address, namespace="run", name=f"actor-{number}") as client:
            client.store()["k"] = number
    fill(connect(broker.address, namespace="other", name="learner"))
    page = visit(broker.http)
    names = page.locator("td.who")
    page.get_by_label("Namespace").select_option("run")
    for label in "Left 23", "Name", "Next":
        button = page.get_by_role("button", name=label, exact=True)
        button.press("Enter")
        expect(button).to_be_focused()
    last = ["actor-20", "actor-21", "actor-22"]
    expect(names).to_have_text(last)
    expect(page.get_by_role("button", name="Next")).to_be_focused()
    page.reload()
    expect(names).to_have_text(last)
    page.get_by_role("button", name="Name", exact=True).click()
    expect(names.first).to_have_text("actor-22")
    page.get_by_label("Search").press_sequentially("OR-2")
    expect(names).to_have_text([*last[::-1], "actor-2"])
    page.evaluate("history.go(-2)")
    expect(names).to_have_text(last)
    expect(page.get_by_label("Search")).to_have_value("")
    page.evaluate("history.go(-4)")
    expect(names).to_have_text(["learner"])

    page = visit(broker.http, "?list=x&page=-3&sort=<&minutes=y")
    expect(page.locator("td.who")).to_have_text(["learner"])


def test_tiles_stay_under_the_pointer_and_the_focus(visit, broker, connect, seeds):
    page = visit(broker.http)
    tile = page.locator(".tile", has_text="seed1")
    tile.hover()
    place = tile.bounding_box()
    fill(connect(broker.address, namespace="a-newcomer"))
    crash(broker, SEEDS[3])
    seeds[0].reset()
    expect(page.locator(".tile.flagged")).to_contain_text("seed3")
    expect(page.locator(".tile").first).to_contain_text("It is gone")
    assert tile.bounding_box() == place

    tile.focus()
    page.mouse.move(0, 0)
    fill(connect(broker.address, namespace="a-second"))
    expect(page.locator(".tile")).to_have_count(6)
    page.keyboard.press("Enter")
    expect(page.locator(".amount")).to_have_text("101 of 2,000 items")
    expect(page.get_by_label("Namespace")).to_be_focused()
    page.evaluate("history.back()")
    expect(page.locator(".tile > strong")).to_have_text(["a-newcomer", "a-second", *SEEDS[1:]])

    tile.hover()
    place = tile.bounding_box()
    broker.close()
    expect(page.locator("#outage")).to_be_in_viewport()
    assert tile.bounding_box() == place


def test_a_narrowed_page_tells_of_a_wrong_name_and_of_problems_elsewhere(visit, broker, seeds):
    page = visit(broker.http, "?namespace=it's $(gone)")
    diagnosis = page.locator("#diagnosis")
    expect(diagnosis).to_contain_text(re.compile("Unknown namespace.*it's"))
    expect(page.locator(".welcome")).to_contain_text(r"--namespace 'it'\''s $(gone)'")
    page.get_by_label("Namespace").select_option(SEEDS[0])
    expect(diagnosis).to_contain_text("Nothing is wrong")
    crash(broker, SEEDS[2])
    expect(diagnosis).to_contain_text("Another namespace has a problem")
    expect(diagnosis).not_to_contain_text("Nothing is wrong")
    diagnosis.get_by_role("button", name=SEEDS[2]).click()
    expect(diagnosis).to_contain_text("KeyError")


def test_an_outage_never_puts_one_namespaces_figures_under_anothers_name(visit, broker, seeds):
    page = visit(broker.http, f"?namespace={SEEDS[0]}")
    expect(page.locator("figure", has_text="Items held")).to_contain_text("tables 100")
    broker.close()
    expect_state(page, "Broker gone")
    page.get_by_label("Namespace").select_option(SEEDS[3])
    expect(page.locator(".amount")).to_have_text("103 of 2,000 items")
    assert not re.search("seed0|tables 100|Nothing is wrong", page.inner_text("main").replace("\n".join(SEEDS), ""))


def test_a_phone_shows_whole_names_and_every_column_in_legible_colours(visit, broker, connect, seeds):
    written = "👩‍👩‍👧 👨🏽‍🔬 ❤️‍🔥 \U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f می‌خواهم"
    client = connect(broker.address, namespace=SEEDS[0], name=written)
    client.queue("q", capacity=1).put(0), client.weights("w").publish(0), client.store("zero\u200dwidth").update(k=1)
    in_thread(client.replay("cold", capacity=9, min_size=5).sample, 1)
    crash(broker, SEEDS[0])
    page = visit(broker.http)
    page.set_viewport_size(PHONE)
    expect(page.locator(".tile > strong")).to_have_text(SEEDS)
    assert page.locator("td.who").last.text_content() == written
    assert (page.evaluate(CUT_NAMES), page.evaluate(FAINT_TEXTS), overflows(page)) == ([], [], False)

    page.locator(".tile").first.click()
    expect(page.locator(".stores")).to_contain_text(r"zero\u200dwidth")
    page.get_by_role("button", name="Last heard").click()
    expect(page.locator("th").last).to_be_in_viewport()
    expect(page.locator("th").first).to_be_in_viewport()
    assert (page.evaluate(CUT_NAMES), page.evaluate(FAINT_TEXTS), overflows(page)) == ([], [], False)
    broker.close()
    expect_state(page, "Broker gone")
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(FAINT_TEXTS) == []


NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen {listen};
        location / {{ return 404; }}
        location /redirected/ {{ proxy_pass {broker}/; }}
        location /doubled {{ proxy_pass {broker}/; }}
        location /team/stripped {{ rewrite ^/team/stripped/?(.*) /$1 break; proxy_pass {broker}; }}
    }}
}}
"""


@contextlib.contextmanager
def nginx(address, broker):
    """Serves a broker under three prefixes, each in one of the usual ways. Root runs it as nobody."""
    if (program := shutil.which("nginx")) is None:
        pytest.skip("needs nginx on PATH")
    listen, user = address.removeprefix("tcp://"), "nobody" if os.geteuid() == 0 else None

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(ConnectionError):
            return fetch(listen, "/").status == 404

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(NGINX.format(listen=listen, broker=broker.http))
        if user:
            shutil.chown(folder, user)
        with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], user=user) as process:
            try:
                until(is_up)
                yield f"http://{listen}"
            finally:
                process.terminate()


@posix_only
def test_it_works_under_a_proxys_prefix_with_or_without_the_slash(visit, vacant_address, connect):
    token = "a-token-of-some-length"
    with tb.serve(http_token=token) as broker, nginx(vacant_address, broker) as proxy:
        fill(connect(broker.address, namespace="run"))
        for path in "redirected", "doubled", "team/stripped", "team/stripped/":
            page = visit(proxy, f"{path}?namespace=run#token={token}", complete=path.endswith("/"))
            expect(page.locator("figure", has_text="Items held")).to_contain_text("tables 1.23K")
            assert page.evaluate("location.href") == f"{proxy}/{path.rstrip('/')}/?namespace=run"
            if not path.endswith("/"):
                page.close()  # It would go on polling and drawing.
        page.evaluate("location = '/doubled/'")  # Another prefix may be another broker, which must not get the token.
        expect_state(page, "Locked")
        expect(page.get_by_role("alert")).to_be_hidden()
        for given, state in ("x" * 20_000, "Locked"), (token, "Live"):
            page.get_by_label("token").fill(given)
            page.keyboard.press("Enter")
            expect(page.locator("main" if state == "Live" else "#refusal")).to_be_visible()
        broker.close()
        expect(page.locator("#outage")).to_contain_text("HTTP status 502")
