"""A Python launch script as slime's users write them."""

from dataclasses import dataclass
from pathlib import Path

import typer

import driver


@dataclass
class Options(driver.ExecuteTrainConfig):
    num_rollout: int = 1


@driver.dataclass_cli
def main(options: Options):
    driver.convert_checkpoint("tiny", "tiny-qwen", num_gpus_per_node=1)
    custom = driver.save_to_temp_file("observation: ' and?'", "yaml")
    driver.execute_train(
        train_args=f"""
            --hf-checkpoint {Path.home()}/models/tiny --ref-load {Path.home()}/tiny_torch_dist --save out
            --prompt-data train.jsonl --input-key prompt --label-key label --apply-chat-template
            --num-rollout {options.num_rollout} --rollout-batch-size 2 --n-samples-per-prompt 4
            --rollout-max-response-len 20 --lr 1e-3 --use-kl-loss --kl-loss-coef 0.01 --kl-loss-type k3
            --custom-rm-path hooks.reward --reward-key score --dynamic-sampling-filter-path hooks.keep_even_prompts
            --custom-generate-function-path hooks.generate --custom-config-path {custom}
            --actor-num-gpus-per-node 1 --rollout-num-gpus 1 {driver.get_default_wandb_args(__file__)}
        """,
        num_gpus_per_node=2,
        megatron_model_type="tiny-qwen",
        before_ray_job_submit=lambda: driver.exec_command("echo once >> before.txt"),
        extra_env_vars={"WHOSE": "argument", "OTHER": 1},
        config=options,
    )


if __name__ == "__main__":
    typer.run(main)
