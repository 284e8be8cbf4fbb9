"""The picture behind a verdict: the image, its attribution, and the patch's box."""

from PIL import Image, ImageDraw

from attrdet.store.images import Photo, Pixels, to_image

PANEL, CAPTION = 448, 32


def explanation(
    photo: Photo, heatmap: Pixels, box: tuple[int, int, int, int] | None, caption: str
) -> Image.Image:
    scale = PANEL / max(photo.size)
    width, height = (max(1, round(side * scale)) for side in photo.size)
    picture = Image.new("RGB", (max(2 * width, PANEL), height + CAPTION), "white")
    draw = ImageDraw.Draw(picture)
    for left, pixels in ((0, photo.pixels), (width, heatmap)):
        picture.paste(to_image(pixels).resize((width, height)), (left, CAPTION))
        if box:
            x0, y0, x1, y1 = (edge * scale for edge in box)
            draw.rectangle((left + x0, CAPTION + y0, left + x1, CAPTION + y1), None, "red", 3)
    draw.text((8, CAPTION / 2), caption, "black", anchor="lm", font_size=16)
    return picture
