"""Draws the README's picture with the bundled detector: python -m scripts.picture

The cat is scikit-image's `chelsea`, by Stefan van der Walt (CC0).
"""

import skimage.data
from PIL import Image

from attrdet import Detector
from attrdet.attacks import attack
from attrdet.recipe import ATTACKS
from attrdet.stages.batching import stack
from attrdet.store.images import to_array, to_image


def main() -> None:
    detector = Detector()
    images = [Image.fromarray(skimage.data.chelsea()[:, 70:370]).resize((224, 224))]
    victim, pixels = detector.victim, stack([to_array(images[0])], detector.device)
    for name in ("pgd-l2", "lavan-3"):
        attacked = attack(victim, ATTACKS[name], pixels, victim.predict(pixels), [0])
        images.append(to_image(attacked.pixels[0].cpu().numpy()))
    rows = list(map(detector.explain, images, detector(images, repair=True)))
    picture = Image.new("RGB", (rows[0].width, sum(row.height for row in rows)))
    for place, row in enumerate(rows):
        picture.paste(row, (0, place * row.height))
    picture.save("docs/verdicts.jpg", quality=80)


if __name__ == "__main__":
    main()
