"""Whole runs on real SGLang, which transformers then retraces."""

import psutil
import pytest

from tests import servers, sglang, tiny
from tests.commands import alive, wait_for
from tests.end_to_end.retrace import check_transformers_retraces
from tests.end_to_end.test_scaling import scale_up_and_down

pytestmark = pytest.mark.services


def with_children(pids):
    return [each for pid in pids for each in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True))]


def test_a_sharded_trainer_is_killed_in_a_broadcast_to_two_servers_which_then_serve_its_successor(drill, qwen):
    drill.settings |= sglang.settings() | {"trainer.tp": 2, "rollout.tp": "2,1", "rollout.bucket_mib": 0.1}
    drill.settings |= {"run.deterministic": False, **{f"env.{name}": value for name, value in sglang.TWO_RANKS.items()}}
    drill.arm("push-3", "optimizer-6")
    drill.start()
    with drill.at("push-3"):
        pids, processes = drill.server_pids, with_children(drill.server_pids)
        keys = [psutil.Process(pid).environ()["TANDEM_SERVER_KEY"] for pid in pids]
        shown = [" ".join(each.cmdline()) for each in processes]
        listening = {one.laddr.ip for each in processes for one in each.net_connections() if one.status == "LISTEN"}
        drill.send("rank")
    with drill.at("optimizer-6"):
        assert with_children(drill.server_pids) == processes
        wait_for(lambda: [server["weight_version"] for server in drill.status.servers] == ["2.5", "2.5"], 10)
    drill.ends(0)
    check_transformers_retraces(drill.dir, qwen)
    assert drill.journal("weight_version")[4] == ["2.3"]

    shown += [path.read_text() for path in drill.dir.glob("logs/*")]
    assert (listening, [key for key in keys if any(key in text for text in shown)]) == ({"127.0.0.1"}, [])
    wait_for(lambda: not any(alive(each.pid) for each in processes), 30)


def test_a_colocated_trainer_is_killed_during_generation_and_hands_over_its_weights(drill, qwen):
    drill.settings |= sglang.settings() | {
        "rollout.colocate": True,
        "rollout.sync": "handles",
        "checkpoint.every": 0,
        "rollout.bucket_mib": 0.1,
    }
    (hold := drill.task / "hold-6").touch()  # the first group of step 4
    drill.arm("optimizer-6")
    drill.start()
    drill.until((drill.task / "reached-6").exists)
    [server] = drill.server_pids
    drill.send("rank")
    drill.says("Resuming after step 3, from the checkpoint in memory")
    hold.unlink()
    with drill.at("optimizer-6"):
        assert drill.server_pids == [server]
    drill.ends(0)
    check_transformers_retraces(drill.dir, qwen)
    assert [drill.journal("weight_version")[step] for step in (4, 5)] == [["1.3"], ["2.4"]]


def test_a_killed_server_is_replaced_and_reads_its_weights_from_the_disk(drill, qwen):
    drill.settings |= sglang.settings() | {"rollout.sync": "disk"}
    drill.arm("optimizer-3")
    drill.start()
    with drill.at("optimizer-3"):
        processes = with_children(drill.server_pids)
        drill.send("server")
    assert "Replacing it" in drill.ends(0)
    check_transformers_retraces(drill.dir, qwen)
    assert not any(alive(each.pid) for each in processes)


@pytest.mark.slow
def test_a_run_goes_from_one_server_to_three_and_back(drill, qwen):
    drill.settings |= sglang.settings()
    scale_up_and_down(drill)
    check_transformers_retraces(drill.dir, qwen)


def test_a_server_that_cannot_start_shows_the_end_of_its_log_at_the_first_try(drill):
    drill.settings |= sglang.settings() | {"rollout.sglang.no_such_option": 1, "run.on_failure": "free"}
    output = drill.run(code=1)
    assert ("unrecognized arguments: --no-such-option=1" in output, "Replacing" in output) == (True, False), output


def test_someone_elses_server_is_checked_trained_with_and_left_running(make_drill, qwen, other_qwen, llama, tmp_path):
    with servers.running("sglang", qwen, tmp_path) as server:

        def attached(**settings):
            drill = make_drill()
            drill.settings |= {"rollout.urls": server.url} | settings
            drill.env = {"TANDEM_SERVER_KEY": server.key}
            return drill

        deeper = tiny.save_model(tmp_path / "deeper", num_hidden_layers=3)
        for model, problem in (
            (llama, "serves a qwen2 model"),
            (deeper, "differs in layers"),
            (other_qwen, "other weights"),
        ):
            assert problem in attached(model=model).run(code=2)
        assert "computes in float32" in attached(**{"trainer.dtype": "bfloat16"}).run(code=2)
        assert "refuses /model_info with 401" in make_drill().run("--rollout.urls", server.url, code=2)

        for sync in ("auto", "disk"):
            drill = attached(**{"rollout.sync": sync, "run.steps": 4})
            assert f"Weights go by {sync.replace('auto', 'broadcast')}" in drill.run()
            check_transformers_retraces(drill.dir, qwen, num_steps=4)
            gap, versions = server.gap(drill.dir / "hf")
            assert (gap < 1e-4, versions) == (True, {"1.4"})


@pytest.mark.slow
def test_someone_elses_data_parallel_server_gets_its_weights_by_the_disk(drill, qwen, tmp_path):
    with servers.running("sglang", qwen, tmp_path, dp_size=2) as server:
        drill.env = {"TANDEM_SERVER_KEY": server.key}
        assert "Weights go by disk" in drill.run("--rollout.urls", server.url)
    check_transformers_retraces(drill.dir, qwen)
