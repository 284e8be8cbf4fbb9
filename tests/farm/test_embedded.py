import os
from unittest.mock import Mock

import requests

from attrdet.farm.embedded import private_home


def test_a_head_in_the_private_home_asks_no_metadata_address(monkeypatch, tmp_path):
    from ray._common.usage import usage_lib

    stub = Mock(side_effect=requests.ConnectionError)
    monkeypatch.setattr(requests.Session, "request", stub)
    with private_home() as home:
        usage_lib.get_cluster_config_to_report(str(home / "ray_bootstrap_config.yaml"))
        assert not stub.called
        assert os.environ["RAY_AUTH_MODE"] == "token"
        assert home.stat().st_mode & 0o077 == 0
    usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
    assert stub.called  # So the stub does see the probe.
