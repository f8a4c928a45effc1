# A GitHub Actions workflow that trains the commit on a Ray cluster. Copy it to .github/workflows/.
# The cluster has image/requirements.txt installed, and HF_TOKEN and WANDB_API_KEY in its own environment: Ray shows a
# job's arguments to anyone who can list jobs.
name: train
on: workflow_dispatch
jobs:
  train:
    runs-on: self-hosted
    env:
      RAY_ADDRESS: ${{ vars.RAY_ADDRESS }}
      RAY_AUTH_MODE: token
      RAY_AUTH_TOKEN: ${{ secrets.RAY_AUTH_TOKEN }}
      EXPERIMENT: experiments/gsm8k.yaml
      RUN_DIR: /shared/runs/ci-${{ github.sha }}
    steps:
      - uses: actions/checkout@v4
      - run: pip install 'ray[default]==2.61.0'
      - name: Train
        run: |
          ray job submit --working-dir . -- python train.py "$EXPERIMENT" --run.dir "$RUN_DIR" --run.on_failure free | tee train.log
          # `ray job submit` gives 0 for a job that was stopped, too.
          grep -qE '^tandem: (Finished|The run has finished)' train.log
