"""A run's progress, read from its files alone."""

from typing import Any

from attrdet.errors import InputError
from attrdet.recipe import SPLITS
from attrdet.store.receipt import Receipt
from attrdet.store.run import METRICS, Run

NAMED = 10  # Unreadable photos listed in the text; the JSON has them all.


def status_of(run: Run) -> dict[str, Any]:
    manifest, receipts = run.manifest, run.receipts()
    total = Receipt.total(receipts.values())
    return {
        "run": str(run.folder),
        "victim": manifest.recipe.victim,
        "complete": len(receipts) == manifest.shards,
        "shards": manifest.shards,
        "shards_done": len(receipts),
        "photos": manifest.photos,
        "kept": total.kept,
        "splits": {split: total.splits[split] for split in SPLITS},
        "dropped": dict(total.dropped),
        "unreadable": total.unreadable,
        "fooled": {
            attack: sum(total.fooled[split][attack] for split in SPLITS)
            for attack in manifest.recipe.attacks
        },
        "detectors": run.detector_names(),
        "evaluated": run.folder.exists(METRICS),
    }


def describe_generation(status: dict[str, Any]) -> str:
    lines = [
        f"{status['run']}: {status['shards_done']} of {status['shards']} shards finished",
        f"Kept {status['kept']} of {status['photos']} photos: {_counts(status['splits'])}",
        f"Dropped {sum(status['dropped'].values())}: {_counts(status['dropped'])}".rstrip(": "),
        *(f"  {name}: {why}" for name, why in list(status["unreadable"].items())[:NAMED]),
        *(f"{name} fooled the victim on {n} photos" for name, n in status["fooled"].items()),
    ]
    return "\n".join(lines)


def require_photos(status: dict[str, Any]) -> None:
    if not status["kept"]:
        advice = {
            "subject too large": "pass --max-subject 1 or add photos",
            "misclassified": "check that the labels are the victim's classes",
            "not RGB": "use colour photos or the default recipe",
            "other split": "add photos",
            "unreadable": "check that the files are images",
        }[max(status["dropped"], key=status["dropped"].get)]
        raise InputError(f"No photo was kept ({_counts(status['dropped'])}); {advice}.")


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{n} {name}" for name, n in counts.items())
