"""From Ray's errors to sentences that name the cause."""

from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayActorError

from attrdet.errors import AttrdetError, gist

ATTEMPTS = 3


def explain(error: BaseException, what: str) -> AttrdetError:
    """Our own error out of Ray's wrapping, or else a sentence that names the cause."""
    cause = unwrap(error)
    if isinstance(cause, AttrdetError):
        return cause
    if isinstance(cause, OutOfMemoryError):
        reason = "its node ran out of memory, which fewer --workers would ease"
    elif isinstance(cause, ActorUnavailableError):
        reason = "its worker or node became unreachable"
    elif isinstance(cause, RayActorError) and "node has died" in str(cause):
        reason = "its node was lost"
    elif isinstance(cause, RayActorError) and not cause.actor_init_failed:
        reason = "its worker crashed or was killed"
    else:
        reason = f"{type(cause).__name__}: {_last_words(cause)}"
    return AttrdetError(f"{what} failed ({reason}).")


def unwrap(error: BaseException) -> BaseException:
    for name in ("cause", "controller_failure", "health_check_failure"):
        if isinstance(inner := getattr(error, name, None), BaseException):
            return unwrap(inner)
    return error


def _last_words(error: BaseException) -> str:
    """Some of Ray's errors hold their cause only as the text of a traceback."""
    text = str(error).strip()
    return text.splitlines()[-1].rstrip(".") if "\n  File " in text else gist(error)
