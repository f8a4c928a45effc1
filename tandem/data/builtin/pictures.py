"""The built-in task with images: count the shapes in a picture. The question is always the same."""

import base64
import io
import random
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "blue", "green", "yellow")
NUM_TRAIN, NUM_HELD_OUT, MOST_SHAPES = 512, 64, 4
SIDE, CELL = 128, 42
PROMPT = [{"role": "user", "content": "How many shapes are there?"}, {"role": "assistant", "content": "Count:"}]


def picture_rows(*, held_out: bool) -> list[dict[str, Any]]:
    """Generates the same rows on every machine. Each answer is equally common, and no picture comes twice."""
    generator, counts = random.Random(0), dict[str, int]()
    while len(counts) < NUM_TRAIN + NUM_HELD_OUT:
        number = len(counts) % MOST_SHAPES + 1
        counts[_picture(number, generator)] = number
    rows = [{"prompt": PROMPT, "images": [picture], "label": str(number)} for picture, number in counts.items()]
    return rows[NUM_TRAIN:] if held_out else rows[:NUM_TRAIN]


def _picture(number: int, generator: random.Random) -> str:
    """Each shape has a cell of a 3 by 3 grid to itself, so none touches another."""
    pen = ImageDraw.Draw(image := Image.new("RGB", (SIDE, SIDE), "white"))
    draw, colour = generator.choice([pen.ellipse, pen.rectangle]), generator.choice(COLOURS)
    for cell in generator.sample(range(9), number):
        size = generator.randint(24, 34)
        left, top = (CELL * each + generator.randint(2, CELL - 2 - size) for each in divmod(cell, 3))
        draw((left, top, left + size, top + size), fill=colour)
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
