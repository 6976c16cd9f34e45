"""A DEALER and a ROUTER in two Python processes, which pass 64 B there and back with nothing to encode or look up."""

import zmq

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import Loop, background


def echo(port: int) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    router.connect(f"tcp://127.0.0.1:{port}")
    while True:
        peer, message = router.recv(), router.recv()
        router.send(peer, zmq.SNDMORE)
        router.send(message)


def measure(workload: str, seconds: float) -> systems.Rates:
    message = bytes(w.CALL_BYTES)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0

        def call() -> None:
            dealer.send(message)
            dealer.recv()

        with background(echo, dealer.bind_to_random_port("tcp://127.0.0.1")):
            rate = Loop(call).warm(systems.WARM_CALLS).rate(seconds)
    return {"write": rate, "read": rate}


if __name__ == "__main__":
    systems.main(measure)
