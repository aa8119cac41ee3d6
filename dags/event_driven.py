"""Publish each step of a training run as soon as it is finished. It watches the run of `tensorferry_llama`."""

from airflow.sdk import DAG, Asset, AssetWatcher, task, task_group

from tensorferry.hooks import NewCheckpointTrigger
from tensorferry.operators import checkpoint_pipeline

HOME = "~/tensorferry-demo"

steps = Asset(
    "tensorferry_training_run",
    watchers=[AssetWatcher(name="new_step", trigger=NewCheckpointTrigger(f"{HOME}/checkpoints", poke_interval=5))],
)

with DAG(
    "tensorferry_each_step",
    schedule=steps,
    max_active_runs=1,
    is_paused_upon_creation=True,
    doc_md=__doc__,
    tags=["tensorferry"],
):

    @task
    def new_steps(triggering_asset_events):
        """Usually one. Airflow 3.3 gives a run all the events that came while the last was busy."""
        return [event.extra["payload"] for event in triggering_asset_events[steps]]

    @task_group
    def each(step):
        checkpoint_pipeline(
            source=step, destination=f"{HOME}/each-step", to="huggingface", base=f"{HOME}/base", dtype="bfloat16"
        )

    each.expand(step=new_steps())
