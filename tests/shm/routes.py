"""Every way for an array to go to the broker and come back. Each takes a client, and returns that round trip."""


def through_pop(client):
    queue = client.queue("q", capacity=2)
    return lambda array: (queue.put(array), queue.pop())[1]


def through_batches(client):
    queue = client.queue("stacked", capacity=2)
    batches = queue.batches(1)
    return lambda array: (queue.put(array), next(batches))[1][0]


def through_the_store(client):
    store = client.store()
    return lambda array: (store.update(k=array), store["k"])[1]


def through_weights(client):
    weights = client.weights("w")
    subscriber = weights.subscribe()
    return lambda array: subscriber.latest(min_version=weights.publish(array)).data


def through_replay(client):
    replay = client.replay("r", capacity=1)
    return lambda array: (replay.insert(array[None]), replay.flush(), replay.sample(1))[2].data[0]


ROUTES = through_pop, through_batches, through_the_store, through_weights, through_replay
