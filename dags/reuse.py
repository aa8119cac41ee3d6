"""The operators as parts: beside TaskFlow tasks, mapped, and as one task group."""

from airflow.sdk import DAG, AssetAlias, Param, task

from tensorferry.operators import (
    CheckpointSensor,
    ConvertCheckpointOperator,
    VerifyCheckpointOperator,
    checkpoint_pipeline,
)

OUTPUT = "{{ params.output }}"

with DAG(
    "tensorferry_reuse",
    schedule=None,
    doc_md=__doc__,
    tags=["tensorferry"],
    params={
        "output": Param("~/tensorferry-demo/reuse", type="string", description="The folder for the results."),
        "step": Param(1, type="integer", minimum=1, description="How many steps to train for."),
    },
) as dag:
    step = dag.param("step")

    @task.save_checkpoint(destination=f"{OUTPUT}/run", step=step, overwrite=True)
    def train(steps):
        from linear_demo import fit

        return fit(steps)

    @task
    def casts(params):
        return [{"dtype": dtype, "destination": f"{params['output']}/{dtype}"} for dtype in ("bfloat16", "float16")]

    @task
    def summarise(results):
        return {result["uri"]: result["reference"]["max_difference"] for result in results}

    # A trainer outside Airflow would do as well, since the sensor looks only at the files.
    arrived = CheckpointSensor(
        task_id="wait", source=f"{OUTPUT}/run", step=step, deferrable=True, poke_interval=2, timeout=600
    )
    trained = train(steps=step)

    converted = ConvertCheckpointOperator.partial(
        task_id="cast", source=trained, overwrite=True, outlets=[AssetAlias("tensorferry_casts")]
    ).expand_kwargs(casts())
    verified = VerifyCheckpointOperator.partial(task_id="verify", reference=trained, atol=0.01).expand(
        source=converted.output
    )
    summarise(verified.output)

    checkpoint_pipeline(
        group_id="release",
        source=arrived.output,
        destination=f"{OUTPUT}/released",
        export={"destination": f"{OUTPUT}/exported", "function": "linear_demo:predict", "inputs": "float32[batch, 3]"},
    )
