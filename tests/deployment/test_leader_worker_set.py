"""The manifests for workers on several machines: rendered, and then made into pods as the controller would."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
import yaml
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from deployment.test_files import DEPLOY, parsed
from deployment.test_recipes import CONFIGS
from transom import __version__
from transom.services.engine.startup.parallelism import check_parallelism
from transom.services.models.config import read_spec

ROLES = ("context", "generation")
WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"


# The fields that the manifests use, as leaderworkerset.x-k8s.io/v1 defines them. kubernetes-validate lacks that kind.
class Fields(BaseModel, extra="forbid", strict=True):
    pass


class RollingUpdate(Fields):
    maxSurge: NonNegativeInt
    maxUnavailable: NonNegativeInt


class Rollout(Fields):
    type: Literal["RollingUpdate"]
    rollingUpdateConfiguration: RollingUpdate


class Group(Fields):
    size: PositiveInt
    restartPolicy: Literal["RecreateGroupOnPodRestart", "None"]
    leaderTemplate: dict
    workerTemplate: dict


class SetSpec(Fields):
    replicas: NonNegativeInt
    startupPolicy: Literal["LeaderCreated", "LeaderReady"]
    rolloutStrategy: Rollout
    leaderWorkerTemplate: Group


@pytest.fixture(scope="module")
def objects():
    rendered = subprocess.check_output(["kubectl", "kustomize", DEPLOY / "leader-worker-set"], text=True)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered)}


def pods_of(objects, role):
    """One worker's pods, with the label and the variables that the controller adds."""
    name = f"transom-{role}-machines"
    assert objects["LeaderWorkerSet", name]["apiVersion"] == "leaderworkerset.x-k8s.io/v1"
    assert ("Service", name) not in objects  # The controller would take it for its own.
    spec = SetSpec.model_validate(objects["LeaderWorkerSet", name]["spec"])
    assert spec.startupPolicy == "LeaderCreated"
    group = spec.leaderWorkerTemplate
    for index in range(group.size):
        template = group.workerTemplate if index else group.leaderTemplate
        labels = template["metadata"]["labels"] | {WORKER_INDEX: str(index)}
        metadata = template["metadata"] | {"name": f"{name}-0-{index}", "labels": labels}
        leader = f"{name}-0.{name}.default"
        added = {"LWS_LEADER_ADDRESS": leader, "LWS_GROUP_SIZE": group.size, "LWS_WORKER_INDEX": index}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}, added


def test_all_else_and_the_pods_validate(objects, tmp_path):
    assert [name for kind, name in objects if kind == "Deployment"] == ["transom-router"]
    others = [each for (kind, _), each in objects.items() if kind != "LeaderWorkerSet"]
    pods = [pod for role in ROLES for pod, _ in pods_of(objects, role)]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(others + pods))
    validator = Path(sys.executable).with_name("kubernetes-validate")
    subprocess.run([validator, "--strict", tmp_path / "all.yaml"], check=True)


@pytest.mark.parametrize("role", ROLES)
def test_the_pods_make_one_worker_that_fits_its_model_and_its_gpus(objects, role, tmp_path, monkeypatch):
    pods = list(pods_of(objects, role))
    assert len(pods) > 1
    service = objects["Service", f"transom-{role}"]["spec"]
    [allowed] = objects["NetworkPolicy", "transom-workers"]["spec"]["ingress"][0]["from"]
    for index, (pod, added) in enumerate(pods):
        labels = pod["metadata"]["labels"]
        assert labels.items() >= allowed["podSelector"]["matchLabels"].items()
        is_scraped = "prometheus.io/scrape" in pod["metadata"].get("annotations", {})
        assert (labels.items() >= service["selector"].items()) == is_scraped == (index == 0)

        [container] = pod["spec"]["containers"]
        assert container["image"] == f"transom:{__version__}"
        config = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
        own = {each["name"]: str(added[re.fullmatch(r"\$\((\w+)\)", each["value"])[1]]) for each in container["env"]}
        flags, server, options = parsed(container["args"], config | own, monkeypatch)
        assert container["args"][0] == role
        assert (options.nnodes, options.node_rank) == (len(pods), index)
        assert options.master_addr == added["LWS_LEADER_ADDRESS"]
        assert options.local_ranks == container["resources"]["limits"]["nvidia.com/gpu"]
        assert not options.headless
        assert server.port == container["ports"][0]["containerPort"]

    CONFIGS[flags["model"]]().save_pretrained(tmp_path)
    check_parallelism(read_spec(tmp_path), options, role)
