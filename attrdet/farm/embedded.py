"""A Ray on this machine that listens on loopback only and calls no outside address."""

import os
import secrets
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attrdet.console import say
from attrdet.errors import AttrdetError
from attrdet.store.names import public

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on Linux too. Read at import.
    "RAY_AUTH_MODE": "token",  # The dashboard runs any code that it is sent.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It prints a native stack trace on SIGTERM.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def tame() -> None:
    """Takes three habits from a Ray driver. Like the rest here, it leans on Ray's internals."""
    from ray._private import utils, worker

    # A paragraph about each dead worker or node, on stdout among the results.
    worker.print_to_stdstream = lambda data, ignore_prefix: None
    # The command line, for its logs and dashboard: a URI there may hold credentials.
    utils.get_entrypoint_name = lambda: shlex.join(map(public, sys.orig_argv))
    # Ending without a word on SIGTERM.
    utils.set_sigterm_handler = lambda sigterm_handler: None


@contextmanager
def private_home() -> Iterator[Path]:
    """The HOME to start a Ray head with, holding its token; SETTINGS hold meanwhile.

    A head asks three cloud-metadata addresses who its provider is, even with usage statistics
    off, unless ~/ray_bootstrap_config.yaml exists.
    """
    with tempfile.TemporaryDirectory(prefix="attrdet-ray-") as folder:
        home = Path(folder)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (home / "token").write_text(os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32))
        with environment(SETTINGS | {"RAY_AUTH_TOKEN_PATH": str(home / "token")}):
            yield home


@contextmanager
def embedded_ray(**options: Any) -> Iterator[None]:
    """Runs Ray, with further options for `ray.init`."""
    with private_home() as home:
        import ray
        from ray._private import ray_constants
        from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader

        if ray_constants.ENABLE_RAY_CLUSTER:
            raise AttrdetError(
                "Ray was imported before attrdet could confine it to loopback; "
                "set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing it."
            )
        AuthenticationTokenLoader.instance().reset_cache()  # It may hold an earlier Ray's token.
        tame()
        real_home = {"HOME": str(Path.home())}  # Where the workers find downloaded models.
        try:
            with environment({"HOME": str(home)}):
                context = ray.init(
                    "local",
                    dashboard_host="127.0.0.1",
                    object_store_memory=128 * 2**20,  # Shards go through storage, not through Ray.
                    runtime_env={"env_vars": real_home},
                    **options,
                )
            if context.dashboard_url:
                say(f"Ray dashboard: http://{context.dashboard_url} (its token is in {home}/token)")
            yield
        finally:
            ray.shutdown()
