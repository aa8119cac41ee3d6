"""Import a Llama, fine-tune it for a few steps, save it, convert it back and export it.

With no `model`, it starts from a small random Llama and downloads nothing. `make demo` runs this DAG.
"""

from airflow.sdk import DAG, Param, task

from tensorferry.operators import ConvertCheckpointOperator, ExportModelOperator, SaveCheckpointOperator

STEPS = 8

with DAG(
    "tensorferry_llama",
    schedule=None,
    doc_md=__doc__,
    params={
        "output": Param("~/tensorferry-demo", type="string", description="The folder for the results."),
        "model": Param("", type=["string", "null"], description="A Llama on the Hugging Face Hub, or in a folder."),
    },
):

    @task
    def choose_base(params):
        from llama_demo.base import choose

        return choose(params["model"], f"{params['output']}/base")

    @task
    def check(trained, huggingface, exported, params):
        from llama_demo.check import compare

        return compare(trained["uri"], huggingface["uri"], exported["uri"], f"{params['output']}/report.txt")

    base = choose_base()
    imported = ConvertCheckpointOperator(
        task_id="import_weights",
        source=base,
        destination="{{ params.output }}/imported",
        to="maxtext",
        dtype="float32",
        overwrite=True,
    )
    trained = SaveCheckpointOperator(
        task_id="train_and_save",
        function="llama_demo.train:fine_tune",
        arguments={"imported": imported.output, "steps": STEPS},
        destination="{{ params.output }}/checkpoints",
        step=STEPS,
        item="items",
        env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
        overwrite=True,
    )
    huggingface = ConvertCheckpointOperator(
        task_id="convert",
        source=trained.output,
        destination="{{ params.output }}/huggingface",
        to="huggingface",
        base=base,
        overwrite=True,
    )
    exported = ExportModelOperator(
        task_id="export",
        source=trained.output,
        destination="{{ params.output }}/exported",
        select="params",
        function="llama_demo.model:serve",
        arguments={"huggingface": huggingface.output},
        inputs=["int32[batch, length]"],
        overwrite=True,
    )
    check(trained.output, huggingface.output, exported.output)
