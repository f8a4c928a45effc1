"""The built-in task with images: say in which corner of a picture a shape is. The question alone doesn't tell."""

import base64
import io
import random
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "blue", "green", "orange", "purple", "black")
NUM_TRAIN, NUM_HELD_OUT, SIDE = 512, 64, 128
QUESTION = "The corners are 1 top left, 2 top right, 3 bottom left and 4 bottom right. Which corner has the shape?"
PREFILL = "Corner"


def picture_rows(*, held_out: bool) -> list[dict[str, Any]]:
    """Generates the same rows on every machine. Each answer is equally common, and no picture comes twice."""
    generator, rows = random.Random(0), dict[tuple[Any, ...], int]()
    while len(rows) < NUM_TRAIN + NUM_HELD_OUT:
        corner, size = len(rows) % 4, generator.randint(28, 44)
        left, top = (SIDE // 2 * half + generator.randint(4, SIDE // 2 - size - 4) for half in divmod(corner, 2)[::-1])
        rows[generator.choice(COLOURS), generator.random() < 0.5, (left, top, left + size, top + size)] = corner + 1
    prompt = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": PREFILL}]
    chosen = list(rows.items())[NUM_TRAIN:] if held_out else list(rows.items())[:NUM_TRAIN]
    return [{"prompt": prompt, "images": [_drawn(*shape)], "label": str(corner)} for shape, corner in chosen]


def _drawn(colour: str, is_round: bool, box: tuple[int, int, int, int]) -> str:
    pen = ImageDraw.Draw(image := Image.new("RGB", (SIDE, SIDE), "white"))
    (pen.ellipse if is_round else pen.rectangle)(box, fill=colour)
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
