"""A batch for each training method, with the loss and the gradient that something other than Tandem computes for it."""

import json
from dataclasses import dataclass, field, replace

import numpy as np
import peft
import torch
import transformers
import trl
from datasets import Dataset as TrlDataset

from actors.rollout import conversations
from actors.weights.adapter import write_adapter
from tandem.chat.tokenizer import Tokenizer
from tandem.columns import ROUTES, SAMPLING_MASK, TEACHER_LOGPROBS, as_lists
from tandem.config.task import DataConfig
from tandem.data.prompts import Dataset, Prompts
from tandem.models.adapters.lora import Lora, adapter_shapes
from tandem.models.adapters.peft_folder import peft_config
from tandem.models.config import read_architecture
from tests import pictures, tiny
from tests.training import make_batch

REWARDS = [[0, 1, 1, 0.5], [1, 1, 1], [0, None, 2], [0, 1, 2]]
PAIRS = [
    {"prompt": "The sky is", "chosen": " blue, on most days.", "rejected": " green."},
    {"prompt": "Count: 1, 2,", "chosen": " 3", "rejected": " 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3"},
    {"prompt": "A rather longer prompt than the others are, to fill a micro-batch", "chosen": "!", "rejected": "?"},
]


@dataclass
class Expected:
    job: dict
    """What `method_ranks.train` takes."""
    metrics: dict
    gradients: dict
    critic_gradients: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)


def scored(batch):
    return [each for each in batch if each.reward is not None]


def advantage(one, batch):
    rewards = np.array([each.reward for each in scored(batch) if each.group == one.group])
    return (one.reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)


def logprobs(model, one):
    return tiny.logprobs(model, one.prompt_tokens, one.response_tokens)[one.trained]


def mean(values):
    return torch.stack(list(values)).mean()


def nudged(folder, target, size=0.03):
    """Saves the model with other weights, as if it had been trained."""
    model = tiny.load(folder)
    torch.manual_seed(1)
    with torch.no_grad():
        for each in model.parameters():
            each += size * torch.randn_like(each)
    model.save_pretrained(target)
    tiny.save_tokenizer(target)
    return target


def random_adapter(folder, target, settings):
    torch.manual_seed(2)
    model = read_architecture(folder)
    tensors = {name: 0.1 * torch.randn(shape) for name, shape in adapter_shapes(model, settings).items()}
    write_adapter(target, peft_config(model, settings), tensors)
    return target


def peft_gradients(model, rank):
    """Under the names in our files. peft stacks the experts, and joins their gate and up projections."""
    found = {}
    for name, module in model.named_modules():
        if not isinstance(module, peft.tuners.lora.LoraLayer):
            continue
        a, b = (each["default"].weight.grad for each in (module.lora_A, module.lora_B))
        if not (fused := getattr(module, "parameter_name", None)):
            found |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            continue
        parts, number = fused.removesuffix("_proj").split("_"), module.num_experts
        a, b = a.view(number, len(parts), rank, -1), b.view(len(parts), -1, len(parts), rank, number)
        for expert in range(number):
            for at, part in enumerate(parts):
                prefix = f"{name.removesuffix('.base_layer')}.{expert}.{part}_proj"
                found |= {f"{prefix}.lora_A.weight": a[expert, at], f"{prefix}.lora_B.weight": b[at, :, at, :, expert]}
    return found


def grpo(folder, _, budget=48):
    batch = make_batch(model := tiny.load(folder), 0, REWARDS)
    (loss := tiny.grpo_loss(model, batch)).backward()
    job = {"folder": folder, "batch": batch, "budget": budget}
    return Expected(job, {"loss": loss.item(), "logprob_gap": 0}, tiny.gradients(model))


def grpo_unshared(folder, scratch):
    """With so small a budget, few responses share a micro-batch."""
    return grpo(folder, scratch, budget=1)


def with_images(folder, scratch, train_vision=True):
    batch = pictures.batch(model := tiny.load(folder), scratch)
    for name, each in model.named_parameters():
        each.requires_grad_(train_vision or "visual" not in name)
    terms = [
        -advantage(one, batch) * (pictures.logprobs(model, one) - torch.tensor(one.logprobs[one.trained])).exp()
        for one in batch
    ]
    (loss := mean(term.mean() for term in terms)).backward()
    job = {"folder": folder, "batch": batch, "store": scratch / "images", "train_vision": train_vision, "budget": 400}
    return Expected(job, {"loss": loss.item(), "logprob_gap": 0}, tiny.gradients(model))


