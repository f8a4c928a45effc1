"""The newer families' scripts against the fields and the parameter counts that their makers published.

published.json has those fields of each `config.json` that shape the model, taken from copies in public repositories.
Where `whole` is false, only the model's sizes were found.
"""

import json
from pathlib import Path

import pytest
import torch
import transformers

from tandem.models.config import architecture_of
from tandem.models.model_args import check_model_args
from tandem.models.scripts import find_script
from tandem.models.table import layer_rules, num_parameters
from tests.shapes import shape_of
from tests.tandem.planner.test_planning import H100S, plan, warnings

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text())


def num_copied(model, config):
    """The parameters in a model's files that Tandem doesn't train."""
    hidden, last_layer = model.hidden_size, sum(rule.size for rule in layer_rules(model, model.layers[-1]))
    draft = last_layer + 2 * hidden * hidden + 3 * hidden  # A layer, a projection of two states, and three norms.
    if model.family == "gemma3":
        with torch.device("meta"):
            tower = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config["vision_config"]))
        return tower.num_parameters() + tower.config.hidden_size * (hidden + 1)
    if model.family.startswith("glm4_moe"):
        return draft + 2 * model.vocab_size * hidden
    return draft * model.family.startswith("qwen3_5")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_script_is_its_published_config_and_has_the_published_parameters(name):
    model = architecture_of(config := PUBLISHED[name]["config"], name)
    check_model_args(find_script(name).arguments, model, name)
    assert (model, model.is_generic) == (shape_of(name), False)
    if published := PUBLISHED[name]["parameters"]:
        assert num_parameters(model) + num_copied(model, config) == published
    else:
        assert round(num_parameters(model) / 1e9) == int(name.rpartition("-")[2][:-1])


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_fits_h100s(name):
    """It gets nodes with 54 bytes a parameter, which is three times its weights, gradients and optimizer."""
    num_nodes = 1 << int(54 * num_parameters(shape_of(name)) / (8 * 80e9)).bit_length()
    planned = plan(H100S * num_nodes, f"--cluster.nodes {num_nodes} --rollout.max_tokens 8192", name)
    assert (warnings(planned), planned.memory.total < 0.88 * 80 * 2**30) == ([], True)
