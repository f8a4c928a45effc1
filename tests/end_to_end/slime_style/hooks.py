"""A user's hooks in slime's form, with only the imports changed."""

from tandem.slime import DynamicFilterOutput, GenerateState, Sample, post


async def reward(args, sample):
    response = sample.tokens[-sample.response_length :]
    assert (args.rollout_batch_size, sample.label) == (2, sample.metadata["number"])
    return {"score": sum(token % 2 == 0 for token in response) / len(response)}


def keep_even_prompts(args, samples):
    return DynamicFilterOutput(keep=samples[0].label % 2 == 0)


async def generate(args, sample, sampling_params):
    """Two turns, with an observation between them."""
    tokenizer, url = GenerateState(args).tokenizer, f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    prompt, response, mask = tokenizer(sample.prompt, add_special_tokens=False)["input_ids"], [], []
    for observation in (args.observation, ""):
        payload = {"input_ids": prompt + response, "sampling_params": sampling_params | {"max_new_tokens": 3}}
        output = await post(url, payload | {"return_logprob": True})
        sampled = [token for _, token, _ in output["meta_info"]["output_token_logprobs"]]
        seen = tokenizer(observation, add_special_tokens=False)["input_ids"]
        response, mask = response + sampled + seen, mask + [1] * len(sampled) + [0] * len(seen)
    sample.tokens, sample.response_length, sample.loss_mask = prompt + response, len(response), mask
    sample.response, sample.status = tokenizer.decode(response), Sample.Status.COMPLETED
    return sample