def with_frozen_tower(folder, scratch):
    return with_images(folder, scratch, train_vision=False)


def lora(folder, scratch, targets=()):
    """GRPO with a KL term, whose reference is the model with its adapter off."""
    settings = Lora(3, 5.0, targets)
    adapter = random_adapter(folder, scratch / "adapter", settings)
    model = peft.PeftModel.from_pretrained(tiny.load(folder), adapter, is_trainable=True)
    batch, terms = make_batch(model, 0, REWARDS, gaps=True), []
    for one in scored(batch):
        with torch.no_grad(), model.disable_adapter():
            reference = logprobs(model, one)
        new = logprobs(model, one)
        kl = (reference - new).exp() - (reference - new) - 1
        terms.append((-advantage(one, batch) * (new - new.detach()).exp() + 0.1 * kl).mean())
    (loss := mean(terms)).backward()
    job = {"folder": folder, "batch": batch, "adapter": adapter, "lora": settings, "algorithm": {"kl": 0.1}}
    gradients = peft_gradients(model, settings.rank)
    weights = tiny.by_stored(model, dict(model.merge_and_unload().named_parameters()))
    return Expected(job, {"loss": loss.item(), "logprob_gap": 0}, gradients, weights=weights)


def lora_on_some(folder, scratch):
    has_latents = "kv_lora_rank" in json.loads((folder / "config.json").read_text())
    return lora(folder, scratch, ("kv_b_proj", "down_proj") if has_latents else ("q_proj", "v_proj", "down_proj"))


def pair_samples(folder, scratch, rows, **data):
    (file := scratch / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = Dataset(str(file), DataConfig(**data), 0, pairs=True)
    prompts = Prompts(dataset.read({str(file): [file]}), dataset, Tokenizer(folder), read_architecture(folder))
    assert all(map(prompts.fits, prompts))
    return conversations.whole(prompts)


def trl_dpo(policy, reference, scratch, rows):
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False, "beta": 0.2}
    return trl.DPOTrainer(
        tiny.load(policy),
        tiny.load(reference),
        trl.DPOConfig(str(scratch / "trl"), router_aux_loss_coef=0, **options),
        train_dataset=TrlDataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(policy, pad_token="<|endoftext|>"),
    )


def dpo(folder, scratch):
    trainer = trl_dpo(policy := nudged(folder, scratch / "policy"), folder, scratch, PAIRS)
    trainer.model.train()
    (loss := trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))).backward()
    logged = trainer._metrics["train"]
    metrics = {"loss": loss.item(), "accuracy": logged["rewards/accuracies"][0], "margin": logged["rewards/margins"][0]}
    job = {"folder": policy, "reference": folder, "algorithm": {"name": "dpo", "beta": 0.2}}
    job["batch"] = pair_samples(folder, scratch, PAIRS, chat_template=False)
    return Expected(job, metrics, tiny.gradients(trainer.model))


def ppo(folder, scratch):
    """The KL penalty is in the rewards and so in the critic's targets. A tool's tokens take no time step."""
    gamma, lam, reference = 0.9, 0.8, nudged(folder, scratch / "reference")
    policy, critic, frozen = tiny.load(folder), tiny.load(folder), tiny.load(reference).requires_grad_(False)
    head, batch = torch.nn.Linear(policy.config.hidden_size, 1), make_batch(policy, 0, REWARDS, gaps=True)
    columns = []
    for one in scored(batch):
        hidden = critic.model(torch.tensor([[*one.prompt_tokens, *one.response_tokens]])).last_hidden_state[0]
        new, values = logprobs(policy, one), head(hidden[len(one.prompt_tokens) - 1 : -1])[:, 0][one.trained]
        with torch.no_grad():
            rewards = -0.1 * (new - logprobs(frozen, one))
            rewards[-1] += one.reward
            errors = rewards + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
            gae = torch.stack([sum((gamma * lam) ** n * e for n, e in enumerate(errors[t:])) for t in range(len(new))])
        columns.append(torch.stack([new, values, gae]))
    new, values, gae = torch.cat(columns, dim=1)
    gae = gae.detach()
    loss = -((gae - gae.mean()) / (gae.std(correction=0) + 1e-6) * (new - new.detach()).exp()).mean()
    value_loss = (values - (gae + values.detach())).square().mean() / 2
    (loss + value_loss).backward()
    job = {"folder": folder, "batch": batch, "reference": reference, "critic": {"warmup_steps": 0, "lr": 0}}
    job |= {"algorithm": {"name": "ppo", "gamma": gamma, "lam": lam, "kl": 0.1}, "head": head.state_dict()}
    metrics = {"loss": loss.item(), "value_loss": value_loss.item(), "value": values.mean().item()}
    of_head = {f"score.{name}": each.grad for name, each in head.named_parameters()}
    return Expected(job, metrics, tiny.gradients(policy), tiny.gradients(critic) | of_head)


