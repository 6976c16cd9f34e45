"""What a namespace with a quota shares with the others, beyond the bytes themselves."""

import numpy as np

from tensorbroker.core.queue.queue import Queue
from tensorbroker.wire import multipart
from tensorbroker.wire.codec import Flat
from tests.monitor.run import Run


def test_a_put_that_waits_for_its_quota_is_not_retried_for_what_others_free(monkeypatch):
    run = Run(quotas={"n": 2000})
    ours, other = run.join(), run.join(namespace="other")
    run.create(ours, "queue", capacity=9), run.create(other, "queue", capacity=1, on_full="drop_oldest")
    while not ours.open:
        run.put(ours)
    tried, on_put = [], Queue.on_put
    monkeypatch.setattr(
        Queue, "on_put", lambda queue, *args: tried.append(queue.namespace.name) or on_put(queue, *args)
    )
    run.put(other), run.put(other)
    assert tried == ["other", "other"]


def test_uploads_count_until_they_end_though_their_store_holds_nothing_yet():
    def upload(session):
        request = session.parse({"op": "store.set", "id": 1, "name": "s", "keys": ["k"]}, limits, run.now)
        request.reassembler = multipart.Reassembler([[layout, 6_000_000, None]], limits, None)
        request.size, request.values = 6_000_000, None
        run.engine.submit(request, run.now)
        return session.replies.get(1)

    run = Run(quotas={"n": 10_000_000})
    limits, first = run.engine.context.limits, run.join()
    layout = Flat(np.zeros(6_000_000, np.uint8), limits).data
    assert upload(first) is None
    assert run.stats()["namespaces"]["n"]["bytes"] == 6_000_000
    assert "4,000,000 are left of the quota" in upload(run.join()).result["message"]
    run.sessions.detach(first, run.now)
    assert (run.stats()["namespaces"], run.engine.context.budget.used) == ({}, 0)
