"""Each way in which a tree reaches the broker and comes back."""


def put(client, tree):
    queue = client.queue("q", capacity=8)
    queue.put(tree)
    return queue.pop()


def put_again_and_again(client, tree):
    """A small tree that repeats travels as a row of its form."""
    queue = client.queue("q", capacity=8)
    for _ in range(3):
        queue.put(tree, wait=False)
    with queue.batches(3, collate="list") as batches:
        return next(batches)[-1]


def store(client, tree):
    client.store().set_many({"first": tree, "second": tree})
    return client.store()["second"]


def publish(client, tree):
    client.weights("w").publish({"other": (1,), "wanted": tree})
    return client.weights("w").subscribe(only="wanted").latest().data["wanted"]


def meta(client, tree):
    client.weights("w").publish({}, meta=tree)
    return client.weights("w").subscribe().latest().meta


def insert(replay, batch):
    replay.insert(batch)


def extend(replay, batch):
    replay.stream().extend(batch)


VALUE_ROUTES = put, put_again_and_again, store, publish, meta
TABLE_ROUTES = insert, extend
