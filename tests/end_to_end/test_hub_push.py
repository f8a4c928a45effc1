import pytest

from tests import fakes
from tests.commands import serving
from tests.end_to_end.drill import FINAL

pytestmark = pytest.mark.slow


def test_every_checkpoint_is_pushed_though_the_hub_is_away_while_it_trains(drill, unbroken):
    hub = fakes.writable_hub()
    hub.refusing = 403
    with serving(hub) as url:
        drill.env = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        drill.arm("forward-6")
        drill.start("--checkpoint.hub_repo", "team/model")
        with drill.at("forward-6"):
            assert hub.tags == {}
            hub.refusing = None
        assert "The push to team/model failed" in drill.ends(0)
    assert drill.same_bits_as(unbroken)
    weights = {tag: files["model.safetensors"] for tag, files in hub.tags.items()}
    assert (list(weights), len(set(weights.values()))) == (["step-2", "step-4", "step-6"], 3)
    assert weights["step-6"] == (drill.dir / FINAL).read_bytes()
    assert hub.tags["step-2"].keys() == {path.name for path in (drill.dir / "hf").iterdir()}
