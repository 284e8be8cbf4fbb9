"""The options that commands share, and how flags, attrdet.toml and the recipe combine."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from attrdet.errors import InputError
from attrdet.recipe import Count, Many, Recipe, Settings, load_recipe, merge, read_toml

DEFAULTS_FILE = Path("attrdet.toml")


def _text(flag: str, metavar: str, help: str) -> Any:
    return Option(flag, metavar=metavar, help=help, show_default=False)


Images = Annotated[str | None, Argument(help="A folder of photos.", show_default=False)]
RunFolder = Annotated[str | None, Argument(metavar="[RUN]", help="Default: runs/default.")]
Out = Annotated[str | None, _text("--out", "RUN", "The run's folder. Default: runs/default.")]
Workers = Annotated[
    int | None, _text("--workers", "N", "Actors, one per GPU or on CPUs. Default: what fits.")
]
Cpus = Annotated[int | None, _text("--cpus", "N", "CPUs for each worker. Default: an equal share.")]
Address = Annotated[
    str | None, _text("--address", "HOST:PORT", "A running Ray cluster. Default: an embedded one.")
]
RecipeName = Annotated[str | None, _text("--recipe", "NAME", "default, paper or a TOML file.")]
VictimName = Annotated[
    str | None,
    _text("--victim", "NAME", "A timm name and tag, hf-hub:REPO, a folder or module:function."),
]
Attacks = Annotated[
    list[str] | None,
    _text("--attack", "NAME", "pgd-linf, pgd-l2, lavan-1/2/3 or torchattacks:NAME. Repeatable."),
]
Attributions = Annotated[
    list[str] | None,
    _text("--attribution", "NAME", "ig, gbp, idg, detail or captum:NAME. Repeatable."),
]
Labels = Annotated[
    str | None, _text("--labels", "FILE", "A CSV of file,label, or none. Default: class folders.")
]
MaxSubject = Annotated[
    float | None, _text("--max-subject", "FRACTION", "The paper's subject filter; 1 turns it off.")
]
PrecisionName = Annotated[
    str | None, _text("--precision", "auto|fp32", "auto is 16-bit where the hardware has it.")
]
Limit = Annotated[int | None, _text("--limit", "N", "Use a seeded sample of this many photos.")]
ShardSize = Annotated[int | None, _text("--shard-size", "N", "Photos in a shard.")]
Seed = Annotated[int | None, _text("--seed", "N", "Decides splits, random starts and places.")]
Epochs = Annotated[int | None, _text("--epochs", "N", "Passes over the training split.")]
Architecture = Annotated[
    str | None, _text("--architecture", "NAME", "The timm network of the paper's detectors.")
]
FalseAlarms = Annotated[
    float | None,
    _text("--false-alarms", "FRACTION", "The share of benign photos to flag. Default: 0.005."),
]
Rivals = Annotated[
    str | None,
    _text("--rivals", "all|NAME,...", "Other detectors to compare with; yours as module:function."),
]
Stress = Annotated[
    bool | None,
    Option("--stress", help="Try unseen, weak and adaptive attacks too.", show_default=False),
]
StressPhotos = Annotated[
    int | None, _text("--stress-photos", "N", "--stress, on N photos instead of 50.")
]
Paths = Annotated[list[str], Argument(help="Image files, or folders of them.")]
DetectorFolder = Annotated[
    str | None,
    _text("--detector", "DIR", "A detector or a run. Default: runs/default, else the bundled one."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _absolute(victim: str) -> str:
    """Workers may have another working folder."""
    return str(Path(victim).resolve()) if Path(victim).is_dir() else victim


class Options(Settings):
    """The keys of attrdet.toml are the flags' names."""

    images: str | None = None
    out: str = "runs/default"
    workers: Count | None = None
    cpus: Count | None = None
    address: str | None = None
    recipe: str | None = None
    victim: str | None = None
    attack: Many[str] | None = None
    attribution: Many[str] | None = None
    labels: str | None = None
    max_subject: float | None = None
    precision: str | None = None
    limit: Count | None = None
    shard_size: Count | None = None
    seed: int | None = None
    epochs: Count | None = None
    architecture: str | None = None
    false_alarms: float | None = None
    detector: str | None = None
    rivals: str | None = None
    stress: bool = False
    stress_photos: Count | None = None

    @staticmethod
    def gather(**flags: Any) -> "Options":
        stored = read_toml(DEFAULTS_FILE) if DEFAULTS_FILE.exists() else {}
        defaults = {key.replace("-", "_"): value for key, value in stored.items()}
        options = Options.parse(merge(defaults, flags))
        return options.model_copy(update={"victim": options.victim and _absolute(options.victim)})

    def new_recipe(self) -> Recipe:
        recipe = load_recipe(self.recipe or "default").changed(
            {
                "victim": self.victim,
                "attacks": self.attack and tuple(dict.fromkeys(self.attack)),
                "attributions": self.attribution and tuple(dict.fromkeys(self.attribution)),
                "selection": {"max_subject": self.max_subject},
                "precision": self.precision,
                "seed": self.seed,
            }
        )
        return self.for_training(recipe.changed({"victim": _absolute(recipe.victim)}))

    def for_training(self, recipe: Recipe) -> Recipe:
        """A run's recipe with the training settings that were asked for now."""
        if self.recipe:
            recipe = recipe.model_copy(
                update={"training": load_recipe(self.recipe, recipe).training}
            )
        recipe = recipe.changed(
            {"training": self.model_dump(include={"epochs", "architecture", "false_alarms"})}
        )
        if self.architecture and recipe.training.detectors != "paper":
            raise InputError("--architecture is for the paper's detectors; add --recipe paper.")
        return recipe
