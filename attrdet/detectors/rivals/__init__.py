"""Published detectors to compare with. Naming them imports neither torch nor a user's code."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path

from attrdet.errors import InputError
from attrdet.recipe import fingerprint, names_code
from attrdet.store.folder import Folder
from attrdet.store.names import is_uri, public

RIVALS = {
    "ml-loo": "ml_loo:LeaveOneOut",
    "patchguard++": "patchguard:PatchGuard",
    "scalecert": "scalecert:ScaleCert",
    "spectral": "spectral:Spectral",
    "activations": "activations:Activations",
    "masking": "masking:Masking",
    "squeezing": "squeezing:Squeezing",
}


@dataclass(frozen=True)
class Choice:
    """A rival that the user has named."""

    name: str
    version: str  # Of its code and weights. Work done by another version is not reused.
    weights: str | None = None

    @property
    def location(self) -> str:
        return f"{__name__}.{RIVALS[self.name]}" if self.name in RIVALS else self.name


def choose(names: str | None) -> list[Choice]:
    """From the text of --rivals."""
    chosen: dict[str, Choice] = {}
    code = fingerprint(
        [file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))]
    )
    for entry in map(str.strip, names.split(",") if names else ()):
        name, _, weights = entry.partition("=")
        if name == "patchguard++" and weights:
            digest = hashlib.sha256(read_weights(weights)).hexdigest()
            path = weights if is_uri(weights) else str(Folder.at(weights))  # For the workers.
            chosen[name] = Choice(name, fingerprint(code, digest), path)
        elif entry == "all" or entry in RIVALS:
            for each in RIVALS if entry == "all" else [entry]:
                chosen.setdefault(each, Choice(each, code))
        elif names_code(entry):  # There is no telling whether a user's code has changed.
            chosen[entry] = Choice(entry, uuid.uuid4().hex)
        else:
            raise InputError(
                f"Unknown rival {public(entry)!r}; use all, {', '.join(RIVALS)} or module:function."
            )
    return list(chosen.values())


def read_weights(location: str) -> bytes:
    folder, name = Folder.holding(location)
    file = folder / name
    if not file.exists() or file.is_folder():
        raise InputError(f"There is no file {file}; name BagNet-33's safetensors file.")
    return folder.read(name)
