"""A reward of your own: full marks for the right number, less a little for each word."""

import re


def reward(sample):
    right = str(sample.label) in re.findall(r"\d+", sample.response)
    return {"reward": right - 0.01 * len(sample.response.split()), "accuracy": right}
