"""The manifests, before a real API server, and with each pod run in stand-ins for its containers."""

import base64
import re
import secrets
import shutil

import pytest
import yaml

from tensorbroker.server.auth import Keyring
from tests.deploy.containers import Process
from tests.deploy.helpers import DEPLOY, command_line, needs, run
from tests.workers.commands import CORRIDOR, result

pytestmark = [pytest.mark.system, pytest.mark.timeout(400), needs("kubectl")]


@pytest.fixture
def folder(tmp_path):
    """A copy of the manifests, with the secrets that the user is to write."""
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes", ignore=shutil.ignore_patterns("secrets"))
    Keyring(folder / "secrets").create()
    (folder / "secrets" / "token").write_text(secrets.token_hex() + "\n")
    return folder


class Cluster:
    def __init__(self, site, folder):
        self._site = site
        manifests = yaml.safe_load_all(site.host().run("kubectl", "kustomize", folder))
        self.objects = {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}

    def pod(self, kind, name):
        return self.objects[kind, name]["spec"]["template"]

    def start(self, kind, name, host):
        """Starts one pod of a workload, and returns its containers, but for the sidecars."""
        pod, claims = self.pod(kind, name)["spec"], self.objects[kind, name]["spec"].get("volumeClaimTemplates", [])
        volumes = {volume["name"]: self._volume(volume) for volume in pod["volumes"]}
        volumes |= {claim["metadata"]["name"]: self._site.volume() for claim in claims}
        for sidecar in pod.get("initContainers", []):
            self._start(sidecar, volumes, host)
        return [self._start(container, volumes, host) for container in pod["containers"]]

    def _start(self, container, volumes, host):
        variables = {}
        for source in container.get("envFrom", []):
            variables |= self.objects["ConfigMap", source["configMapRef"]["name"]]["data"]
        variables |= {variable["name"]: variable["value"] for variable in container.get("env", [])}
        stage = "worker" if "-worker:" in container["image"] else "broker"
        command = command_line(stage, container.get("command"), container.get("args"))
        command = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in command]
        mounts = {
            each["mountPath"]: (volumes[each["name"]], each.get("readOnly")) for each in container["volumeMounts"]
        }
        return self._site.start(host, command, variables, mounts)

    def _volume(self, volume):
        folder = self._site.volume(volume.get("persistentVolumeClaim", {}).get("claimName"))
        if secret := volume.get("secret"):
            data = self.objects["Secret", secret["secretName"]]["data"]
            for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).parent.mkdir(exist_ok=True)
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        return folder


@needs("bwrap")
def test_the_pods_train_an_agent_and_a_new_learner_resumes(site, folder):
    settings = folder / "kustomization.yaml"
    settings.write_text(settings.read_text().replace("ENV_ID=CartPole-v1", f"'ENV_ID={CORRIDOR}'"))
    cluster, hub = Cluster(site, folder), site.host("broker")

    pod, service = cluster.pod("StatefulSet", "broker"), cluster.objects["Service", "broker"]["spec"]
    (container,) = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    assert {port["name"]: port["port"] for port in service["ports"]} == ports

    (broker,) = cluster.start("StatefulSet", "broker", hub)

    def probe(kind):
        request = container[kind]["httpGet"]
        return site.get(f"{hub.ip}:{ports[request['port']]}", request["path"])[0]

    assert broker.wait_until(lambda: probe("startupProbe")) == probe("livenessProbe") == 200

    def clients():
        token = (folder / "secrets" / "token").read_text().strip()
        return [each for each in site.json(f"{hub.ip}:{ports['http']}", "/stats", token)["clients"] if each["waiting"]]

    actors = cluster.start("Job", "actors", site.host())
    actors[0].wait_until(lambda: len(clients()) == len(actors))
    assert all(client["relay"] for client in clients())
    for worker in *cluster.start("Job", "learner", site.host()), *actors:
        worker.succeeds()
    assert result(site.volume("runs") / "cartpole")["stopped"] == "target"

    (site.volume("runs") / "cartpole" / "resume.npz").write_text("damaged, which only a resuming learner minds")
    (learner,) = cluster.start("Job", "learner", site.host())
    learner.expect("resume.npz")


@needs("kube-apiserver", "etcd", "openssl")
def test_an_api_server_admits_them_as_restricted_pods(network, folder, tmp_path):
    host, token, key = network.host(), secrets.token_hex(), tmp_path / "accounts.key"
    (tmp_path / "tokens").write_text(f"{token},admin,1\n")
    run("openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1", "-out", key)
    Process(host, tmp_path / "etcd.log", "etcd", "--data-dir", tmp_path / "etcd")
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "advertise-address": host.ip,
        "bind-address": "127.0.0.1",
        "cert-dir": tmp_path,
        "token-auth-file": tmp_path / "tokens",
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.1.0.0/24",
    }
    server = Process(host, tmp_path / "api.log", "kube-apiserver", *(f"--{flag}={flags[flag]}" for flag in flags))

    def kubectl(*arguments):
        where = "--server=https://127.0.0.1:6443", f"--certificate-authority={tmp_path / 'apiserver.crt'}"
        own = f"--token={token}", "--kubeconfig=/dev/null", f"--cache-dir={tmp_path / 'cache'}"
        try:
            return host.run("kubectl", *where, *own, "--warnings-as-errors", *arguments)
        except RuntimeError as error:
            return f"failed: {error}"

    server.expect("Serving securely")
    server.wait_until(lambda: kubectl("get", "--raw=/readyz") == "ok")
    applied = kubectl("apply", "--validate=strict", "--kustomize", folder)
    assert "job.batch/actors created" in applied
    assert "failed" not in applied

    broker = folder / "broker.yaml"
    broker.write_text(broker.read_text().replace("runAsNonRoot: true", "runAsNonRoot: false"))
    assert "would violate PodSecurity" in kubectl("apply", "--dry-run=server", "--kustomize", folder)
