"""The Ray Train job: one rank per GPU, or gloo ranks on CPUs."""

import logging
import os
import sys
import tempfile
import uuid
from contextlib import nullcontext
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.exceptions import GetTimeoutError, RayError
from ray.train.torch import TorchConfig, get_device
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.exceptions import CheckpointManagerInitializationError
from ray.train.v2.api.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from attrdet.errors import AttrdetError
from attrdet.farm import metrics
from attrdet.farm.embedded import environment
from attrdet.farm.failures import explain, unwrap
from attrdet.farm.nodes import NOT_PLACED, PLACEMENT_SECONDS
from attrdet.farm.slots import Slots
from attrdet.farm.watchdog import end_with_parent
from attrdet.recipe import fingerprint
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import Syllabus

CONTROLLER = {
    # Reporting an epoch waits for the controller's next look at the workers, by default 2 s away.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # A user's victim may open files by relative paths.
}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def fit(syllabus: Syllabus, slots: Slots) -> AttrdetError | None:
    """Trains on from the checkpoint. Returns the failure that ended it early, if one did."""
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    try:
        with environment(CONTROLLER):
            _trainer(syllabus, slots).fit()
    except GetTimeoutError as error:
        raise AttrdetError(NOT_PLACED) from error
    except (ray.train.TrainingFailedError, RayError) as error:
        metrics.failed("train")
        if CheckpointManagerInitializationError.__name__ in str(error):
            syllabus.run.folder.delete("checkpoints")  # Ray Train rewrites their index in place.
            return AttrdetError("The checkpoint was damaged, and has been removed.")
        causes = [unwrap(each) for each in getattr(error, "worker_failures", {}).values()]
        # When one rank fails, the others fail to reach it. Name the first cause.
        causes.sort(
            key=lambda cause: (isinstance(cause, AttrdetError), isinstance(cause, RayError))
        )
        return explain(causes[-1] if causes else error, "Training")
    return None


class _Interruptible(TorchTrainer):
    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray Train's would hide Ctrl-C from us. The ranks end with the driver anyway."""


def name_of(syllabus: Syllabus) -> str:
    """The same name resumes. Detectors train in order, so the last stays until the end."""
    return "train-" + fingerprint(syllabus.detectors[-1].fingerprint)


def _trainer(syllabus: Syllabus, slots: Slots) -> TorchTrainer:
    folder = syllabus.run.folder
    gpus = slots.gpu and ray.get(_has_cuda.remote(), timeout=PLACEMENT_SECONDS)
    return _Interruptible(
        _rank,
        train_loop_config={"syllabus": syllabus},
        torch_config=_Config(backend="nccl" if gpus else "gloo"),
        scaling_config=ScalingConfig(
            num_workers=slots.count, use_gpu=gpus, resources_per_worker={"CPU": slots.cpus}
        ),
        run_config=RunConfig(
            name=name_of(syllabus),
            storage_path=folder.path("checkpoints"),
            storage_filesystem=folder.filesystem,
            checkpoint_config=CheckpointConfig(num_to_keep=1),
            # Ray Train would retry at the same size, which a cluster that lost a node cannot hold.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            worker_runtime_env={"env_vars": slots.environment()},
        ),
    )


@ray.remote(num_cpus=0, num_gpus=1)
def _has_cuda() -> bool:
    """False for GPUs that are only declared to Ray, and for a CPU build of torch."""
    return torch.cuda.is_available()


def _rank(config: dict[str, Syllabus]) -> None:
    from attrdet.stages.train import train_detectors

    def report(epoch: dict[str, float], folder: Path | None) -> None:
        ray.train.report(epoch, ray.train.Checkpoint.from_directory(folder) if folder else None)

    end_with_parent()
    context, checkpoint = ray.train.get_context(), ray.train.get_checkpoint()
    device = get_device() if dist.get_backend() == "nccl" else torch.device("cpu")
    ranks = Ranks(device, context.get_world_rank(), context.get_world_size())
    with checkpoint.as_directory() if checkpoint else nullcontext() as resume:
        train_detectors(config["syllabus"], ranks, report, Path(resume) if resume else None)


class _Config(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _Backend


class _Backend(_TorchBackend):
    """Ranks on one machine meet through a file: torch's TCP store listens on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        nodes = worker_group.execute(lambda: ray.get_runtime_context().get_node_id())
        if len(set(nodes)) > 1 and not ip_address(ray.util.get_node_ip_address()).is_loopback:
            worker_group.execute(_choose_interface)
            super().on_start(worker_group, backend_config)
            return
        self._file = f"attrdet-{uuid.uuid4().hex}"
        meeting = (backend_config.backend, self._file, len(nodes))
        ray.get(
            [worker_group.execute_single_async(i, _join, *meeting, i) for i in range(len(nodes))]
        )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        if file := getattr(self, "_file", None):
            worker_group.execute_async(lambda: _meeting_place(file).unlink(missing_ok=True))
        super().on_shutdown(worker_group, backend_config)


def _choose_interface() -> None:
    """The one that Ray uses. gloo would take that of the host's name, which is often loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == ray.util.get_node_ip_address() for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _meeting_place(file: str) -> Path:
    return Path(tempfile.gettempdir(), file)


def _join(backend: str, file: str, count: int, rank: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    url = _meeting_place(file).as_uri()
    dist.init_process_group(backend, init_method=url, rank=rank, world_size=count)
