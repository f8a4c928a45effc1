"""The built-in task of two turns: choose the box that has some things, and then read their count from it."""

import random
from typing import Any

from tandem.data.builtin.lookup import THINGS

COLOURS = ("red", "blue", "green", "black", "white")
NUM_TRAIN, NUM_HELD_OUT = 1024, 128


def box_rows(*, held_out: bool) -> list[dict[str, Any]]:
    """Generates the same rows on every machine. No held-out question is in the training set."""
    generator, rows = random.Random(0), dict[str, dict[str, Any]]()
    while len(rows) < NUM_TRAIN + NUM_HELD_OUT:
        things, counts = generator.sample(THINGS, 9), generator.sample(range(1, 10), 9)
        boxes, places = {}, {}
        for box, colour in enumerate(generator.sample(COLOURS, 3)):
            inside = generator.sample(range(3 * box, 3 * box + 3), 3)
            boxes[colour], places[things[3 * box]] = ", ".join(f"{counts[at]} {things[at]}" for at in inside), colour
        asked, listing = generator.choice(list(places)), ", ".join(f"{k} in the {v} box" for k, v in places.items())
        prompt = f"There are {listing}. Which box has the {asked}?"
        rows[prompt] = {"prompt": prompt, "label": counts[things.index(asked)], "thing": asked, "boxes": boxes}
    return list(rows.values())[NUM_TRAIN:] if held_out else list(rows.values())[:NUM_TRAIN]
