"""Connections to S3, and to servers that speak its protocol."""

import os
import re
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pyarrow import fs

from attrdet.errors import InputError, gist

# A secret may hold a slash, which urlsplit would take for the start of the path.
URI = re.compile(
    r"s3://(?:(?P<key>[^/:@]*):(?P<secret>.*?)@)?(?P<root>[^?]*)\??(?P<query>.*)", re.S
)
PARAMETERS = ("endpoint_override", "scheme", "region")
KEYS = {
    "access_key": "AWS_ACCESS_KEY_ID",
    "secret_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
}
CONNECT_SECONDS = 5
SILENCE_SECONDS = 15  # For each of a request's three attempts.

Options = tuple[tuple[str, str], ...]


class S3(fs.S3FileSystem):
    """Pickled, it takes the driver's endpoint and keys along, so workers need no set-up."""

    def __init__(self, options: Options) -> None:
        self._options = options
        if "endpoint_override" in dict(options):  # Else the client asks EC2 who it is.
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        super().__init__(
            **dict(options),
            connect_timeout=CONNECT_SECONDS,
            request_timeout=SILENCE_SECONDS,
            allow_delayed_open=True,  # A small file is one request.
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _connect, (self._options,)


@cache
def _connect(options: Options) -> S3:
    return S3(options)


def open_uri(uri: str) -> tuple[S3, str]:
    """The filesystem and the path in it. No message quotes the URI, which may hold a secret."""
    parts = URI.fullmatch(uri)
    if parts is None or not re.fullmatch(r"[\w.-]+", bucket := parts["root"].partition("/")[0]):
        raise InputError("That S3 URI names no bucket; write s3://BUCKET/FOLDER.")
    options = dict(parse_qsl(parts["query"]))
    if options.keys() - set(PARAMETERS):
        raise InputError(f"An S3 URI takes only {', '.join(PARAMETERS)}; remove the rest.")
    if parts["key"]:
        options |= {"access_key": unquote(parts["key"]), "secret_key": unquote(parts["secret"])}
    elif _setting(KEYS["access_key"]) and _setting(KEYS["secret_key"]):
        options |= {option: value for option, name in KEYS.items() if (value := _setting(name))}
    endpoint = options.get("endpoint_override") or _setting(
        "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
    )
    if endpoint:
        if "://" in endpoint:
            options["scheme"], endpoint = urlsplit(endpoint).scheme, endpoint.partition("://")[2]
        options["endpoint_override"] = endpoint.rstrip("/")
        options.setdefault("region", _setting("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1")
    elif "region" not in options:
        options["region"] = _region_of(bucket)
    if options.get("scheme", "https") not in ("http", "https"):
        raise InputError("An S3 endpoint's scheme is http or https; use one of those.")
    root = re.sub("/+", "/", parts["root"]).rstrip("/")
    return _connect(tuple(sorted(options.items()))), root.replace("%3F", "?")


def advice(error: OSError) -> str:
    if re.search("ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE|Token|status 40[013]", str(error)):
        return "check the S3 credentials and what they permit"
    if "NO_SUCH_BUCKET" in str(error):
        return "create the bucket"
    return "check that the storage is up and reachable, and run this again"


@cache
def _region_of(bucket: str) -> str:
    try:
        return fs.resolve_s3_region(bucket)
    except OSError as error:
        raise InputError(
            f"The bucket {bucket} was not found on AWS ({gist(error)}); "
            "check its name, or set AWS_ENDPOINT_URL for another server."
        ) from error


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
