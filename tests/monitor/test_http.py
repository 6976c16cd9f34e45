"""The HTTP server: its routes, its guards, and clients that dawdle."""

import contextlib
import gc
import socket
import threading
from pathlib import Path

import psutil
import pytest

import tensorbroker as tb
from tensorbroker.monitor import http, routes
from tensorbroker.monitor.routes import Access, Sources
from tensorbroker.net.address import Address
from tests.helpers import PATIENCE, numbered, run_script, until
from tests.monitor.helpers import fetch

TOKEN = "s3cret-s3cret-s3cret"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
EMPTY = {"diagnosis": [], "broker": {"uptime": 0, "loop": {}}, "namespaces": {}}


@contextlib.contextmanager
def serving(token=None, stats=lambda query: {}, problems=()):
    sources = Sources(lambda query: EMPTY | stats(query), lambda: b"up 1\n", lambda: list(problems))
    with contextlib.closing(http.HttpServer(Address("127.0.0.1", 0), sources, token)) as server:
        server.start()
        yield server.address.url("http")


def dial(url, data=b""):
    connection = socket.create_connection(Address.parse(url, "http"), timeout=PATIENCE)
    connection.sendall(data)
    return connection


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_it_is_read_only():
    with serving() as url:
        assert {fetch(url, "/stats", method).status for method in ("POST", "PUT", "DELETE", "OPTIONS")} == {405}
        head = fetch(url, "/metrics", "HEAD")
    assert (head.status, head.headers["Content-Length"], head.body) == (200, "5", b"")


def test_paging_is_the_same_over_http_and_the_socket(connect, shared_broker, namespace):
    clients = []
    for n in range(3):
        clients.append(connect(name=f"c{n}"))
        clients[-1].stats()
    over_http = fetch(shared_broker.http, f"/stats?namespace={namespace}&offset=1&limit=1").json
    for stats in over_http, clients[0].stats(namespace=namespace, offset=1, limit=1):
        assert ([client["name"] for client in stats["clients"]], stats["paging"]["clients"]) == (["c1"], 3)
    with pytest.raises(tb.Invalid, match="limit must be an integer from 0 to 1,000, not 1001"):
        clients[0].stats(limit=1001)


@pytest.mark.parametrize(
    "query", ["limit=-1", "limit=1001", "offset=x", "offset=" + "9" * 5000, "limt=1", "sort=x", "search=" + "x" * 201]
)
def test_a_bad_query_is_told_why(query):
    with serving() as url:
        answer = fetch(url, f"/stats?{query}")
    assert answer.status == 400 and query.partition("=")[0] in answer.json["error"]


@pytest.mark.parametrize("data", [b"\r\n\r\n", b"\xff\x00 junk\r\n\r\n", b"GET /" + b"a" * 33_000])
def test_what_is_not_http_is_refused(data):
    with serving() as url, dial(url, data) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"
        assert fetch(url, "/stats").status == 200


def test_a_token_guards_the_figures():
    with serving(TOKEN) as url:
        for path in "/stats", "//stats", "/history", "/metrics", f"/stats?token={TOKEN}":
            for given in "", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", "Bearer \xe9":
                assert fetch(url, path, Authorization=given).status == 401
            assert fetch(url, path).headers["WWW-Authenticate"] == "Bearer"
        assert fetch(url, "/stats", **BEARER).status == 200
        assert fetch(url, "/metrics", Host="broker.example", **BEARER).body == b"up 1\n"


def test_a_probe_learns_the_status_and_no_more():
    with serving(TOKEN, problems=["the disk at /secret"]) as url:
        probe, owner = fetch(url, "/healthz", Host="pod.example"), fetch(url, "/healthz", **BEARER)
    with serving(problems=["the disk at /secret"]) as url:
        stranger = fetch(url, "/healthz", Host="rebound.example")
    assert (probe.status, probe.json) == (stranger.status, stranger.json) == (503, {"status": "failing"})
    assert owner.json["problems"] == ["the disk at /secret"]


def test_the_host_must_be_ours():
    ours = ["localhost:9000", "LOCALHOST", "127.0.0.1:1", "[::1]:5557", socket.gethostname()]
    others = ["rebound.example", "localhost.example:5557", "127.0.0.1.example", "broker", "[", ""]
    with serving() as url:
        assert {fetch(url, "/stats", Host=host).status for host in ours} == {200}
        assert {fetch(url, path, Host=host).status for host in others for path in ("/stats", "/metrics", "/")} == {403}
    exposed = Access(Address("0.0.0.0", 5557), None)
    assert exposed.accepts_host("broker:5557") and not exposed.accepts_host("rebound.example:5557")


