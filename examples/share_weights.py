"""A learner shares its weights with a forked and a spawned process. See docs/recipes/share-weights.md."""

import multiprocessing

import torch

import tensorbroker as tb

UPDATES, PUBLISH_EVERY = 50, 10


def make_policy():
    return torch.nn.Linear(4, 2)


def act(name, weights, store):
    torch.set_num_threads(1)
    policy, subscriber = make_policy(), weights.subscribe()
    while subscriber.version != UPDATES:
        subscriber.load_into(policy, wait=True, timeout=60)  # an actor with an environment to step leaves out `wait`
    store[name] = policy(torch.ones(4))


def main():
    torch.set_num_threads(1)
    with tb.serve() as broker, tb.connect(broker.address) as client:
        weights, store = client.weights("policy"), client.store()
        methods = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]
        actors = [multiprocessing.get_context(m).Process(target=act, args=(m, weights, store)) for m in methods]
        for actor in actors:
            actor.start()

        policy = make_policy()
        for update in range(1, UPDATES + 1):
            policy.zero_grad()
            policy(torch.randn(16, 4)).square().mean().backward()
            with torch.no_grad():
                for parameter in policy.parameters():
                    parameter -= 0.01 * parameter.grad
            if update % PUBLISH_EVERY == 0:
                weights.publish(policy, version=update)

        for method, actor in zip(methods, actors, strict=True):
            assert torch.equal(store.wait(method, timeout=60), policy(torch.ones(4)))
            actor.join()
            print(f"the actor started by {method} acts as version {UPDATES} does")


if __name__ == "__main__":
    main()