def distillation_with_masks(folder, scratch):
    """A teacher beside a reward, on samples whose log-probs in the server were off."""
    model, teacher = tiny.load(folder), tiny.load(nudged(folder, scratch / "teacher")).requires_grad_(False)
    generator, batch, terms, kl, masked = np.random.default_rng(0), [], [], [], []
    for at, one in enumerate(make_batch(model, 0, REWARDS, gaps=True)):
        off = generator.normal(0.5 * (at % 4 == 1), 0.15, len(one.logprobs)).astype(np.float32)
        theirs = tiny.logprobs(teacher, one.prompt_tokens, one.response_tokens).numpy()
        batch.append(replace(one, logprobs=one.logprobs + off, columns={TEACHER_LOGPROBS: theirs}))
    for one in scored(batch):
        new = logprobs(model, one)
        ratio = (new.detach() - torch.from_numpy(one.logprobs[one.trained])).exp()
        kl.append(new.detach() - logprobs(teacher, one))
        masked.append((ratio < 0.55) | (ratio > 1.2) | (not 0.75 < ratio.prod() ** (1 / len(ratio)) < 1.5))
        weights = ~masked[-1] * ratio.clamp(max=1.1) * (advantage(one, batch) - 0.5 * kl[-1])
        terms.append(-(weights * (new - new.detach()).exp()).mean())
    (loss := mean(terms)).backward()
    metrics = {"loss": loss.item(), "teacher_kl": torch.cat(kl).mean().item()}
    metrics["masked"] = torch.cat(masked).float().mean().item()
    assert 0.2 < metrics["masked"] < 0.6
    algorithm = {"distill": 0.5, "tis": 1.1, "token_mask": "0.55,1.2", "sequence_mask": "0.75,1.5"}
    return Expected({"folder": folder, "batch": batch, "algorithm": algorithm}, metrics, tiny.gradients(model))


def nucleus_logprobs(model, prompt, response, top_p, temperature=1.0):
    """Returns the log-probs of each position's whole truncated distribution, by transformers' own top-p."""
    logits = model(torch.tensor([[*map(int, prompt), *map(int, response)]])).logits[0, len(prompt) - 1 : -1]
    return transformers.TopPLogitsWarper(top_p)(None, logits / temperature).log_softmax(-1)


def top_p(folder, _):
    model, batch, terms = tiny.load(folder), [], []
    torch.manual_seed(0)
    for one in make_batch(model, 0, REWARDS, longest=6):
        tokens = []
        for _ in one.response_tokens:
            tokens += nucleus_logprobs(model, one.prompt_tokens, [*tokens, 0], 0.8, 0.7)[-1].exp().multinomial(1)
        every = nucleus_logprobs(model, one.prompt_tokens, tokens, 0.8, 0.7)
        kept, tokens = every.isfinite().numpy(), np.array(list(map(int, tokens)), np.int32)
        terms.append(new := every[range(len(tokens)), tokens])
        columns = {SAMPLING_MASK: as_lists(SAMPLING_MASK, kept.nonzero()[1], kept.sum(1))}
        batch.append(replace(one, response_tokens=tokens, logprobs=new.detach().numpy(), columns=columns))
    pairs = [(one, new) for one, new in zip(batch, terms, strict=True) if one.reward is not None]
    (loss := mean((-advantage(one, batch) * (new - new.detach()).exp()).mean() for one, new in pairs)).backward()
    job = {"folder": folder, "batch": batch, "temperature": 0.7}
    return Expected(job, {"loss": loss.item(), "logprob_gap": 0}, tiny.gradients(model))


def routers_of(model):
    layers = enumerate(model.model.layers)
    return {number: layer.mlp.gate for number, layer in layers if hasattr(layer.mlp, "experts")}


def router_scores(model, logits):
    return logits.sigmoid() if model.config.model_type == "deepseek_v3" else logits.softmax(-1)


