"""These programs act on a client's whole namespace, or read the broker's figures."""


def reset(client):
    client.reset()


def finish(client):
    client.finish()


def figures(client, namespace, kind, name):
    return client.stats(namespace=namespace)["namespaces"][namespace][kind][name]


def transports(client, namespace):
    return [entry["transport"] for entry in client.stats(namespace=namespace)["clients"]]
