"""Samples with images for a tiny Qwen vision model, and what transformers computes for them from its own inputs."""

import io
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tandem.images.store import ImageStore
from tandem.images.tokens import image_run
from tests import tiny

START, PAD, END = (tiny.IMAGE_IDS[name] for name in ("vision_start", "image", "vision_end"))
PIXELS_A_TOKEN = 8 * 8


def picture(width, height, seed=0, mode="RGB"):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).convert(mode)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def batch(reference, scratch):
    """A prompt has two images of different sizes. Two responses differ only in the image that a tool showed them."""
    store, samples = ImageStore(scratch / "images"), []

    def shown(*size):
        number = store.add(file_of(image := picture(*size)))
        return [START, *image_run(number, image.width * image.height // PIXELS_A_TOKEN), END]

    prompts = [[5, *shown(24, 16, 1), 6, 7, *shown(16, 40, 2), 8], [9, 10], [*shown(24, 16, 1), 11]]
    for group, prompt in enumerate(prompts):
        responses = [[20, 21, *shown(16, 16, 3), 22, 23], [20, 21, *shown(16, 16, 4), 22, 23], [24, PAD, 25]]
        for reward, response in enumerate(responses[: 3 - group] + [[26]] * group):
            mask = ~np.isin(response, (START, END)) & (np.array(response) >= 0)
            one = tiny.sample(group, prompt, response, float(reward**2), mask=mask, metadata={"store": store.folder})
            one.logprobs[mask] = logprobs(reference, one).detach().numpy()
            samples.append(one)
    return samples


def logprobs(model, sample, store=None):
    """Of the trained tokens of one sequence on its own."""
    tokens, store = np.append(sample.prompt_tokens, sample.response_tokens), store or sample.metadata["store"]
    ids, is_image = torch.tensor(np.where(tokens < 0, PAD, tokens))[None].long(), torch.tensor(tokens < 0)[None]
    inputs = {}
    if images := [Image.open(Path(store) / f"{-each}.image") for each in tokens if each < -1]:
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(model.name_or_path)
        inputs = dict(processor(images, return_tensors="pt"), mm_token_type_ids=is_image.int())
    # transformers would take a sampled PAD for a part of an image, so it gets another token with that embedding.
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids)
    logits = model(ids.where(is_image | (ids != PAD), 0), **inputs).logits[0, len(sample.prompt_tokens) - 1 : -1]
    hook.remove()
    return logits.log_softmax(-1).gather(1, ids[0, len(sample.prompt_tokens) :, None])[:, 0][sample.trained]
