"""Errors whose message is one sentence that tells the user what to do."""


class AttrdetError(Exception):
    """The work failed or is incomplete."""

    exit_code = 1


class InputError(AttrdetError, ValueError):
    """Bad usage or bad input: trying again unchanged cannot help."""

    exit_code = 2


def gist(error: BaseException) -> str:
    """The first line of a library's error, to quote inside one of our sentences."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
