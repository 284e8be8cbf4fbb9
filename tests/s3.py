"""A real S3 server for tests: SeaweedFS, with credentials and without telemetry."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from pyarrow import fs

from attrdet.farm.embedded import environment

BUCKET = "attrdet"
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1"}
PARTS = ("master", "volume", "filer", "s3")
PORTS = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
START_SECONDS = 120


@dataclass
class Server:
    """`process` may be stopped, or killed and started again with its data, to stage an outage."""

    host: str
    ports: dict
    home: Path
    key: str = field(default_factory=lambda: "KEY" + secrets.token_hex(8).upper())
    secret: str = field(default_factory=lambda: f"{secrets.token_hex(8)}/{secrets.token_hex(8)}")
    process: subprocess.Popen | None = None

    @property
    def endpoint(self):
        return f"http://{self.host}:{self.ports['s3.port']}"

    @property
    def env(self):
        """With these variables, `uri(...)` can be opened."""
        keys = {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret}
        return NO_METADATA | keys | {"AWS_ENDPOINT_URL": self.endpoint}

    def uri(self, path):
        return f"s3://{BUCKET}/{path}"

    def full_uri(self, path):
        """One that needs no variables."""
        return f"s3://{self.key}:{self.secret}@{BUCKET}/{path}?endpoint_override={self.endpoint}"

    def client(self, timeout=60):
        return fs.S3FileSystem(
            access_key=self.key,
            secret_key=self.secret,
            region=NO_METADATA["AWS_REGION"],
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
            allow_delayed_open=True,
            request_timeout=timeout,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )

    def upload(self, folder, path):
        """Copies a local folder's files, and returns their URI."""
        client = self.client()
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            target = f"{BUCKET}/{path}/{file.relative_to(folder)}"
            with client.open_output_stream(target, compression=None) as stream:
                stream.write(file.read_bytes())
        return self.uri(path)

    def start(self):
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (self.home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = self.ports | {
            "dir": self.home,
            "ip": self.host,
            "ip.bind": self.host,
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "filer.localSocket": self.home / "filer.sock",
            "s3.localSocket": self.home / "s3.sock",
            "s3.config": self.home / "s3.json",
            "s3.port.iceberg": 0,
        }
        with (self.home / "log").open("ab") as log:
            self.process = subprocess.Popen(
                ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self.home,
                env={"PATH": os.environ["PATH"], "HOME": str(self.home)},
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + START_SECONDS
        while not self._serves():
            if self.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start:\n{(self.home / 'log').read_text()[-3000:]}")
            time.sleep(0.2)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        for part in PARTS:
            grpc = self.ports[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{grpc}.sock").unlink(missing_ok=True)

    def _serves(self):
        try:
            socket.create_connection((self.host, self.ports["s3.port"]), 1).close()
            client = self.client(timeout=1)
            client.create_dir(BUCKET)
            for _ in range(2):  # Version 4.18 takes one write, and then none for 15 s.
                with client.open_output_stream(f"{BUCKET}/ready") as stream:
                    stream.write(b"ready")
        except OSError:
            return False
        return True


@contextmanager
def s3_server(host="127.0.0.1"):
    """Listens on `host`, an address of this machine. Skips the test where there is no SeaweedFS."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH; conda-forge has it as seaweedfs.")
    with environment(NO_METADATA), tempfile.TemporaryDirectory(prefix="s3-") as home:
        server = Server(host, _free_ports(host), Path(home))
        try:
            server.start()
            yield server
        finally:
            server.kill()


def _free_ports(host):
    with ExitStack() as held:
        sockets = {name: held.enter_context(socket.create_server((host, 0))) for name in PORTS}
        return {name: each.getsockname()[1] for name, each in sockets.items()}
