"""Six networks go from a learner, on a GPU if there is one, to a CPU actor. See docs/recipes/share-weights.md."""

import multiprocessing

import torch

import tensorbroker as tb

NAMES = "encoder", "actor", "critic_1", "critic_2", "target_1", "target_2"
VERSIONS = 20


def make_networks(device):
    return {name: torch.nn.Linear(256, 256, device=device) for name in NAMES}


def act(weights, store):
    torch.set_num_threads(1)
    networks, subscriber, seen = make_networks("cpu"), weights.subscribe(), []
    while subscriber.version != VERSIONS:
        version = subscriber.load_into(networks, wait=True, timeout=60)
        whole = all((parameter == version).all() for net in networks.values() for parameter in net.parameters())
        seen.append((version, whole))
    store["seen"] = seen


def main():
    with tb.serve() as broker, tb.connect(broker.address) as client:
        weights, store = client.weights("agent"), client.store()
        actor = multiprocessing.Process(target=act, args=(weights, store))
        actor.start()  # before this process touches CUDA

        networks = make_networks("cuda" if torch.cuda.is_available() else "cpu")
        for version in range(1, VERSIONS + 1):
            for network in networks.values():  # in place of training: a mix of two versions would show
                for parameter in network.parameters():
                    torch.nn.init.constant_(parameter, version)
            weights.publish(networks)

        seen = store.wait("seen", timeout=60)
        actor.join()
        assert seen == sorted(seen) and all(whole for _, whole in seen)
        print(f"the actor loaded {len(seen)} of {VERSIONS} versions, each with all six networks of that version")


if __name__ == "__main__":
    main()
