"""Convert any checkpoint, with no code: fill in the trigger form, or pass `--conf`.

Only `source` and `destination` are required. The result is read back before the run succeeds.
"""

from airflow.sdk import DAG, Param, task
from airflow.sdk.exceptions import AirflowFailException

from tensorferry.operators import ConvertCheckpointOperator, VerifyCheckpointOperator

LAYOUTS = ["huggingface", "maxtext", "maxtext-unscanned", "tunix", "peft"]


def optional(kind, title, description, section=None, **schema):
    return Param(None, type=[kind, "null"], title=title, description=description, section=section, **schema)


PARAMS = {
    "source": Param(
        type="string",
        minLength=1,
        title="Source",
        description="A training run, a step, a Hugging Face folder or a file: a path, gs://... or hf://org/model.",
    ),
    "destination": Param(
        type="string", minLength=1, title="Destination", description="The folder to write: a path or gs://..."
    ),
    "to": optional("string", "Layout", "Empty keeps the source's own tree.", examples=LAYOUTS),
    "base": optional("string", "Base model", "A folder or hf://org/model. It supplies the config and the tokenizer."),
    "dtype": optional("string", "Dtype", "Cast floating tensors.", examples=["bfloat16", "float16", "float32"]),
    "overwrite": Param(False, type="boolean", title="Overwrite", description="Replace a checkpoint that is there."),
    "allow_non_finite": Param(
        False, type="boolean", title="Allow NaN", description="Let a result with NaN or infinity pass verification."
    ),
    "step": optional("integer", "Step", "Empty means the latest finished one.", "What to read", minimum=0),
    "item": optional("string", "Item", "Needed if the step holds several.", "What to read"),
    "select": Param(
        None,
        type=["array", "string", "null"],
        title="Select",
        description="Keep the tensors whose name, or a parent of it, matches one of these globs.",
        section="What to read",
    ),
    "rename": optional("object", "Rename", 'Old names and new, such as {"params": "model"}.', "What to read"),
    "lora": optional("string", "Adapter", "A Tunix, MaxText or PEFT adapter to merge into the source.", "LoRA"),
    "lora_alpha": optional("number", "Alpha", "Needed for a Tunix adapter.", "LoRA", exclusiveMinimum=0),
    "mapping": optional("string", "Mapping", "The path of a table, for a family that is not built in.", "Model"),
    "vocab_size": optional("integer", "Vocabulary size", "Pad or crop the embedding.", "Model", minimum=1),
    "rope_order": optional(
        "string", "RoPE order", "Empty goes by the config.", "Model", examples=["interleaved", "split"]
    ),
    "max_file_size": optional("string", "Largest file", "Such as 5GB.", "Resources"),
    "memory": optional("string", "Memory", "Such as 2GiB. Empty follows the machine's.", "Resources"),
    "scratch": optional("string", "Scratch folder", "For a tensor that is larger than memory.", "Resources"),
    "workers": Param(
        1, type="integer", minimum=1, title="Hosts", description="How many share the work.", section="Resources"
    ),
    "accelerator_conn_id": optional("string", "Pool", "Empty means the Airflow worker.", "Connections"),
    "gcp_conn_id": optional("string", "Google Cloud", "Empty means the default credentials.", "Connections"),
    "huggingface_conn_id": optional("string", "Hugging Face", "Its password is a Hub token.", "Connections"),
}

with DAG("tensorferry_convert", schedule=None, params=PARAMS, doc_md=__doc__, tags=["tensorferry"]) as dag:

    @task
    def check_names(dag_run):
        """Airflow ignores a name in `--conf` that is not a Param, so a misspelt option would have no effect."""
        if unknown := sorted(set(dag_run.conf or {}) - set(PARAMS)):
            raise AirflowFailException(f"Unknown parameters: {', '.join(unknown)}. There are: {', '.join(PARAMS)}.")

    options = {name: dag.param(name) for name in PARAMS if name != "allow_non_finite"}
    converted = ConvertCheckpointOperator(task_id="convert", **options)
    check_names() >> converted
    VerifyCheckpointOperator(
        task_id="verify",
        source=converted.output,
        **{name: dag.param(name) for name in ("allow_non_finite", "memory", "accelerator_conn_id", "gcp_conn_id")},
    )