def test_only_the_pages_own_files_are_served(tmp_path, monkeypatch):
    (tmp_path / "page/vendor").mkdir(parents=True)
    for name in "page/index.html", "page/vendor/chart.js", "outside.js":
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(routes, "_PAGE", tmp_path / "page")
    monkeypatch.setattr(routes, "_files", routes._files.__wrapped__)
    with serving(TOKEN) as url:
        index, script = fetch(url, "/"), fetch(url, "/vendor/chart.js")
        assert {fetch(url, path).status for path in ("/../outside.js", "/%2e%2e/outside.js", "/vendor")} == {404}
    assert index.body == b"page/index.html" and "default-src 'none'" in index.headers["Content-Security-Policy"]
    assert script.headers["Content-Type"] == "text/javascript; charset=utf-8"


def test_a_request_that_never_ends_is_dropped_however_it_trickles(monkeypatch):
    monkeypatch.setattr(http, "_DEADLINE", 0.1)
    with serving() as url, dial(url, b"GET /stats HTTP/1.1\r\n") as connection, pytest.raises(ConnectionError):
        until(lambda: connection.sendall(b"X: y\r\n"), timeout=20)


@pytest.mark.system
def test_clients_that_never_read_hold_up_no_one():
    with (
        serving(stats=lambda query: {"data": "x" * 100_000 * query.limit}) as url,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(3):
            deaf = stack.enter_context(dial(url, b"GET /stats HTTP/1.1\r\nHost: localhost\r\n\r\n"))
            assert deaf.recv(12) == b"HTTP/1.1 200"
        assert len(fetch(url, "/stats").json["data"]) == 10_000_000


def test_hundreds_of_requests_that_never_end_harm_nothing(client, shared_broker):
    process, url = psutil.Process(shared_broker.pid), shared_broker.http
    threads = process.num_threads()
    with contextlib.ExitStack() as stack:
        dawdlers = [stack.enter_context(dial(url, b"GET /stats HTTP/1.1\r\nHost: loc")) for _ in range(400)]
        assert [fetch(url, path).status for path in ("/healthz", "/stats", "/metrics")] == [200] * 3
        replay = client.replay("t", capacity=8)
        replay.insert(numbered(0, 3))
        assert len(replay) == 3
        assert process.num_threads() <= threads + 2
        assert len(process.net_connections()) < 300
        assert is_closed(dawdlers[0])


def test_health_needs_no_thread_that_waits_for_figures():
    release = threading.Event()
    with (
        serving(stats=lambda query: {"released": release.wait(PATIENCE)}) as url,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(release.set)
        for _ in range(5):
            stack.enter_context(dial(url, b"GET /stats HTTP/1.1\r\nHost: localhost\r\n\r\n"))
        assert fetch(url, "/healthz").status == 200


@pytest.mark.system
def test_a_stuck_loop_fails_the_health_check_until_it_turns_again():
    script = """
        import threading
        from tensorbroker.config import options
        from tensorbroker.server import broker, event_loop
        from tests.monitor.helpers import fetch
        from tests.helpers import in_thread, until

        def probe(url):
            try:
                until(lambda: fetch(url, "/healthz").status == 200)
                server._post(release.wait)
                print(*until(lambda: fetch(url, "/healthz").json.get("problems")), fetch(url, "/stats").status)
                release.set()
                until(lambda: fetch(url, "/healthz").status == fetch(url, "/stats").status == 200)
                print("recovered")
            finally:
                release.set()
                server.stop()

        event_loop._PATIENCE, release = 1, threading.Event()
        server = broker.Server(options.configure(bind="127.0.0.1:0", http="127.0.0.1:0", lease=1))
        server.run(lambda chosen: in_thread(probe, chosen.http.url("http")))
    """
    stuck, recovered = run_script(script, cwd=Path(__file__).parents[2]).stdout.splitlines()
    assert stuck.startswith("the loop has not turned for") and stuck.endswith("503") and recovered == "recovered"


def test_a_reply_too_large_for_one_write_arrives_whole_and_logs_nothing(caplog):
    with serving(stats=lambda query: {"data": "x" * 10_000_000}) as url:
        assert len(fetch(url, "/stats").json["data"]) == 10_000_000
    gc.collect()  # asyncio reports a task's exception as the task is freed.
    assert caplog.messages == []
