"""Paints a cover: a corner of the Mandelbrot set that the buyer's name picks."""

import io
import math
import random
import textwrap

from lettering import FONT_FILE
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

PIXELS = 1_000_000
SUPERSAMPLING = 2
ITERATIONS = 255
# Points on the edge of the set, where there is detail at every zoom.
VIEWS = [(-0.1011, 0.9563), (0.4245, 0.3408), (-0.5622, 0.6428), (0.3663, 0.5915), (0.4443, 0.3727)]


def draw_cover(title: str, buyer: str, size: tuple[float, float]) -> bytes:
    """A PDF of one page, `size` points large."""
    scale = math.sqrt(PIXELS / (size[0] * size[1]))
    image = _fractal(round(size[0] * scale), round(size[1] * scale), random.Random(buyer))
    draw = ImageDraw.Draw(image, "RGBA")
    width, height = image.size
    draw.rectangle((0, 0.22 * height, width, 0.52 * height), fill=(0, 0, 0, 170))
    lines = textwrap.fill(title, 28, max_lines=3, placeholder="...")
    _write(draw, lines, centre=(width / 2, 0.33 * height), room=(0.86 * width, 0.15 * height))
    _write(draw, buyer, centre=(width / 2, 0.46 * height), room=(0.6 * width, 0.035 * height))
    saved = io.BytesIO()
    image.save(saved, "PDF", resolution=72 * scale, quality=85)
    return saved.getvalue()


def _fractal(width: int, height: int, chance: random.Random) -> Image.Image:
    x, y = chance.choice(VIEWS)
    across = chance.uniform(0.004, 0.012)
    down = across * height / width
    depths = Image.effect_mandelbrot(
        (width * SUPERSAMPLING, height * SUPERSAMPLING),
        (x - across, y - down, x + across, y + down),
        ITERATIONS,
    )
    hue = chance.randrange(360)
    painted = ImageOps.colorize(
        ImageOps.equalize(depths),
        black=ImageColor.getrgb(f"hsl({hue}, 60%, 10%)"),
        mid=ImageColor.getrgb(f"hsl({(hue + 30) % 360}, 60%, 42%)"),
        white=ImageColor.getrgb(f"hsl({(hue + 150) % 360}, 85%, 85%)"),
    )
    return painted.reduce(SUPERSAMPLING)


def _write(
    draw: ImageDraw.ImageDraw, text: str, centre: tuple[float, float], room: tuple[float, float]
) -> None:
    """Draws `text` as large as fits the room."""
    font = ImageFont.truetype(FONT_FILE, 100)
    left, top, right, bottom = draw.textbbox((0, 0), text, font, spacing=20)
    scale = min(room[0] / max(right - left, 1), room[1] / max(bottom - top, 100))
    font = font.font_variant(size=max(100 * scale, 1))
    draw.text(centre, text, "white", font, anchor="mm", spacing=20 * scale, align="center")
