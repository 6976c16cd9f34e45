"""`tb.serve`: a broker that lives and dies with its parent."""

import os
import signal

import psutil
import pytest

import tensorbroker as tb
from tests.helpers import posix_only, start_script, until


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_listens_on_loopback_only_and_is_gone_after_the_block(capfd):
    with tb.serve() as broker, tb.connect(broker.address) as client:
        process = psutil.Process(broker.pid)
        listening = [socket.laddr for socket in process.net_connections() if socket.status == psutil.CONN_LISTEN]
        assert {address.ip for address in listening} == {"127.0.0.1"}
        assert {broker.address, broker.http} <= {
            f"{scheme}://127.0.0.1:{address.port}" for address in listening for scheme in ("tcp", "http")
        }
        assert client.stats()["broker"]["pid"] == broker.pid
    assert not process.is_running()
    broker.close()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("option", ["bind", "http"])
def test_a_port_in_use_is_one_line_and_leaves_no_child(shared_broker, option, capfd):
    taken, children = shared_broker.address.removeprefix("tcp://"), psutil.Process().children()
    with pytest.raises(tb.Error, match=rf"^cannot listen on \w+://{taken}: .*$"):
        tb.serve(**{option: taken})
    assert set(psutil.Process().children()) <= set(children)
    assert capfd.readouterr().err == ""


def test_a_bad_option_is_raised_in_the_parent():
    with pytest.raises(tb.Invalid, match=r"max_memory.*'plenty'"):
        tb.serve(max_memory="plenty")


@posix_only
def test_it_ignores_its_parents_ctrl_c_and_dies_with_it_though_a_forked_child_lives_on():
    script = """
        import os, signal, sys, tensorbroker as tb
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        broker = tb.serve()
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        os.killpg(0, signal.SIGINT)
        print(tb.connect(broker.address).stats()["broker"]["pid"])
        sys.stdin.read()
    """
    with start_script(script, start_new_session=True) as parent:
        broker = psutil.Process(int(parent.stdout.readline()))
        assert os.getpgid(broker.pid) != parent.pid
        parent.send_signal(signal.SIGKILL)
        until(lambda: is_gone(broker))


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's mappings")
def test_the_broker_serves_tensors_without_importing_torch(shared_broker, client):
    torch = pytest.importorskip("torch")
    replay = client.replay("t", capacity=1)
    replay.insert(torch.ones(1, dtype=torch.bfloat16))
    client.weights("w").publish(replay.sample(1).data)
    mapped = " ".join(mapping.path for mapping in psutil.Process(shared_broker.pid).memory_maps())
    assert "numpy" in mapped
    assert "libtorch" not in mapped
