"""Each night, publish a MaxText run's latest step as a bfloat16 Hugging Face folder.

Consumers read `<destination>/latest.json`, which moves only once the folder is verified. The defaults are the results
of the DAG `tensorferry_llama`.
"""

from datetime import datetime, timedelta

from airflow.sdk import DAG, Asset, Param

from tensorferry.operators import checkpoint_pipeline

OPTIONAL = ["string", "null"]

with DAG(
    "tensorferry_nightly",
    schedule="0 2 * * *",
    start_date=datetime(2025, 1, 1),
    max_active_runs=1,
    is_paused_upon_creation=True,
    default_args={"retries": 2, "retry_delay": timedelta(minutes=5)},
    doc_md=__doc__,
    tags=["tensorferry"],
    params={
        "run": Param("~/tensorferry-demo/checkpoints", type="string", description="The trainer's checkpoints."),
        "base": Param("~/tensorferry-demo/base", type="string", description="A folder, or hf://org/model."),
        "destination": Param("~/tensorferry-demo/nightly", type="string", description="It gets a folder a step."),
        "copy_to": Param("~/tensorferry-demo/aside", type="string", description="Holds the step while it is read."),
        "check": Param("llama_demo.logits_check:same_logits", type=OPTIONAL, description="Your model's own check."),
        "gcp_conn_id": Param(None, type=OPTIONAL, description="The identity for gs:// paths."),
    },
):
    checkpoint_pipeline(
        group_id="nightly",
        source="{{ params.run }}",
        destination="{{ params.destination }}",
        max_age=timedelta(days=2),
        copy_to="{{ params.copy_to }}",
        to="huggingface",
        base="{{ params.base }}",
        dtype="bfloat16",
        verify={"check": "{{ params.check }}"},
        keep_last=3,
        keep_every=10_000,
        gcp_conn_id="{{ params.gcp_conn_id }}",
        outlets=[Asset("tensorferry_nightly_model")],
    )
