"""The container's files and the manual agree with the service's settings. docker/check.py builds and runs the image."""

import re
from pathlib import Path

from kernelgen_client import __version__
from kernelgen_service.server import GRACE_SECONDS
from kernelgen_service.settings import Settings
from support import needs
from support.services import isolated  # noqa: F401

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def test_every_variable_is_a_setting():
    files = [DOCKER / "Dockerfile", *DOCKER.rglob("*.yaml")]
    names = {name.lower() for path in files for name in re.findall(r"KERNELGEN_([A-Z_]+)", path.read_text())}
    assert "tokens" in names
    assert names <= Settings.model_fields.keys()


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "deployment.md").read_text()
    assert [name for name in Settings.model_fields if f"`--{name.replace('_', '-')}`" not in manual] == []


def test_the_kubernetes_manifests_fit_together(monkeypatch):
    yaml, folder = needs.module("yaml"), DOCKER / "kubernetes"
    kustomization = yaml.safe_load((folder / "kustomization.yaml").read_text())
    assert [image["newTag"] for image in kustomization["images"]] == [__version__]
    resources = kustomization["resources"]
    documents = [document for name in resources for document in yaml.safe_load_all((folder / name).read_text())]
    specs = {(document["kind"], document["metadata"]["name"]): document["spec"] for document in documents}
    for kind, name in (("Deployment", "kernelgen"), ("StatefulSet", "kernelgen-valkey")):
        pod, service = specs[kind, name]["template"], specs["Service", name]
        assert service["selector"] == specs[kind, name]["selector"]["matchLabels"] == pod["metadata"]["labels"]
        assert service["ports"][0]["targetPort"] == pod["spec"]["containers"][0]["ports"][0]["name"]

    pod = specs["Deployment", "kernelgen"]["template"]["spec"]
    for variable in pod["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    assert Settings().redis_url.get_secret_value() == "redis://kernelgen-valkey:6379"
    assert Settings().port == pod["containers"][0]["ports"][0]["containerPort"]
    assert pod["terminationGracePeriodSeconds"] > GRACE_SECONDS + 5
    assert pod["enableServiceLinks"] is False
