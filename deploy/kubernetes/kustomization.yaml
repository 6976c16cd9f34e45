# Write the keys and the token into secrets/, name your images below, then: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorbroker
resources: [namespace.yaml, broker.yaml, learner.yaml, actors.yaml]

images:
  - { name: tensorbroker, newName: registry.example.com/tensorbroker, newTag: 0.2.0 }
  - { name: tensorbroker-worker, newName: registry.example.com/tensorbroker-worker, newTag: 0.2.0 }

configMapGenerator:
  - name: run
    literals: [AGENT=apex, ENV_ID=CartPole-v1, TENSORBROKER_NAMESPACE=cartpole]

secretGenerator:
  - { name: broker-keys, files: [secrets/broker.key, secrets/allowed/client.pub] }
  - { name: client-key, files: [secrets/client.key] }
  - { name: http-token, files: [secrets/token], options: { disableNameSuffixHash: true } }
