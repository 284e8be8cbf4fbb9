"""What can be checked without a cloud, Kubernetes or Slurm."""

import json
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

from tests.helpers import ROOT


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


def test_the_ray_up_file_fits_rays_schema():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(cluster := load("cluster/aws.yaml"), schema)
    assert cluster["auth_mode"] == "token"


def test_the_kuberay_files_agree_with_each_other_and_with_ray():
    cluster, job = load("cluster/kuberay.yaml"), load("jobs/paper.rayjob.yaml")
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    assert cluster["spec"]["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert job["spec"]["clusterSelector"] == {"ray.io/cluster": cluster["metadata"]["name"]}


@pytest.mark.parametrize("name", ["cluster/start-node", "cluster/slurm.sbatch", "jobs/submit"])
def test_scripts_parse_and_turn_authentication_on(name):
    subprocess.run(["bash", "-n", ROOT / name], check=True)
    assert "export RAY_AUTH_MODE=token" in (ROOT / name).read_text()
