"""The public-domain and CC0 photos that scikit-image ships, for the demo."""

from importlib.resources import files

from attrdet.store.folder import Folder

NAMES = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "grass.png", "gravel.png", "horse.png", "hubble_deep_field.jpg"),
    *("ihc.png", "microaneurysms.png", "retina.jpg", "rocket.jpg", "text.png"),
)


def copy_samples(run: Folder) -> Folder:
    for name in NAMES:
        run.write(f"photos/{name}", (files("skimage") / "data" / name).read_bytes())
    return run / "photos"