def replay(folder, _):
    """The routes are made up from each token and its place, so hardly any is the router's own choice."""
    model, routes = tiny.load(folder), None
    shape, config = read_architecture(folder), model.config

    def forced(number):
        def hook(_, __, output):
            chosen = torch.from_numpy(routes[:, number])
            weights = router_scores(model, output[0]).gather(1, chosen)
            weights = weights / weights.sum(-1, keepdim=True) if getattr(config, "norm_topk_prob", True) else weights
            return output[0], weights * getattr(config, "routed_scaling_factor", 1), chosen

        return hook

    plain, batch, terms = make_batch(model, 0, REWARDS, gaps=True), [], []
    for number, router in routers_of(model).items():
        router.register_forward_hook(forced(number))
    for one in plain:
        tokens = np.concatenate([one.prompt_tokens, one.response_tokens]).astype(np.int64)
        first = (tokens + np.arange(len(tokens)))[:, None] + np.arange(shape.num_layers)
        routes = (first[..., None] + np.arange(shape.experts.per_token)) % shape.experts.number
        new = tiny.logprobs(model, one.prompt_tokens, one.response_tokens)
        ends = np.flatnonzero(one.mask) + len(one.prompt_tokens)  # A sampled token has the routes since the last one.
        counts = np.zeros(len(one.mask), int)
        counts[one.mask] = np.diff(ends, prepend=0)
        columns = {ROUTES: as_lists(ROUTES, routes[:-1].flatten(), counts * routes[0].size)}
        batch.append(replace(one, logprobs=new.detach().numpy(), columns=columns))
        if one.reward is not None:
            terms.append((-advantage(one, plain) * (new - new.detach()).exp())[one.mask].mean())
    (loss := mean(terms)).backward()
    return Expected({"folder": folder, "batch": batch}, {"loss": loss.item(), "logprob_gap": 0}, tiny.gradients(model))


def router_loss(folder, _):
    """DeepSeek-V3's equations 17 to 20, summed over the layers and averaged over the sequences."""
    model, seen = tiny.load(folder), []
    batch, number = make_batch(model, 0, REWARDS), read_architecture(folder).experts.number
    loss = tiny.grpo_loss(model, batch)
    for router in routers_of(model).values():
        router.register_forward_hook(lambda _, __, output: seen.append(output))
    for one in scored(batch):
        model(torch.tensor([[*one.prompt_tokens, *one.response_tokens[:-1]]]))
    balance = 0
    for logits, _, chosen in seen:
        scores, fractions = router_scores(model, logits), chosen.flatten().bincount(minlength=number) / chosen.numel()
        balance += number * (fractions * (scores / scores.sum(-1, keepdim=True)).mean(0)).sum() / len(scored(batch))
    (loss := loss + 0.5 * balance).backward()
    job = {"folder": folder, "batch": batch, "algorithm": {"router_loss": 0.5}}
    return Expected(job, {"loss": loss.item(), "router_loss": balance.item()}, tiny.gradients(model))


def muon(folder, _):
    """Two steps of torch's Muon on each of the layers' matrices, and of its AdamW on all else, with clipping."""
    model, settings = tiny.load(folder), {"lr": 1e-3, "weight_decay": 0.1}
    batch, stored = (
        make_batch(model, 0, REWARDS),
        tiny.by_stored(model, {n: p.data for n, p in model.named_parameters()}),
    )
    matrices = {name for name in stored if "_proj" in name and name.endswith(("weight", "_proj"))}
    apart = {name: list(stored[name].view(-1, *stored[name].shape[-2:])) for name in matrices}  # gpt-oss stacks them.
    others = [
        {"params": [stored[name]], "weight_decay": 0.1 * (stored[name].dim() > 1 and "bias" not in name)}
        for name in stored.keys() - matrices
    ]
    optimizers = torch.optim.Muon(
        [x for each in apart.values() for x in each], adjust_lr_fn="match_rms_adamw", **settings
    )
    optimizers = optimizers, torch.optim.AdamW(others, eps=1e-4, **settings)
    for _ in range(2):
        model.zero_grad()
        tiny.grpo_loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for name, gradient in tiny.gradients(model).items():
            stored[name].grad = gradient
            for at, matrix in enumerate(apart.get(name, ())):
                matrix.grad = gradient.reshape(-1, *matrix.shape)[at]
        for each in optimizers:
            each.step()
    job = {"folder": folder, "batch": batch, "name": "muon", "eps": 1e-4, "clip_grad": 0.5, "steps": 2, **settings}
    return Expected(job, {}, {}, weights=stored)


ON_ANY_MODEL = (lora, lora_on_some, dpo, ppo, distillation_with_masks, top_p, muon)
ON_EXPERTS = (replay, router_loss)
